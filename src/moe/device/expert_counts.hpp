// Per-expert counts. Each sender counts its own tokens, so a receiver only adds up one number from each.
#pragma once

#include "moe/device/plan.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory. More experts than this take several passes.
struct Histogram {
  static constexpr int kExperts = 1024;
  std::uint32_t tokens[kExperts];
};

/// Counts the distinct tokens of up to Histogram::kExperts experts.
WW_DEVICE void count_experts(Histogram& histogram, Span experts, Ids ids, int tokens, int top_k) {
  const Block block;
  for (int i = block.rank(); i < experts.end - experts.begin; i += block.size()) histogram.tokens[i] = 0;
  block.sync();
  for (int slot = block.rank(); slot < tokens * top_k; slot += block.size()) {
    const std::int64_t expert = ids[slot];
    if (expert < experts.begin || expert >= experts.end) continue;
    bool repeated = false;
    for (int earlier = slot - slot % top_k; earlier < slot; ++earlier) repeated |= ids[earlier] == expert;
    if (!repeated) shared_add(&histogram.tokens[expert - experts.begin], 1);
  }
  block.sync();
}

/// Writes the counts to the experts' ranks, which must have given their credit.
WW_DEVICE void send_expert_counts(const Workspace& workspace, const Histogram& histogram, Span experts) {
  const Block block;
  const std::size_t own_row = static_cast<std::size_t>(workspace.comm.rank()) * workspace.shape.max_local_experts;
  for (int i = block.rank(); i < experts.end - experts.begin; i += block.size()) {
    const Placement place = *workspace.mine<Placement>(workspace.layout.placements, experts.begin + i);
    *workspace.at<std::uint32_t>(place.rank, workspace.layout.expert_rows, own_row + place.index) = histogram.tokens[i];
  }
}

/// One block adds up what the senders wrote into `expert_counts` and `expert_offsets`.
WW_DEVICE void total_expert_counts(const Workspace& workspace, Histogram& histogram, int local_experts) {
  const Block block;
  const Warp warp;
  const auto* sent = workspace.mine<std::uint32_t>(workspace.layout.expert_rows);
  auto* counts = workspace.mine<std::uint32_t>(workspace.layout.expert_counts);
  auto* offsets = workspace.mine<std::uint32_t>(workspace.layout.expert_offsets);
  if (block.rank() == 0) offsets[0] = 0;
  std::uint32_t total = 0;
  for (int first = 0; first < local_experts; first += Histogram::kExperts) {
    const int experts = lesser(Histogram::kExperts, local_experts - first);
    if (first != 0) block.sync();
    for (int i = block.rank(); i < experts; i += block.size()) {
      std::uint32_t count = 0;
      for (int source = 0; source < workspace.shape.ranks; ++source) {
        count += sent[source * workspace.shape.max_local_experts + first + i];
      }
      counts[first + i] = histogram.tokens[i] = count;
    }
    block.sync();
    for (int base = 0; warp.index() == 0 && base < experts; base += kWarpSize) {
      const int i = base + warp.rank();
      const std::uint32_t end = total + warp.running_sum(i < experts ? histogram.tokens[i] : 0);
      if (i < experts) offsets[first + i + 1] = end;
      total = warp.shuffle(end, kWarpSize - 1);
    }
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
