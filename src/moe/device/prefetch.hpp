// A kernel's small arrays have mostly left the cache since their last use, and it would otherwise wait for one after
// another. A prefetch reads nothing, so these may come before the last kernel's end.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Asks for a line for each of the group's threads.
template <class Group = Block>
WW_DEVICE void prefetch_start(const void* array, std::size_t bytes) {
  const std::size_t at = Carver::kLineBytes * Group{}.rank();
  if (at < bytes) prefetch(static_cast<const std::byte*>(array) + at);
}

WW_DEVICE void prefetch_states(const Site& site) {
  const DeviceWindow window(site.window);
  const int thread = Block{}.rank();
  if (site.shared && thread < kMaxBuffers) prefetch(window.local(site.control.stride * thread));
  prefetch_start(window.local(site.control.state), site.control.counts - site.control.state);
  prefetch_start(site.comm.vitals, 1);
}

/// Asks for a line for each thread of the kernel.
WW_DEVICE void prefetch_by_all(const std::byte* array, std::size_t bytes) {
  const Block block;
  const std::size_t at = Carver::kLineBytes * (block.rank() * block.count() + block.index());
  if (at < bytes) prefetch(array + at);
}

/// What a dispatch reads to plan.
WW_DEVICE void prefetch_routing(const DispatchArguments& arguments, const Workspace& workspace) {
  const Warp warp;
  const Shape& shape = workspace.shape;
  prefetch_start(arguments.ids, static_cast<std::size_t>(arguments.tokens) * shape.top_k * arguments.id_bytes);
  prefetch_start(workspace.table.header, workspace.table.bytes_read);
  if (warp.index() >= shape.ranks) return;
  prefetch_start<Warp>(workspace.mine<Mailbox>(workspace.control.counts, warp.index() * std::size_t{kMaxBins}),
                       shape.bins * sizeof(Mailbox));
}

/// What it sends first.
WW_DEVICE void prefetch_rows(const DispatchArguments& arguments) {
  const Site& site = arguments.site;
  const auto tokens = static_cast<std::size_t>(arguments.tokens);
  prefetch_by_all(arguments.x, tokens * site.shape.input_bytes);
  if (arguments.scales != nullptr) prefetch_by_all(arguments.scales, tokens * site.shape.scale_bytes);
  if (arguments.weights != nullptr) prefetch_start(arguments.weights, tokens * site.shape.top_k * sizeof(float));
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
