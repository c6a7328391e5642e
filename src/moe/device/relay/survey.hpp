// The third step, which starts the receive half: from all ranks' headers, a rank works out where its clients' rows go.
#pragma once

#include "moe/device/relay/relay.hpp"
#include "moe/device/round.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct SurveyShared {
  std::uint32_t rows[kMaxBins];
  std::uint32_t room[kMaxLocalRanks];
  Totals totals;
};

/// Where a rank of this node is told of its client's header and chunks.
WW_DEVICE const Mailbox& packet_mailbox(const Relay& relay, int rank, int client, std::uint64_t epoch) {
  return *relay.at<Mailbox>(rank, relay.mail.packets, epoch % 2 * relay.shape.ranks + client);
}

/// One block.
template <bool kByExpert>
class Survey {
 public:
  WW_DEVICE Survey(const DispatchArguments& arguments, SurveyShared& shared)
      : arguments_(arguments),
        relay_(arguments.site),
        shared_(shared),
        kept_(arguments.site.shape, arguments.tokens),
        table_(*relay_.table.header),
        epoch_(relay_.state().dispatch_epoch) {}

  WW_DEVICE void run() const {
    State& state = relay_.state();
    if (!block_.all(!relay_.comm.failed() && is_in_turn(relay_, operation(), state.pending, arguments_.serial))) return;
    if (block_.rank() == 0) state.pending = 0;
    if (!await_headers() || !compare_terms()) return;
    sum_bins();
    block_.sync();
    lay_out();
    block_.sync();
    if (!judge()) return;
    if (kByExpert) close_groups(relay_, table_, shared_.totals);
    if (!kByExpert && Block{}.rank() == 0) show_one_group(relay_, shared_.totals.count);
    if (block_.rank() != 0) return;
    state.replayed_tag = packet_of(relay_.comm.rank()).replayed_tag;
    *relay_.mine<RoutingHeader>(relay_.arrays.routing) = header_of<kByExpert>(
        arguments_, table_, epoch_, state.replayed_tag, shared_.totals.count, shared_.totals.extent);
  }

 private:
  WW_DEVICE Operation operation() const { return {"dispatch", epoch_}; }
  WW_DEVICE int locals() const { return relay_.rails.size_of(relay_.own_node); }
  WW_DEVICE int local_at(int index) const { return relay_.rails.rank_at(relay_.own_node, index); }
  template <class T>
  WW_DEVICE T* kept(std::size_t offset) const {
    return relay_.mine<T>(relay_.arrays.routing + offset);
  }

  /// Of any rank. It lies with that rank's partner on this node.
  WW_DEVICE const PacketHeader& packet_of(int source) const {
    return *relay_.at<PacketHeader>(relay_.rails.partner_of(source, relay_.own_node),
                                    relay_.staging.packet_at(relay_.rails.inlet_of(source, relay_.own_node), epoch_));
  }

  WW_DEVICE bool await_headers() const {
    // The stream has finished with the buffer's last rows by now, so this is the credit to overwrite them.
    relay_.post_to_all<true>(relay_.mail.credits, epoch_);
    // Each rank waits for every header itself, so that an error names the rank that is missing.
    bool here = true;
    for_each(block_, relay_.shape.ranks, [&](int source) {
      if (!here || !relay_.takes_part(source)) return;
      const Mailbox& mailbox = packet_mailbox(relay_, relay_.rails.partner_of(source, relay_.own_node), source, epoch_);
      const Post post = relay_.await(mailbox, source, epoch_ * kStages, operation(), true);
      here = post.arrived && has_same_options(relay_, operation(), source, post.message);
    });
    if (!block_.all(here)) return false;
    return relay_.await_all<true>(relay_.mail.credits, epoch_, operation(), true, [](int, Post) { return true; });
  }

  /// This rank's own terms are those of its send half, so they too come from its header.
  WW_DEVICE bool compare_terms() const {
    const PacketHeader& own = packet_of(relay_.comm.rank());
    RelayState& state = relay_.relay_state();
    bool ok = true;
    bool roomy = true;
    for_each(block_, relay_.shape.ranks, [&](int source) {
      if (!relay_.takes_part(source)) return;
      const PacketHeader& theirs = packet_of(source);
      for (int term = 0; term < kTerms; ++term)
        ok = ok && terms_agree(relay_, operation(), source, term, theirs.terms[term], own.terms[term]);
      ok = ok && is_same_replay(relay_.comm, operation(), source, theirs.replayed_tag, own.replayed_tag);
      roomy = roomy && !theirs.may_overflow;
      if (relay_.rails.node_of(source) != relay_.own_node) return;
      shared_.room[relay_.rails.index_of(source)] = theirs.terms[kRoomTerm];
      state.id_bytes[relay_.rails.index_of(source)] = CallTerm::id_bytes_in(theirs.terms[kCallTerm]);
    });
    roomy = block_.all(roomy);
    if (block_.rank() == 0) state.awaits_verdicts = !roomy;
    return block_.all(ok);
  }

