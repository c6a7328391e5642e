#pragma once

#include "warpwire/device/target.hpp"
#include WW_TARGET_ROWS_HEADER

namespace warpwire {
inline namespace WW_TARGET {

/// Moves and sums rows of any size and alignment, in this rank's memory or a local peer's, as fast as the target
/// can. All lanes of a warp make each call together, with the same arguments.
///
/// `RowPath::bulk` on a GPU stages rows in the block's dynamic shared memory (`LaunchOptions::shared_bytes`), of which
/// each warp takes `staging_bytes`, and a warp makes one such mover in a kernel. What the copy unit cannot take goes
/// the `vector` way: unaligned rows, all rows if a warp has under 512 bytes, and all where WW_HAS_BULK_ROWS is not
/// defined.
template <RowPath kPath = RowPath::vector>
class RowMover {
 public:
  WW_DEVICE RowMover()
    requires(kPath == RowPath::vector)
      : rows_(0) {}
  WW_DEVICE explicit RowMover(std::size_t staging_bytes) : rows_(staging_bytes) {}

  /// Call it before the first move, and after each wait that makes more rows readable or writable.
  WW_DEVICE void begin() { rows_.begin(); }

  /// Reads `bytes` once and writes them to `count` places, at most kMaxRowFanOut. kReuse says how soon the cache
  /// may let what is written go.
  template <Reuse kReuse = Reuse::likely>
  WW_DEVICE void copy(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    rows_.template copy<kReuse>(from, to, count, bytes);
  }

  /// Adds `count` rows of T (float, Half or Bfloat16) to +0 in f32, in the order given, and rounds once. A
  /// row with a weight is added by a fused multiply-add.
  template <class T, Reuse kReuse = Reuse::likely>
  WW_DEVICE void sum(const std::byte* const* from, int count, std::byte* to, std::uint32_t bytes,
                     const float* weights = nullptr) {
    rows_.template sum<T, kReuse>(from, count, to, bytes, weights);
  }

  /// Replaces each of the rows with that sum.
  template <class T>
  WW_DEVICE void sum_in_place(std::byte* const* rows, int count, std::uint32_t bytes)
    requires(kPath == RowPath::vector)
  {
    rows_.template sum_in_place<T>(rows, count, bytes);
  }

  /// After it, what was written counts as ordinary stores of this warp, which a signal or a post can publish.
  WW_DEVICE void finish() { rows_.finish(); }

 private:
  target::Rows<kPath> rows_;
};

/// A plain store to device memory, with the hint `Reuse::unlikely`. Among rows with that hint, a few values without it
/// crowd the cache and slow all the stores.
template <class T>
  requires(sizeof(T) == alignof(T) && sizeof(T) >= 4 && sizeof(T) <= 16)
WW_DEVICE void store_streaming(T* place, T value) {
  target::store_streaming(place, value);
}

// The conversions that a sum uses, for single elements. Narrowing rounds to the nearest, ties to even.
using target::bits_of;
using target::float_from_bits;
using target::narrow;
using target::narrow_pair;
using target::widen;

}  // namespace WW_TARGET
}  // namespace warpwire
