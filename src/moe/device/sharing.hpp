// Exchanges that take turns in one window. They may divide it differently, so a buffer of one can lie over another
// buffer of the next. None of this runs for an exchange that has a window of its own.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Calls `body(control, state)` for each other buffer that last used some of this one's bytes.
template <class Body>
WW_DEVICE void for_each_overlaid(const Workspace& workspace, Body body) {
  if (!workspace.site.shared) return;
  WW_NO_UNROLL
  for (int buffer = 0; buffer < kMaxBuffers; ++buffer) {
    if (buffer == workspace.site.buffer) continue;
    const ControlOffsets control(workspace.shape.ranks, buffer);
    State& state = *workspace.mine<State>(control.state);
    if (state.begin < workspace.arrays.end && workspace.arrays.routing < state.end) body(control, state);
  }
}

/// A graph can outlive its exchange, whose table another may have been given since.
WW_DEVICE bool owns_table(const Workspace& workspace) {
  return !workspace.site.shared || workspace.table.header->owner == workspace.table.owner;
}

/// The same answer in every thread of the kernel.
WW_DEVICE bool may_use_window(const Workspace& workspace, Operation operation) {
  bool free = true;
  for_each_overlaid(workspace, [&](const ControlOffsets&, const State& state) { free &= state.pending == 0; });
  if (free && owns_table(workspace)) return true;
  if (Block{}.rank() != 0) return false;
  workspace.comm.fail(operation,
                      free ? "this graph's exchange has been closed. Keep it while the graph is in use"
                           : "buffer {} lies over a buffer of another exchange that is between its halves. Make the "
                             "receive half first, or give both exchanges the same number of buffers",
                      workspace.site.buffer);
  return false;
}

/// Whether the buffer's arrays are as this exchange, or one just like it, left them.
WW_DEVICE bool is_laid_out(const Workspace& workspace) {
  return !workspace.site.shared || workspace.state().options == workspace.site.options;
}

/// One thread calls it once all blocks have departed. What the call has overwritten becomes stale.
WW_DEVICE void claim_window(const Workspace& workspace) {
  if (is_laid_out(workspace)) return;
  for_each_overlaid(workspace, [](const ControlOffsets&, State& other) {
    other.contents = {};
    other.begin = other.end = other.options = 0;
  });
  State& state = workspace.state();
  state.contents = {};
  state.begin = workspace.arrays.routing;
  state.end = workspace.arrays.end;
  state.options = workspace.site.options;
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
