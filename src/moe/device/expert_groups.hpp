// From the rows of each bin to where its group lies, and whether all fit.
#pragma once

#include "moe/device/column.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct Totals {
  std::uint32_t need[kMaxLocalRanks];  ///< What the room of each rank of the node must hold.
  // In layout "tokens" within a node: the rows that each rank sends here, and those of lower ranks than this on each.
  std::uint32_t from[kMaxLocalRanks];
  std::uint32_t before[kMaxLocalRanks];
  // Of this rank, as in RoutingHeader.
  std::int32_t count;
  std::int32_t extent;
  std::int32_t end;  ///< Of the last group, with its padding.
};

WW_DEVICE Group* groups_of(const Workspace& workspace) {
  return workspace.mine<Group>(workspace.arrays.routing + RoutingOffsets::kGroups);
}

WW_DEVICE std::uint32_t largest_in_warp(std::uint32_t value) {
  const Warp warp;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const std::uint32_t other = warp.shuffle(value, warp.rank() ^ distance);
    value = other > value ? other : value;
  }
  return value;
}

/// A warp lays the groups of one rank of this node end to end. `sum_of(expert)` gives a BinSum, and `placed(expert,
/// group, sum)` is told the result. If that returns true, and the expert is this rank's, its group is shown.
template <class SumOf, class Placed>
WW_DEVICE void lay_out_groups(const Workspace& workspace, int capacity, int rank, int local_index, Totals& totals,
                              SumOf sum_of, Placed placed) {
  const Warp warp;
  const Shape& shape = workspace.shape;
  const Table& table = workspace.table;
  const bool own = rank == workspace.comm.rank();
  const int start = table.rank_starts[rank];
  const int experts = table.rank_starts[rank + 1] - start;
  const auto alignment = static_cast<std::uint32_t>(shape.alignment);
  std::uint32_t end = 0;
  std::uint32_t count = 0;
  std::uint32_t fullest = 0;
  if (own && warp.rank() == 0) totals.extent = 0;
  WW_NO_UNROLL
  for (int index = warp.rank(); index - warp.rank() < experts; index += kWarpSize) {
    const int expert = index < experts ? table.experts_by_rank[start + index] : -1;
    const BinSum sum = expert >= 0 ? sum_of(expert) : BinSum{0, 0};
    const std::uint32_t before = count + warp.running_sum(sum.rows) - sum.rows;
    count = warp.shuffle(before + sum.rows, kWarpSize - 1);
    std::uint32_t first_row = shape.padded() ? index * capacity : before;
    if (alignment > 1) {
      const std::uint32_t span = (sum.rows + alignment - 1) / alignment * alignment;
      first_row = end + warp.running_sum(span) - span;
      end = warp.shuffle(first_row + span, kWarpSize - 1);
    }
    fullest = sum.rows > fullest ? sum.rows : fullest;
    warp.sync();
    if (expert < 0) continue;
    const Group group{static_cast<std::int32_t>(first_row), static_cast<std::int32_t>(before)};
    const bool shown = placed(expert, group, sum);
    if (own && sum.rows != 0 && before + sum.rows == count) totals.extent = static_cast<int>(first_row + sum.rows);
    if (!own || !shown) continue;
    groups_of(workspace)[index] = group;
    *workspace.mine<std::uint32_t>(workspace.arrays.expert_counts, index) = sum.rows;
    *workspace.mine<std::uint32_t>(workspace.arrays.expert_offsets, index) = first_row;
    *workspace.mine<std::uint32_t>(workspace.arrays.bounds, index) = first_row + sum.rows;
  }
  if (alignment == 1) end = shape.padded() ? experts * capacity : count;
  const std::uint32_t need = shape.padded() ? largest_in_warp(fullest) : end;
  if (warp.rank() != 0) return;
  totals.need[local_index] = need;
  if (own) totals.count = static_cast<int>(count), totals.end = static_cast<int>(end);
}

/// In layout "tokens", one thread calls it.
WW_DEVICE void show_one_group(const Workspace& workspace, int rows) {
  groups_of(workspace)[0] = {0, 0};
  groups_of(workspace)[1] = {rows, rows};
}

/// In the expert layouts, one block ends this rank's list of groups.
WW_DEVICE void close_groups(const Workspace& workspace, const TableHeader& table, const Totals& totals) {
  if (Block{}.rank() == 0) groups_of(workspace)[table.local_experts] = {totals.end, totals.count};
  for_each(Block{}, table.shown_experts - table.local_experts + 1, [&](int i) {
    const int index = table.local_experts + i;
    *workspace.mine<std::int32_t>(workspace.arrays.expert_offsets, index) = totals.end;
    if (index == table.shown_experts) return;
    *workspace.mine<std::int32_t>(workspace.arrays.expert_counts, index) = 0;
    *workspace.mine<std::int32_t>(workspace.arrays.bounds, index) = totals.end;
  });
}

WW_DEVICE void report_overflow(const Workspace& workspace, Operation operation, int rank, std::uint32_t need,
                               std::uint32_t room) {
  workspace.comm.overflow(
      operation,
      workspace.shape.padded()
          ? "an expert of rank {} needs {} rows, but has room for {}. Raise capacity, or send fewer tokens"
          : "rank {} needs {} rows, but has room for {}. Raise capacity or the rows of its out, or send fewer tokens",
      rank, need, room);
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
