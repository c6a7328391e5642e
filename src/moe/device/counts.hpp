// Every rank tells every rank its rows for each bin. From that each works out where all rows go, and whether they fit.
#pragma once

#include "moe/device/plan.hpp"
#include "moe/device/terms.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct Totals {
  std::uint32_t need[kMaxLocalRanks];  ///< What each rank's room must hold.
  // Of this rank, as in RoutingHeader.
  std::int32_t count;
  std::int32_t extent;
  std::int32_t end;  ///< Of the last group, with its padding.
};

template <bool kByExpert>
class Counts {
 public:
  WW_DEVICE Counts(const DispatchArguments& arguments, Plan<kByExpert>& plan, Totals& totals, Operation operation)
      : workspace_(arguments.site),
        plan_(plan),
        totals_(totals),
        capacity_(arguments.capacity),
        operation_(operation) {}

  /// A count is its own message, and orders nothing. Now and then all mailboxes get one, since one that lay unused for
  /// 2^31 epochs would seem to be from the future.
  WW_DEVICE void post() const {
    const Warp warp;
    const int bins = epoch() % (1U << 30) == 0 ? kMaxBins : shape().bins;
    const int strips = (bins + kWarpSize - 1) / kWarpSize;
    WW_NO_UNROLL
    for (int strip = warp.index(); strip < strips * shape().ranks; strip += warp.count()) {
      const int peer = strip / strips;
      const int bin = (strip - peer * strips) * kWarpSize + warp.rank();
      auto* row = workspace_.at<Mailbox>(peer, workspace_.control.counts, workspace_.comm.rank() * kMaxBins);
      if (bin < bins) row[bin].post_alone(epoch(), bin < shape().bins ? plan_.rows[bin] : 0);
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
      for_each(Block{}, shape().ranks, [&](int rank) {
        const Sum sum = sum_of(rank, ok);
        plan_.first_row[rank] += sum.before;
        totals_.need[rank] = sum.rows;
        if (rank == workspace_.comm.rank()) totals_.count = totals_.extent = totals_.end = static_cast<int>(sum.rows);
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
    workspace_.comm.overflow(
        operation_,
        shape().padded()
            ? "an expert of rank {} needs {} rows, but has room for {}. Raise capacity, or send fewer tokens"
            : "rank {} needs {} rows, but has room for {}. Raise capacity or the rows of its out, or send fewer tokens",
        rank, totals_.need[rank], peers.room[rank]);
    return false;
  }

  /// Block 0 ends this rank's list of groups.
  WW_DEVICE void close_groups(const TableHeader& table) const {
    if (Block{}.rank() == 0) {
      if (!kByExpert) groups()[0] = {0, 0};
      groups()[kByExpert ? table.local_experts : 1] = {totals_.end, totals_.count};
    }
    if constexpr (kByExpert) {
      for_each(Block{}, table.shown_experts - table.local_experts + 1, [&](int i) {
        const int index = table.local_experts + i;
        if (index < table.shown_experts) *workspace_.mine<std::int32_t>(workspace_.arrays.expert_counts, index) = 0;
        *workspace_.mine<std::int32_t>(workspace_.arrays.expert_offsets, index) = totals_.end;
      });
    }
  }

 private:
  struct Sum {
    std::uint32_t before;  ///< From the lower ranks.
    std::uint32_t rows;
  };

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE std::uint64_t epoch() const { return operation_.call; }
  WW_DEVICE Group* groups() const {
    return workspace_.mine<Group>(workspace_.arrays.routing + RoutingOffsets::kGroups);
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
      Mailbox copies[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        copies[i] = column[std::ptrdiff_t{first + i} * kMaxBins].copy_if(first + i < shape().ranks);
      Sum more = sum;
      int late = -1;
      WW_UNROLL
      for (int i = kInFlight - 1; i >= 0; --i) {
        const Post post = copies[i].held(epoch());
        if (!post.arrived && first + i < shape().ranks) late = first + i;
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

  /// A warp lays one rank's groups end to end.
  WW_DEVICE void lay_out_experts(int rank, bool& ok) const {
    const Warp warp;
    const Table& table = workspace_.table;
    const bool own = rank == workspace_.comm.rank();
    const int start = table.rank_starts[rank];
    const int experts = table.rank_starts[rank + 1] - start;
    const auto alignment = static_cast<std::uint32_t>(shape().alignment);
    std::uint32_t end = 0;
    std::uint32_t count = 0;
    std::uint32_t fullest = 0;
    if (own && warp.rank() == 0) totals_.extent = 0;
    WW_NO_UNROLL
    for (int index = warp.rank(); index - warp.rank() < experts; index += kWarpSize) {
      const int expert = index < experts ? table.experts_by_rank[start + index] : -1;
      const Sum sum = expert >= 0 ? sum_of(expert, ok) : Sum{0, 0};
      const std::uint32_t before = count + warp.running_sum(sum.rows) - sum.rows;
      count = warp.shuffle(before + sum.rows, kWarpSize - 1);
      std::uint32_t first_row = shape().padded() ? index * capacity_ : before;
      if (alignment > 1) {
        const std::uint32_t span = (sum.rows + alignment - 1) / alignment * alignment;
        first_row = end + warp.running_sum(span) - span;
        end = warp.shuffle(first_row + span, kWarpSize - 1);
      }
      fullest = sum.rows > fullest ? sum.rows : fullest;
      warp.sync();
      if (expert < 0) continue;
      plan_.first_row[expert] += first_row + sum.before;
      plan_.gap[expert] = first_row - before;
      plan_.rank[expert] = static_cast<std::uint8_t>(rank);
      if (own && sum.rows != 0 && before + sum.rows == count) totals_.extent = static_cast<int>(first_row + sum.rows);
      if (own && ok && Block{}.index() == 0) show_group(index, first_row, before, sum.rows);
    }
    if (alignment == 1) end = shape().padded() ? experts * capacity_ : count;
    const std::uint32_t need = shape().padded() ? largest(fullest) : end;
    if (warp.rank() != 0) return;
    totals_.need[rank] = need;
    if (own) totals_.count = static_cast<int>(count), totals_.end = static_cast<int>(end);
  }

  WW_DEVICE static std::uint32_t largest(std::uint32_t value) {
    const Warp warp;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const std::uint32_t other = warp.shuffle(value, warp.rank() ^ distance);
      value = other > value ? other : value;
    }
    return value;
  }

  WW_DEVICE void show_group(int index, std::uint32_t first_row, std::uint32_t before, std::uint32_t rows) const {
    groups()[index] = {static_cast<std::int32_t>(first_row), static_cast<std::int32_t>(before)};
    *workspace_.mine<std::uint32_t>(workspace_.arrays.expert_counts, index) = rows;
    *workspace_.mine<std::uint32_t>(workspace_.arrays.expert_offsets, index) = first_row;
  }

  const Workspace workspace_;
  Plan<kByExpert>& plan_;
  Totals& totals_;
  int capacity_;
  Operation operation_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
