#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The parts of rows that fall to this warp, in order.
class Turns {
 public:
  WW_DEVICE Turns(const Cut& cut, const Deal& deal, int rows) : cut_(cut), deal_(deal) {
    const int start = Block{}.index() * deal.spacing;
    end_ = start + lesser(deal.reach, rows * cut.parts - start);
    index_ = Warp{}.index() < deal.warps ? start + Warp{}.index() : end_;
    row_ = index_ / cut.parts;
    part_ = index_ - row_ * cut.parts;
  }

  /// The rows in which the block has parts, and perhaps others between them.
  WW_DEVICE static Span rows_of_block(const Cut& cut, const Deal& deal, int rows) {
    const int start = Block{}.index() * deal.spacing;
    const int end = start + lesser(deal.reach, rows * cut.parts - start);
    return start < end ? Span{start / cut.parts, (end - 1) / cut.parts + 1} : Span{0, 0};
  }

  WW_DEVICE bool has_one() const { return index_ < end_; }
  WW_DEVICE int row() const { return row_; }
  WW_DEVICE int part() const { return part_; }

  WW_DEVICE void next() {
    index_ += deal_.step_rows * cut_.parts + deal_.step_parts;
    row_ += deal_.step_rows;
    part_ += deal_.step_parts;
    if (part_ >= cut_.parts) part_ -= cut_.parts, ++row_;
  }

 private:
  const Cut& cut_;
  const Deal& deal_;
  int index_;
  int end_;
  int row_;
  int part_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
