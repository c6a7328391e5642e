#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The block's parts, and perhaps others between them.
WW_DEVICE Span parts_of_block(const Cut& cut, const Deal& deal, int rows) {
  const int start = Block{}.index() * deal.spacing;
  return {start, start + lesser(deal.reach, rows * cut.parts - start)};
}

/// The rows in which those lie.
WW_DEVICE Span rows_of_block(const Cut& cut, const Deal& deal, int rows) {
  const auto [start, end] = parts_of_block(cut, deal, rows);
  return start < end ? Span{start / cut.parts, (end - 1) / cut.parts + 1} : Span{0, 0};
}

/// Each bundle falls to one block. Unless parts are drawn, that is the block which has its first part.
WW_DEVICE Span bundles_of_block(const Cut& cut, const Deal& deal, int tokens) {
  if (deal.drawn) return Span::share_of((tokens + kBundleTokens - 1) / kBundleTokens);
  const int parts = kBundleTokens * cut.parts;
  const auto [start, end] = parts_of_block(cut, deal, tokens);
  return {(start + parts - 1) / parts, (end + parts - 1) / parts};
}

/// The parts of rows that fall to this warp, in order. Over a long batch, warps with fixed shares drift apart, which
/// slows the memory, and end at different times. So there each draws its next part from a counter of the rank's.
template <bool kMayDraw>
class Turns {
 public:
  WW_DEVICE Turns(const Cut& cut, const Deal& deal, int rows) : cut_(cut), deal_(deal) {
    const auto [start, end] = parts_of_block(cut, deal, rows);
    end_ = end;
    go_to(Warp{}.index() < deal.warps ? start + Warp{}.index() : end_);
  }

  WW_DEVICE bool has_one() const { return index_ < end_; }
  WW_DEVICE int row() const { return row_; }
  WW_DEVICE int part() const { return part_; }

  /// Comes before the first `next`. All warps must then take all their turns, or fail: a recovery clears the counter.
  WW_DEVICE void begin(const Workspace& workspace) { draw(workspace); }

  WW_DEVICE void next(const Workspace& workspace) {
    const int step = deal_.step_rows * cut_.parts + deal_.step_parts;
    if (draws()) {
      const auto ticket = static_cast<int>(Warp{}.shuffle(ticket_, 0));
      // There is one draw for each part, so the last sets the counter back to 0.
      if (ticket + 1 == end_ && Warp{}.rank() == 0)
        device_add(&workspace.state().parts_drawn, static_cast<std::uint32_t>(-end_));
      go_to(step + ticket);
      return draw(workspace);
    }
    index_ += step;
    row_ += deal_.step_rows;
    part_ += deal_.step_parts;
    if (part_ >= cut_.parts) part_ -= cut_.parts, ++row_;
  }

 private:
  WW_DEVICE bool draws() const { return kMayDraw && deal_.drawn; }

  WW_DEVICE void go_to(int index) {
    index_ = index;
    row_ = index / cut_.parts;
    part_ = index - row_ * cut_.parts;
  }

  /// A turn ahead, so that nothing waits for the answer.
  WW_DEVICE void draw(const Workspace& workspace) {
    if (draws() && has_one() && Warp{}.rank() == 0) ticket_ = device_add(&workspace.state().parts_drawn, 1U);
  }

  const Cut& cut_;
  const Deal& deal_;
  int index_;
  int end_;
  int row_;
  int part_;
  std::uint32_t ticket_ = 0;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
