// Per-expert counts in layout "tokens". Each sender tallies its own tokens, so a receiver only adds up one number from
// each.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Tells an expert's rank, in this node, how many tokens this rank has for it.
template <bool kSpans = false>
WW_DEVICE void send_expert_count(const Workspace& workspace, int expert, std::uint32_t tokens) {
  const int sender = kSpans ? workspace.comm.index(Team::local) : workspace.comm.rank();
  const Placement place = workspace.table.placements[expert];
  if (!workspace.takes_part(place.rank) || (kSpans && !DeviceWindow(workspace.site.window).reaches(place.rank))) return;
  *workspace.at<std::uint32_t>(place.rank, workspace.arrays.tallies,
                               sender * workspace.shape.most_experts + place.index) = tokens;
}

/// One block writes the finished tally to the experts' ranks of this node, if it is `wanted`, and clears it.
template <bool kSpans = false>
WW_DEVICE void send_expert_tally(const Workspace& workspace, bool wanted) {
  for_each(Block{}, workspace.shape.experts, [&](int expert) {
    if (wanted) send_expert_count<kSpans>(workspace, expert, workspace.table.tally[expert]);
    workspace.table.tally[expert] = 0;
  });
}

/// In the expert layouts, one warp adds the counts to the totals.
WW_DEVICE void add_to_totals(const Workspace& workspace, const TableHeader& table) {
  for_each(Warp{}, table.local_experts, [&](int i) {
    device_add(workspace.table.totals + i,
               std::uint64_t{*workspace.mine<std::uint32_t>(workspace.arrays.expert_counts, i)});
  });
}

/// Each lane clears what it goes on to read, of the senders that wrote nothing.
WW_DEVICE void clear_absent_tallies(const Workspace& workspace, int senders) {
  const int experts = workspace.shape.most_experts;
  WW_NO_UNROLL
  for (int sender = 0; sender < senders; ++sender) {
    if (workspace.takes_part(workspace.comm.member(Team::local, sender))) continue;
    for_each(Warp{}, experts,
             [&](int i) { *workspace.mine<std::uint32_t>(workspace.arrays.tallies, sender * experts + i) = 0; });
  }
}

/// One warp adds up what the senders wrote into `expert_counts` and `expert_offsets`, and perhaps the totals.
WW_DEVICE void total_expert_counts(const Workspace& workspace, const TableHeader& table, int senders, bool accumulate) {
  constexpr int kInFlight = 8;
  const Warp warp;
  const Shape& shape = workspace.shape;
  const auto* sent = workspace.mine<std::uint32_t>(workspace.arrays.tallies);
  auto* counts = workspace.mine<std::uint32_t>(workspace.arrays.expert_counts);
  auto* offsets = workspace.mine<std::uint32_t>(workspace.arrays.expert_offsets);
  if (warp.rank() == 0) offsets[0] = 0;
  if (!workspace.all_take_part()) clear_absent_tallies(workspace, senders);
  std::uint32_t total = 0;
  WW_NO_UNROLL
  for (int first = 0; first < table.shown_experts; first += kWarpSize) {
    const int expert = first + warp.rank();
    std::uint32_t count = 0;
    WW_NO_UNROLL
    for (int base = 0; expert < table.local_experts && base < senders; base += kInFlight) {
      WW_UNROLL
      for (int source = base; source < base + kInFlight; ++source) {
        count += source < senders ? sent[source * shape.most_experts + expert] : 0;
      }
    }
    if (accumulate && count != 0) device_add(workspace.table.totals + expert, std::uint64_t{count});
    const std::uint32_t end = total + warp.running_sum(count);
    if (expert < table.shown_experts) {
      counts[expert] = count;
      offsets[expert + 1] = end;
    }
    total = warp.shuffle(end, kWarpSize - 1);
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
