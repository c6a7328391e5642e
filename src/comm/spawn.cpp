#include "warpwire/spawn.hpp"

#include <fmt/format.h>

#include <mutex>
#include <thread>

#include "bootstrap/environment.hpp"
#include "comm/comm_state.hpp"

namespace warpwire {

void spawn(const std::function<void(Communicator&)>& fn, int ranks, const SpawnOptions& options) {
  if (ranks < 1 || ranks > kMaxRanks)
    throw InvalidArgument(fmt::format("spawn: ranks={} is not in [1, {}].", ranks, kMaxRanks));
  const auto invitation = detail::Invitation::on_this_host();
  std::mutex mutex;
  std::exception_ptr first_cause;
  std::exception_ptr first_effect;
  const auto keep = [&](std::exception_ptr& first) {
    const std::lock_guard lock(mutex);
    if (!first) first = std::current_exception();
  };
  const auto run_rank = [&](int rank) {
    try {
      Communicator comm(invitation.encode(), rank, ranks,
                        {.backend = options.backend,
                         .node = detail::pretended_node(rank, ranks, options.nodes),
                         .timeout = options.timeout,
                         .network = options.network});
      // `fn` may close or move it.
      const std::shared_ptr<detail::CommState> state = detail::state_of(comm);
      fn(comm);
      if (state->is_open()) state->finish({});
    } catch (const PeerError&) {
      keep(first_effect);
    } catch (...) {
      keep(first_cause);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
  }
  if (first_cause || first_effect) std::rethrow_exception(first_cause ? first_cause : first_effect);
}

}  // namespace warpwire
