// What a receiver does to its rows once they have landed: it fans a token out to its other experts here, fills the
// caller's `out`, turns the scales into columns, and zeroes what is not in use.
#pragma once

#include "moe/device/rows_in_use.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct Arrivals {
  static constexpr int kRows = 1024;

  struct alignas(8) Move {
    std::int32_t row;
    std::int32_t lead_row;
  };

  Move moves[kRows];
  std::uint16_t copied[kRows];  ///< The moves whose bytes have somewhere to go.
  std::uint32_t copied_count;
};

template <bool kByExpert, RowPath kPath>
class Arranger {
 public:
  WW_DEVICE Arranger(const DispatchArguments& arguments, Arrivals& arrivals, RowMover<kPath>& mover)
      : arguments_(arguments), workspace_(arguments.site), arrivals_(arrivals), mover_(mover) {}

  /// Every block calls it, after a sync.
  WW_DEVICE void run(int count, const TableHeader& table) {
    const Span share = Span::share_of(count);
    mover_.begin();
    WW_NO_UNROLL
    for (int first = share.begin; first < share.end; first += Arrivals::kRows) {
      const int rows = lesser(share.end - first, +Arrivals::kRows);
      list_moves(first, rows);
      copy_rows();
      if (shape().column_bytes == 4) turn_scales<std::uint32_t>(rows);
      if (shape().column_bytes == 1) turn_scales<std::byte>(rows);
      if (first + rows < share.end) Block{}.sync();
    }
    if (shape().zero_unused) zero_unused(table);
    mover_.finish();
  }

 private:
  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const BufferOffsets& arrays() const { return workspace_.arrays; }
  WW_DEVICE std::byte* row_of(std::size_t offset, std::size_t row_bytes, std::size_t row) const {
    return workspace_.mine<std::byte>(offset, row * row_bytes);
  }
  WW_DEVICE std::byte* shown_row(std::size_t row) const {
    return (arguments_.out != nullptr ? arguments_.out : workspace_.mine<std::byte>(arrays().tokens)) +
           row * shape().token_bytes;
  }

  WW_DEVICE void list_moves(int first, int rows) const {
    const Block block;
    if (block.rank() == 0) arrivals_.copied_count = 0;
    block.sync();
    for_each(block, rows, [&](int i) {
      Arrivals::Move move{first + i, first + i};
      if constexpr (kByExpert) {
        const Note note = *workspace_.mine<Note>(arrays().notes, first + i);
        *workspace_.mine<float>(arrays().weights, note.row) = note.weight;
        *workspace_.mine<Source>(arrays().source, note.row) = {static_cast<std::int32_t>(note.source / kMaxTokens),
                                                               static_cast<std::int32_t>(note.source % kMaxTokens)};
        move = {note.row, note.lead_row};
      }
      arrivals_.moves[i] = move;
      if (move.row != move.lead_row || arguments_.out != nullptr) {
        arrivals_.copied[shared_add(&arrivals_.copied_count, 1)] = static_cast<std::uint16_t>(i);
      }
    });
    block.sync();
  }

  /// A row has a part for each piece, and may have one for its scales and one for its extra bytes.
  WW_DEVICE void copy_rows() {
    const Warp warp;
    const Cut& cut = arguments_.local_cut;
    const int parts = static_cast<int>(arrivals_.copied_count) * cut.parts;
    WW_NO_UNROLL
    for (int index = warp.index(); index < parts; index += warp.count()) {
      const int part = index % cut.parts;
      const Arrivals::Move move = arrivals_.moves[arrivals_.copied[index / cut.parts]];
      const bool of_extra = part + 1 == cut.parts && shape().extra_bytes != 0;
      const std::size_t side = of_extra ? arrays().extra : arrays().scales;
      std::uint32_t bytes = of_extra ? shape().extra_bytes : shape().scale_bytes;
      const std::byte* from = row_of(side, bytes, move.lead_row);
      std::byte* to = row_of(side, bytes, move.row);
      if (part < cut.pieces) {
        const std::uint32_t start = part * cut.piece_size;
        from = row_of(arrays().tokens, shape().token_bytes, move.lead_row) + start;
        to = shown_row(move.row) + start;
        bytes = lesser(cut.piece_size, shape().token_bytes - start);
      }
      if (from != to) copy_by_warp(mover_, from, to, bytes);
    }
  }

  template <class Scale>
  WW_DEVICE Scale* in_column(int row, int column) const {
    const std::size_t columns = shape().scale_bytes / sizeof(Scale);
    const int expert = shape().padded() ? row / arguments_.capacity : 0;
    return workspace_.mine<Scale>(
        arrays().scale_columns,
        (expert * columns + column) * shape().scale_stride(arguments_.capacity) + (row - expert * arguments_.capacity));
  }

  /// Scales cross the link row by row, as a column's would be as many small writes.
  template <class Scale>
  WW_DEVICE void turn_scales(int rows) const {
    constexpr int kInFlight = 4;
    const Warp warp;
    const auto columns = static_cast<int>(shape().scale_bytes / sizeof(Scale));
    const int strips = (rows + kWarpSize - 1) / kWarpSize;
    WW_NO_UNROLL
    for (int patch = warp.index(); patch < strips * ((columns + kInFlight - 1) / kInFlight); patch += warp.count()) {
      const int index = patch % strips * kWarpSize + warp.rank();
      const int first = patch / strips * kInFlight;
      if (index >= rows) continue;
      const Arrivals::Move move = arrivals_.moves[index];
      const auto* from =
          reinterpret_cast<const Scale*>(row_of(arrays().scales, shape().scale_bytes, move.lead_row)) + first;
      Scale* to = in_column<Scale>(move.row, first);
      Scale values[kInFlight] = {};
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < columns) values[i] = from[i];
      }
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < columns) to[std::ptrdiff_t{i} * shape().scale_stride(arguments_.capacity)] = values[i];
      }
    }
  }

  /// All such rows each time, since the caller may have written to them.
  WW_DEVICE void zero_unused(const TableHeader& table) const {
    const Warp warp;
    const RowsInUse in_use(workspace_.mine<std::byte>(arrays().routing), kByExpert ? table.local_experts : 1);
    const std::int64_t rows = std::int64_t{arguments_.capacity} * (shape().padded() ? table.shown_experts : 1);
    const std::int64_t token_rows = arguments_.out != nullptr ? arguments_.out_rows : rows;
    for_each_by_warps(rows < token_rows ? token_rows : rows, [&](std::size_t index) {
      const auto row = static_cast<int>(index);
      if (in_use.holds(row)) return;
      if (row < token_rows) zero_by_warp(shown_row(row), shape().token_bytes);
      if (row >= rows) return;
      zero_by_warp(row_of(arrays().extra, shape().extra_bytes, row), shape().extra_bytes);
      const auto scale_bytes = static_cast<int>(shape().scale_bytes);
      if (shape().column_bytes == 0) zero_by_warp(row_of(arrays().scales, scale_bytes, row), scale_bytes);
      if (shape().column_bytes == 1) for_each(warp, scale_bytes, [&](int i) { *in_column<std::byte>(row, i) = {}; });
      if (shape().column_bytes == 4)
        for_each(warp, scale_bytes / 4, [&](int i) { *in_column<std::uint32_t>(row, i) = 0; });
      if (warp.rank() != 0) return;
      *workspace_.mine<Source>(arrays().source, row) = {};
      if (kByExpert) *workspace_.mine<float>(arrays().weights, row) = 0;
    });
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  Arrivals& arrivals_;
  RowMover<kPath>& mover_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
