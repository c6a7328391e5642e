// Per-expert counts in layout "tokens". Each sender tallies its own tokens, so a receiver only adds up one number from
// each. The numbers are posts if the control block has room, so that they can be added while the rows are on their way.
// Otherwise they lie in the buffer, and come with the rows.
#pragma once

#include "moe/device/column.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

WW_DEVICE bool posts_tallies(const Shape& shape) { return shape.experts <= kMaxBins; }

/// Tells an expert's rank, in this node, how many tokens this rank has for it. That rank's credit must have come.
template <bool kSpans = false>
WW_DEVICE void send_expert_count(const Workspace& workspace, std::uint64_t epoch, int expert, std::uint32_t tokens) {
  const int sender = kSpans ? workspace.comm.index(Team::local) : workspace.comm.rank();
  const Placement place = workspace.table.placements[expert];
  if (!workspace.takes_part(place.rank) || (kSpans && !DeviceWindow(workspace.site.window).reaches(place.rank))) return;
  if (!kSpans && posts_tallies(workspace.shape)) {
    workspace.at<Mailbox>(place.rank, workspace.control.tallies, sender * kMaxBins + place.index)
        ->post_alone(epoch, tokens);
  } else {
    *workspace.at<std::uint32_t>(place.rank, workspace.arrays.tallies,
                                 sender * workspace.shape.most_experts + place.index) = tokens;
  }
}

/// One block sends the table's finished tally, if it is `wanted`, and clears it.
template <bool kSpans = false>
WW_DEVICE void send_expert_tally(const Workspace& workspace, std::uint64_t epoch, bool wanted) {
  for_each(Block{}, workspace.shape.experts, [&](int expert) {
    if (wanted) send_expert_count<kSpans>(workspace, epoch, expert, workspace.table.tally[expert]);
    workspace.table.tally[expert] = 0;
  });
}

/// One warp calls it, once the block has read this epoch's tallies.
WW_DEVICE void refresh_tally_mailboxes(const Workspace& workspace, std::uint64_t epoch) {
  if (epoch % kEpochsPerRefresh != 0) return;
  for_each(Warp{}, workspace.shape.ranks * kMaxBins,
           [&](int i) { workspace.mine<Mailbox>(workspace.control.tallies, i)->post_alone(epoch); });
}

/// In the expert layouts, one warp adds the counts to the totals.
WW_DEVICE void add_to_totals(const Workspace& workspace, const TableHeader& table) {
  for_each(Warp{}, table.local_experts, [&](int i) {
    device_add(workspace.table.totals + i,
               std::uint64_t{*workspace.mine<std::uint32_t>(workspace.arrays.expert_counts, i)});
  });
}

/// A warp fills `expert_counts` for a warp's width of experts, and perhaps adds to the totals. Each
/// lane brings its expert's count, and gets the sum of those up to it.
WW_DEVICE std::uint32_t show_counts(const Workspace& workspace, const TableHeader& table, bool accumulate, int expert,
                                    std::uint32_t count) {
  if (accumulate && count != 0) device_add(workspace.table.totals + expert, std::uint64_t{count});
  if (expert < table.shown_experts) *workspace.mine<std::uint32_t>(workspace.arrays.expert_counts, expert) = count;
  return Warp{}.running_sum(count);
}

/// One warp fills `expert_offsets`. `sum_of(expert)` is what `show_counts` gives for that expert.
template <class SumOf>
WW_DEVICE void show_offsets(const Workspace& workspace, const TableHeader& table, SumOf sum_of) {
  const Warp warp;
  auto* offsets = workspace.mine<std::uint32_t>(workspace.arrays.expert_offsets);
  if (warp.rank() == 0) offsets[0] = 0;
  std::uint32_t total = 0;
  WW_NO_UNROLL
  for (int expert = warp.rank(); expert - warp.rank() < table.shown_experts; expert += kWarpSize) {
    const std::uint32_t end = total + sum_of(expert);
    if (expert < table.shown_experts) offsets[expert + 1] = end;
    total = warp.shuffle(end, kWarpSize - 1);
  }
}

/// Lives in shared memory: what `show_counts` gave for each local expert.
using RunningSums = std::uint32_t[kMaxBins];

/// The block's warps share the experts out, from `first_warp` down. The answer is this thread's own.
WW_DEVICE bool total_posted_counts(const Workspace& workspace, const TableHeader& table, bool accumulate,
                                   Operation operation, int first_warp, RunningSums& sums) {
  const Warp warp;
  bool ok = true;
  WW_NO_UNROLL
  for (int first = (first_warp - warp.index()) * kWarpSize; first >= 0 && first < table.shown_experts;
       first += (first_warp + 1) * kWarpSize) {
    const int expert = first + warp.rank();
    const std::uint32_t count =
        expert < table.local_experts ? sum_column(workspace, workspace.control.tallies, expert, operation, ok).rows : 0;
    sums[expert] = show_counts(workspace, table, accumulate, expert, ok ? count : 0);
  }
  return ok;
}

/// One warp calls it.
WW_DEVICE void total_buffered_counts(const Workspace& workspace, const TableHeader& table, bool accumulate) {
  const auto* sent = workspace.mine<std::uint32_t>(workspace.arrays.tallies);
  show_offsets(workspace, table, [&](int expert) {
    std::uint32_t count = 0;
    for (int sender = 0; expert < table.local_experts && sender < workspace.comm.size(Team::local); ++sender) {
      if (workspace.takes_part(workspace.comm.member(Team::local, sender)))
        count += sent[sender * workspace.shape.most_experts + expert];
    }
    return show_counts(workspace, table, accumulate, expert, count);
  });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
