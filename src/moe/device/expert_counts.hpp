// Per-expert counts. Each sender tallies its own tokens, so a receiver only adds up one number from each.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

WW_DEVICE void clear_expert_tally(const Workspace& workspace) {
  for_each(Block{}, workspace.shape.experts,
           [&](int expert) { *workspace.mine<std::uint32_t>(workspace.layout.expert_tally, expert) = 0; });
}

/// One block writes the finished tally to the experts' ranks.
WW_DEVICE void send_expert_tally(const Workspace& workspace) {
  const Layout& layout = workspace.layout;
  const int own_row = workspace.comm.rank() * workspace.shape.max_local_experts;
  for_each(Block{}, workspace.shape.experts, [&](int expert) {
    const Placement place = *workspace.mine<Placement>(layout.placements, expert);
    const std::uint32_t tokens = *workspace.mine<std::uint32_t>(layout.expert_tally, expert);
    *workspace.at<std::uint32_t>(place.rank, layout.expert_rows, own_row + place.index) = tokens;
  });
}

/// One warp adds up what the senders wrote into `expert_counts` and `expert_offsets`.
WW_DEVICE void total_expert_counts(const Workspace& workspace, int local_experts) {
  constexpr int kInFlight = 8;
  const Warp warp;
  const Shape& shape = workspace.shape;
  const auto* sent = workspace.mine<std::uint32_t>(workspace.layout.expert_rows);
  auto* counts = workspace.mine<std::uint32_t>(workspace.layout.expert_counts);
  auto* offsets = workspace.mine<std::uint32_t>(workspace.layout.expert_offsets);
  if (warp.rank() == 0) offsets[0] = 0;
  std::uint32_t total = 0;
  WW_NO_UNROLL
  for (int first = 0; first < local_experts; first += kWarpSize) {
    const int expert = first + warp.rank();
    std::uint32_t count = 0;
    WW_NO_UNROLL
    for (int base = 0; expert < local_experts && base < shape.ranks; base += kInFlight) {
      WW_UNROLL
      for (int source = base; source < base + kInFlight; ++source) {
        count += source < shape.ranks ? sent[source * shape.max_local_experts + expert] : 0;
      }
    }
    const std::uint32_t end = total + warp.running_sum(count);
    if (expert < local_experts) {
      counts[expert] = count;
      offsets[expert + 1] = end;
    }
    total = warp.shuffle(end, kWarpSize - 1);
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
