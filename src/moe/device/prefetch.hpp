// A kernel's small arrays have mostly left the cache since their last use, and it would otherwise wait for one after
// another. A prefetch reads nothing, so these may come before the last kernel's end.
#pragma once

#include "moe/device/turns.hpp"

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
  if (site.shared && thread < kMaxBuffers) prefetch(window.local(ControlOffsets(site.shape.ranks, thread).state));
  prefetch_start(window.local(site.control.state), site.control.counts - site.control.state);
  prefetch_start(site.comm.vitals, 1);
}

/// What a dispatch reads up to each warp's first part.
WW_DEVICE void prefetch_inputs(const DispatchArguments& arguments, const Workspace& workspace, const Turns& turns) {
  const Warp warp;
  const Shape& shape = workspace.shape;
  const std::size_t slots = static_cast<std::size_t>(arguments.tokens) * shape.top_k;
  prefetch_start(arguments.ids, slots * arguments.id_bytes);
  if (arguments.weights != nullptr) prefetch_start(arguments.weights, slots * sizeof(float));
  prefetch_start(workspace.table.header, workspace.table.bytes_read);
  if (warp.index() < shape.ranks) {
    prefetch_start<Warp>(workspace.mine<Mailbox>(workspace.control.counts, warp.index() * std::size_t{kMaxBins}),
                         shape.bins * sizeof(Mailbox));
  }
  if (!turns.has_one()) return;
  const auto token = static_cast<std::size_t>(turns.row());
  if (turns.part() < arguments.cut.pieces) {
    const std::uint32_t unit = shape.quantize == Quantize::none ? 1 : (shape.dtype == Dtype::f32 ? 4 : 2);
    const std::uint32_t bytes = arguments.cut.piece_size * unit;
    const std::uint32_t start = turns.part() * bytes;
    prefetch_start<Warp>(arguments.x + token * shape.input_bytes + start, lesser(bytes, shape.input_bytes - start));
  } else if (arguments.scales != nullptr) {
    prefetch_start<Warp>(arguments.scales + token * shape.scale_bytes, shape.scale_bytes);
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
