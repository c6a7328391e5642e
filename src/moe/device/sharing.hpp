// Exchanges that take turns in one window. They may divide it differently, so a buffer of one can lie over another
// buffer of the next. None of this runs for an exchange that has a window of its own.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Whether another buffer last used some of this one's bytes.
WW_DEVICE bool is_overlaid(const Workspace& workspace, int buffer, const State& state) {
  const std::uint64_t begin = state.begin;
  const std::uint64_t end = state.end;
  return buffer != workspace.site.buffer && begin < workspace.arrays.end && workspace.arrays.routing < end;
}

/// Calls `body(control, state)` for each such buffer.
template <class Body>
WW_DEVICE void for_each_overlaid(const Workspace& workspace, Body body) {
  if (!workspace.site.shared) return;
  WW_NO_UNROLL
  for (int buffer = 0; buffer < kMaxBuffers; ++buffer) {
    State& state = workspace.state_of(buffer);
    if (is_overlaid(workspace, buffer, state)) body(ControlOffsets(workspace.shape.ranks, buffer), state);
  }
}

/// A graph can outlive its exchange, whose table another may have been given since.
WW_DEVICE bool owns_table(const Workspace& workspace) {
  return !workspace.site.shared || workspace.table.header->owner == workspace.table.owner;
}

/// The block may, if all its threads say so. Each looks at one buffer, so that the loads overlap.
WW_DEVICE bool may_use_window(const Workspace& workspace, Operation operation) {
  if (!workspace.site.shared) return true;
  const char* trouble = nullptr;
  for_each(Block{}, kMaxBuffers, [&](int buffer) {
    const State& state = workspace.state_of(buffer);
    const bool busy = state.pending != 0;
    const bool owned = owns_table(workspace);
    if (is_overlaid(workspace, buffer, state) && busy) {
      trouble =
          "buffer {} lies over a buffer of another exchange that is between its halves. Make the "
          "receive half first, or give both exchanges the same number of buffers";
    }
    if (!owned) trouble = "this graph's exchange has been closed. Keep it while the graph is in use";
  });
  if (trouble != nullptr) workspace.comm.fail(operation, trouble, workspace.site.buffer);
  return trouble == nullptr;
}

/// Whether the buffer's arrays are as this exchange, or one just like it, left them.
WW_DEVICE bool is_laid_out(const Workspace& workspace) {
  return !workspace.site.shared || workspace.state().options == workspace.site.options;
}

/// One thread calls it once all blocks have departed. What the call has overwritten becomes stale.
WW_DEVICE void claim_window(const Workspace& workspace) {
  if (!workspace.site.shared) return;
  State& state = workspace.state();
  if (state.contents.serial >> 32 != workspace.table.owner) state.contents.serial = 0;
  if (is_laid_out(workspace)) return;
  for_each_overlaid(workspace, [](const ControlOffsets&, State& other) {
    other.contents = {};
    other.begin = other.end = other.options = 0;
  });
  state.contents = {};
  state.begin = workspace.arrays.routing;
  state.end = workspace.arrays.end;
  state.options = workspace.site.options;
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
