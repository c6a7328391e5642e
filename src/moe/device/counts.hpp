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
    for_each(Block{}, kByExpert ? 0 : shape().ranks, [&](int rank) { totals_.need[rank] = totals_.from[rank] = 0; });
  }

  /// A count is its own message, and orders nothing. Now and then all mailboxes get one, since one that lay unused for
  /// 2^31 epochs would seem to be from the future.
  WW_DEVICE void post() const {
    const Warp warp;
    const int bins = epoch() % (1U << 30) == 0 ? kMaxBins : shape().bins;
    WW_NO_UNROLL
    for (int peer = warp.index(); peer < shape().ranks; peer += warp.count()) {
      auto* row = workspace_.at<Mailbox>(peer, workspace_.control.counts, workspace_.comm.rank() * kMaxBins);
      for_each(warp, workspace_.takes_part(peer) ? bins : 0,
               [&](int bin) { row[bin].post_alone(epoch(), bin < shape().bins ? plan_.rows[bin] : 0); });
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
      for_each(Block{}, shape().ranks * shape().ranks, [&](int i) {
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

  /// In layout "tokens", one warp calls it.
  WW_DEVICE void show_source_offsets() const {
    const Warp warp;
    std::uint32_t total = 0;
    WW_NO_UNROLL
    for (int source = warp.rank(); source - warp.rank() <= shape().ranks; source += kWarpSize) {
      const std::uint32_t rows = source < shape().ranks ? totals_.from[source] : 0;
      const std::uint32_t end = total + warp.running_sum(rows);
      if (source <= shape().ranks) *workspace_.mine<std::uint32_t>(workspace_.arrays.bounds, source) = end - rows;
      total = warp.shuffle(end, kWarpSize - 1);
    }
  }

 private:
  using Sum = BinSum;

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE std::uint64_t epoch() const { return operation_.call; }

  WW_DEVICE bool add_count(int source, int rank) const {
    const Post post =
        workspace_.await_alone(*workspace_.mine<Mailbox>(workspace_.control.counts, source * kMaxBins + rank), source,
                               epoch(), operation_, false);
    shared_add(&totals_.need[rank], post.message);
    if (source < workspace_.comm.rank()) shared_add(&plan_.first_row[rank], post.message);
    if (rank == workspace_.comm.rank()) totals_.from[source] = post.message;
    return post.arrived;
  }

  /// Looking at several sources at once saves a trip for each, so the wait for one comes only after some such looks.
  WW_DEVICE Sum sum_of(int bin, bool& ok) const {
    constexpr int kInFlight = 8;
    constexpr int kLooks = kKernelsAreFenced ? 32 : 1;
    const auto* column = workspace_.mine<Mailbox>(workspace_.control.counts, bin);
    Sum sum{0, 0};
    int looks = 0;
    WW_NO_UNROLL
    for (int first = 0; ok && first < shape().ranks;) {
      const std::uint32_t wanted = workspace_.taking_part(first, lesser(kInFlight, shape().ranks - first));
      Mailbox copies[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        copies[i] = column[std::ptrdiff_t{first + i} * kMaxBins].copy_if((wanted >> i & 1) != 0);
      Sum more = sum;
      int late = -1;
      WW_UNROLL
      for (int i = kInFlight - 1; i >= 0; --i) {
        const Post post = copies[i].held(epoch());
        if (!post.arrived && (wanted >> i & 1) != 0) late = first + i;
        more.rows += post.message;
        more.before += first + i < workspace_.comm.rank() ? post.message : 0;
      }
      if (late < 0) {
        sum = more;
        first += kInFlight;
      } else if (++looks >= kLooks) {
        ok = workspace_.comm.wait_post(column[std::ptrdiff_t{late} * kMaxBins], late, epoch(), operation_).arrived;
      }
    }
    return sum;
  }

  WW_DEVICE void lay_out_experts(int rank, bool& ok) const {
    lay_out_groups(
        workspace_, capacity_, rank, rank, totals_, [&](int expert) { return sum_of(expert, ok); },
        [&](int expert, Group group, Sum sum) {
          plan_.first_row[expert] += group.first_row + sum.before;
          plan_.gap[expert] = group.first_row - group.rows_before;
          return ok && Block{}.index() == 0;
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
