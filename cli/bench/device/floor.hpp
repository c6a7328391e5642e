// Kernels that move an exchange's bytes with the routing known beforehand and no synchronisation.
#pragma once

#include "bench/device/floor_arguments.hpp"
#include "warpwire/device/groups.hpp"
#include "warpwire/device/rows.hpp"
#include "warpwire/device/target/lane_rows.hpp"

namespace warpwire::bench {
inline namespace WW_TARGET {

/// A piece of a token. Neighbouring ones go to different blocks.
struct Item {
  WW_DEVICE Item(const FloorArguments& floor, std::uint32_t item)
      : token(static_cast<std::uint32_t>(item * floor.per_piece >> 40)),
        start((item - token * floor.pieces) * floor.piece_bytes) {}

  WW_DEVICE static std::uint32_t first() { return Warp{}.index() * Block{}.count() + Block{}.index(); }
  WW_DEVICE static std::uint32_t step() { return Warp{}.count() * Block{}.count(); }

  WW_DEVICE std::byte* row(const FloorArguments& floor) const {
    if (floor.sources != nullptr)
      return floor.window + target::load_constant(floor.sources + token) * kLineBytes + start;
    return floor.rows + std::size_t{token} * floor.row_stride + start;
  }
  WW_DEVICE std::uint32_t place(const FloorArguments& floor, std::uint32_t i) const {
    return i < floor.fan_out ? target::load_constant(floor.places + token * floor.fan_out + i) : kNoPlace;
  }

  std::uint32_t token;
  std::uint32_t start;
};

/// Through the library's row operations.
template <RowPath kPath, bool kSum>
WW_DEVICE void floor_by_mover(const FloorArguments& floor) {
  WW_SHARED std::byte* lists[kMaxWarps][kMaxRowFanOut];
  const Warp warp;
  std::byte** places = lists[warp.index()];
  RowMover<kPath> mover(floor.staging_bytes);
  mover.begin();
  WW_NO_UNROLL
  for (std::uint32_t index = Item::first(); index < floor.items; index += Item::step()) {
    const Item item(floor, index);
    int count = 0;
    for (std::uint32_t first = 0; first < floor.fan_out; first += kWarpSize) {
      const std::uint32_t place = item.place(floor, first + warp.rank());
      if (place != kNoPlace) places[first + warp.rank()] = floor.window + place * kLineBytes + item.start;
      count += warp.tally(place != kNoPlace).total;
    }
    warp.sync();
    const std::uint32_t rest = floor.row_bytes - item.start;
    const std::uint32_t bytes = rest < floor.piece_bytes ? rest : floor.piece_bytes;
    if constexpr (kSum) {
      mover.template sum<Bfloat16>(places, count, item.row(floor), bytes);
    } else {
      mover.copy(item.row(floor), places, count, bytes);
    }
    warp.sync();
  }
  mover.finish();
}

// The next two keep a token's places in the lanes' registers, which makes them the fastest for small batches.
inline constexpr int kPlacesAtOnce = 8;
inline constexpr int kWarpBytes = 16 * kWarpSize;

template <int kVectors, Reuse kReuse>
WW_DEVICE void floor_spread(const FloorArguments& floor) {
  const Warp warp;
  const std::uint32_t own = 16 * warp.rank();
  WW_NO_UNROLL
  for (std::uint32_t index = Item::first(); index < floor.items; index += Item::step()) {
    const Item item(floor, index);
    const std::uint32_t my_place = item.place(floor, warp.rank());
    const auto rest = static_cast<int>(floor.row_bytes - item.start - own);
    const std::byte* row = item.row(floor) + own;
    Bytes16 values[kVectors];
    WW_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = target::load16<kReuse>(row + v * kWarpBytes, v * kWarpBytes < rest);
    }
    std::byte* base = floor.window + item.start + own;
    int first = 0;
    WW_NO_UNROLL
    do {
      WW_UNROLL
      for (int i = 0; i < kPlacesAtOnce; ++i) {
        const std::uint32_t place = warp.shuffle(my_place, first + i);
        WW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (place != kNoPlace && v * kWarpBytes < rest) {
            target::store16<kReuse>(base + place * kLineBytes + v * kWarpBytes, values[v]);
          }
        }
      }
    } while ((first += kPlacesAtOnce) < static_cast<int>(floor.fan_out));
  }
}

/// For a fan-out of at most kPlacesAtOnce. kOneItem is for grids that have a warp for each item.
template <Reuse kReuse, bool kOneItem = false>
WW_DEVICE void floor_gather(const FloorArguments& floor) {
  const Warp warp;
  const std::uint32_t own = 16 * warp.rank();
  std::uint32_t index = Item::first();
  if (index >= floor.items) return;
  Item item(floor, index);
  std::uint32_t my_place = item.place(floor, warp.rank());
  while (index < floor.items) {
    const bool inside = item.start + own < floor.row_bytes;
    const std::byte* base = floor.window + item.start + own;
    std::byte* to = item.row(floor) + own;
    const int count = warp.tally(my_place != kNoPlace).total;
    Bytes16 values[kPlacesAtOnce];
    WW_UNROLL
    for (int i = 0; i < kPlacesAtOnce; ++i) {
      values[i] = target::load16<kReuse>(base + warp.shuffle(my_place, i) * kLineBytes, i < count && inside);
    }
    // The next places load while these rows do.
    index = kOneItem ? floor.items : index + Item::step();
    item = Item(floor, index);
    if (index < floor.items) my_place = item.place(floor, warp.rank());
    target::VectorSum<Bfloat16> sum;
    WW_UNROLL
    for (int i = 0; i < kPlacesAtOnce; ++i) {
      if (i == count) break;
      sum.add(values[i]);
    }
    if (inside) target::store16<kReuse>(to, sum.rounded());
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::bench
