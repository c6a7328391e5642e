// Every rank tells every rank its rows for each bin. From that each works out where all rows go, and whether they fit.
#pragma once

#include "moe/device/expert_groups.hpp"
#include "moe/device/plan.hpp"
#include "moe/device/terms.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

template <bool kByExpert>
class Counts {
 public:
  WW_DEVICE Counts(const DispatchArguments& arguments, const Workspace& workspace, Plan<kByExpert>& plan,
                   Totals& totals, Operation operation)
      : workspace_(workspace), plan_(plan), totals_(totals), capacity_(arguments.capacity), operation_(operation) {}

  /// A sync must follow.
  WW_DEVICE void prepare() const {
    if (kByExpert) return;
    for_each(Block{}, shape().ranks,
             [&](int rank) { totals_.need[rank] = totals_.from[rank] = totals_.before[rank] = 0; });
  }

  /// A count is its own message, and orders nothing.
  WW_DEVICE void post() const {
    const Warp warp;
    const int bins = epoch() % kEpochsPerRefresh == 0 ? kMaxBins : shape().bins;
    WW_NO_UNROLL
    for (int peer = warp.index(); peer < shape().ranks; peer += warp.count()) {
      if (!workspace_.takes_part(peer)) continue;
      auto* row = workspace_.at<Mailbox>(peer, workspace_.control.counts, workspace_.comm.rank() * kMaxBins);
      for_each(warp, bins, [&](int bin) { row[bin].post_alone(epoch(), bin < shape().bins ? plan_.rows[bin] : 0); });
    }
  }

  /// Lower ranks' rows come first in each bin, which makes the rows dense and their order fixed. The answer is this
  /// thread's own, and the plan and the totals are complete after a sync. With `ok` false it waits for nothing.
  WW_DEVICE bool await(bool ok) const {
    if constexpr (kByExpert) {
      const Warp warp;
      WW_NO_UNROLL
      for (int rank = warp.index(); rank < shape().ranks; rank += warp.count()) lay_out_experts(rank, ok);
    } else {
      // The last warp has the terms to watch.
      for_each_from_last(shape().ranks * shape().ranks, Warp{}.count() > 1 ? kWarpSize : 0, [&](int i) {
        const int source = shape().ranks_divisor.into(i);
        if (ok && workspace_.takes_part(source)) ok = add_count(source, i - source * shape().ranks);
      });
    }
    return ok;
  }

  /// Every thread of every rank gets the same answer.
  WW_DEVICE bool fit(const PeerTerms& peers) const {
    const Warp warp;
    bool fits = true;
    for_each(warp, shape().ranks, [&](int rank) { fits &= totals_.need[rank] <= peers.room[rank]; });
    if (warp.all(fits)) return true;
    if (Block{}.rank() != 0) return false;
    int rank = 0;
    while (totals_.need[rank] <= peers.room[rank]) ++rank;
    report_overflow(workspace_, operation_, rank, totals_.need[rank], peers.room[rank]);
    return false;
  }

  /// In layout "tokens", one warp calls it, after it has written the header.
  WW_DEVICE void show_source_offsets() const {
    const Warp warp;
    std::uint32_t total = 0;
    WW_NO_UNROLL
    for (int source = warp.rank(); source - warp.rank() <= shape().ranks; source += kWarpSize) {
      const std::uint32_t rows = source < shape().ranks ? totals_.from[source] : 0;
      const std::uint32_t end = total + warp.running_sum(rows);
      if (source <= shape().ranks) *workspace_.mine<std::uint32_t>(workspace_.arrays.bounds, source) = end - rows;
      if (source == workspace_.comm.rank())
        workspace_.mine<RoutingHeader>(workspace_.arrays.routing)->own = {end - rows, end};
      total = warp.shuffle(end, kWarpSize - 1);
    }
  }

 private:
  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE std::uint64_t epoch() const { return operation_.call; }

  WW_DEVICE bool add_count(int source, int rank) const {
    const Post post =
        workspace_.await_alone(*workspace_.mine<Mailbox>(workspace_.control.counts, source * kMaxBins + rank), source,
                               epoch(), operation_, false);
    shared_add(&totals_.need[rank], post.message);
    if (source < workspace_.comm.rank()) shared_add(&totals_.before[rank], post.message);
    if (rank == workspace_.comm.rank()) totals_.from[source] = post.message;
    return post.arrived;
  }

  WW_DEVICE void lay_out_experts(int rank, bool& ok) const {
    lay_out_groups(
        workspace_, capacity_, rank, rank, totals_,
        [&](int expert) { return sum_column(workspace_, workspace_.control.counts, expert, operation_, ok); },
        [&](int expert, Group group, BinSum sum) {
          plan_.first_row[expert] += group.first_row + sum.before;
          plan_.gap[expert] = group.first_row - group.rows_before;
          plan_.rank[expert] = static_cast<std::uint8_t>(rank);
          return ok && Block{}.index() + 1 == Block{}.count();
        });
  }

  const Workspace workspace_;
  Plan<kByExpert>& plan_;
  Totals& totals_;
  int capacity_;
  Operation operation_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