  /// Lower ranks' rows come first in each bin, as within one node.
  WW_DEVICE void sum_bins() const {
    const Warp warp;
    WW_NO_UNROLL
    for (int bin = warp.index(); bin < (kByExpert ? relay_.shape.experts : locals()); bin += warp.count()) {
      if (kByExpert && relay_.node_of(bin) != relay_.own_node) continue;
      std::uint32_t total = 0;
      WW_NO_UNROLL
      for (int source = warp.rank(); source - warp.rank() < relay_.shape.ranks; source += kWarpSize) {
        const bool exists = source < relay_.shape.ranks && relay_.takes_part(source);
        const std::uint32_t rows = exists ? counts_of(source)[bin] : 0;
        const std::uint32_t end = total + warp.running_sum(rows);
        if (exists && relay_.rails.partner_of(source, relay_.own_node) == relay_.comm.rank()) {
          kept<std::uint32_t>(
              kept_.client_starts)[relay_.rails.inlet_of(source, relay_.own_node) * relay_.shape.bins + bin] =
              end - rows;
        }
        if (!kByExpert && source < relay_.shape.ranks && local_at(bin) == relay_.comm.rank()) {
          if (source == 0) *relay_.mine<std::uint32_t>(relay_.arrays.bounds) = 0;
          *relay_.mine<std::uint32_t>(relay_.arrays.bounds, source + 1) = end;
        }
        total = warp.shuffle(end, kWarpSize - 1);
      }
      if (warp.rank() == 0) shared_.rows[bin] = total;
    }
  }

  WW_DEVICE const std::uint32_t* counts_of(int source) const {
    return reinterpret_cast<const std::uint32_t*>(reinterpret_cast<const std::byte*>(&packet_of(source)) +
                                                  Staging::kCounts);
  }

  WW_DEVICE void lay_out() const {
    auto* starts = kept<Group>(kept_.bin_starts);
    Totals& totals = shared_.totals;
    if constexpr (kByExpert) {
      WW_NO_UNROLL
      for (int index = Warp{}.index(); index < locals(); index += Warp{}.count()) {
        lay_out_groups(
            relay_, arguments_.capacity, local_at(index), index, totals,
            [&](int expert) { return BinSum{0, shared_.rows[expert]}; },
            [&](int expert, Group group, BinSum) {
              starts[expert] = group;
              return true;
            });
      }
    } else {
      for_each(block_, locals(), [&](int index) {
        starts[index] = {0, 0};
        totals.need[index] = shared_.rows[index];
        if (index == relay_.rails.index_of(relay_.comm.rank()))
          totals.count = totals.extent = totals.end = static_cast<int>(shared_.rows[index]);
      });
    }
  }

  /// A node knows only its own ranks' needs. So where any rank can overflow, each tells its clients how its node fares.
  WW_DEVICE bool judge() const {
    int index = 0;
    while (index < locals() && shared_.totals.need[index] <= shared_.room[index]) ++index;
    const Verdict verdict = index < locals() ? Verdict{local_at(index), shared_.totals.need[index], shared_.room[index]}
                                             : Verdict{-1, 0, 0};
    RelayState& state = relay_.relay_state();
    if (block_.rank() == 0) state.verdict = verdict;
    block_.sync();
    // The post says whether there is a verdict to read.
    const bool overflows = verdict.rank >= 0;
    const bool told = !state.awaits_verdicts || relay_.with_all_clients([&](int, int client) {
      return client == relay_.comm.rank() ||
             relay_.send(client, relay_.mail.verdicts + relay_.comm.rank() * sizeof(Verdict),
                         relay_.mail.state + offsetof(RelayState, verdict), overflows ? sizeof(Verdict) : 0,
                         relay_.mail.verdicts_here, epoch_, overflows ? 1 : 0);
    });
    if (overflows && block_.rank() == 0) report_overflow(relay_, operation(), verdict.rank, verdict.need, verdict.room);
    return told && !overflows;
  }

  const DispatchArguments& arguments_;
  const Relay relay_;
  SurveyShared& shared_;
  const RoutingOffsets kept_;
  const TableHeader table_;
  const std::uint64_t epoch_;
  const Block block_{};
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
