// Rows from the network land with no credit, which is safe only where the same exchange's did before. So when another
// has used a shared window since, all that write to a rank first hear that its node is done with what that one left.
#pragma once

#include "moe/device/relay/relay.hpp"
#include "moe/device/sharing.hpp"
#include "moe/device/terms.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// One block. A rank that need not wait still posts, so that one which does can tell that they disagree.
WW_DEVICE void take_turn(const TurnArguments& arguments) {
  const Relay relay(arguments.site);
  const State& state = relay.state();
  const Operation operation = arguments.of_dispatch ? Operation{"dispatch", state.dispatch_epoch + 1}
                                                    : Operation{"combine", state.combine_epoch + 1};
  const std::uint64_t epoch = state.dispatch_epoch + state.combine_epoch + 1;
  const std::uint32_t options = relay.site.options;
  const bool waits = !is_laid_out(relay);
  const auto accept = [&](int source, Post post) {
    return post.arrived && (post.overtaken || has_same_options(relay, operation, source, post.message));
  };
  if (!Block{}.all(!relay.comm.failed() && is_in_turn(relay, operation, state.pending, 0) &&
                   may_use_window(relay, operation)))
    return;
  for (int buffer = 0; waits && buffer < kMaxBuffers; ++buffer) {
    if (!relay.flush_packets(buffer)) return;
  }
  relay.post_to_all<true>(relay.mail.turns, epoch, options);
  if (waits && !relay.await_all<true>(relay.mail.turns, epoch, operation, true, accept)) return;
  const bool told = relay.with_all_clients([&](int, int client) {
    return client == relay.comm.rank() || relay.send(client, 0, 0, 0, relay.mail.turns, epoch, options);
  });
  if (!waits || !told) return;
  relay.with_all_partners([&](int, int partner) {
    return accept(partner,
                  relay.await(*relay.mine<Mailbox>(relay.mail.turns, partner), partner, epoch, operation, true));
  });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
