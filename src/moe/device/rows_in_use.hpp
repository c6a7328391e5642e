// Finds a rank's rows in use among its groups, and copies and zeroes runs of bytes.
#pragma once

#include "moe/device/workspace.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

class RowsInUse {
 public:
  WW_DEVICE RowsInUse(const std::byte* routing, int groups)
      : groups_(reinterpret_cast<const Group*>(routing + RoutingOffsets::kGroups)), count_(groups) {}

  /// The row that has `index` rows in use before it.
  WW_DEVICE int operator[](int index) const {
    const Group group = groups_[last_with([&](const Group& each) { return each.rows_before <= index; })];
    return group.first_row + index - group.rows_before;
  }

  WW_DEVICE bool holds(int row) const {
    const int at = last_with([&](const Group& each) { return each.first_row <= row; });
    return at < count_ && row - groups_[at].first_row < groups_[at + 1].rows_before - groups_[at].rows_before;
  }

 private:
  template <class Test>
  WW_DEVICE int last_with(Test test) const {
    int low = 0;
    for (int high = count_; low < high;) {
      const int middle = (low + high + 1) / 2;
      test(groups_[middle]) ? low = middle : high = middle - 1;
    }
    return low;
  }

  const Group* groups_;
  int count_;
};

/// Shares [0, count) out among all warps of the kernel.
template <class Body>
WW_DEVICE void for_each_by_warps(std::size_t count, Body body) {
  const Warp warp;
  const Block block;
  const int warps = warp.count() * block.count();
  WW_NO_UNROLL
  for (std::size_t index = warp.index() * block.count() + block.index(); index < count; index += warps) body(index);
}

template <RowPath kPath>
WW_DEVICE void copy_by_warp(RowMover<kPath>& mover, const std::byte* from, std::byte* to, std::uint32_t bytes) {
  mover.copy(from, &to, 1, bytes);
}

/// [begin, end)
struct ByteSpan {
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// All warps of the kernel copy one run of bytes, but for a gap in it.
template <RowPath kPath>
WW_DEVICE void copy_by_all(RowMover<kPath>& mover, const std::byte* from, std::byte* to, std::size_t bytes,
                           ByteSpan gap = {}) {
  constexpr std::size_t kChunkBytes = kWarpSize == 1 ? 65536 : 5120;
  const std::size_t before = (gap.begin + kChunkBytes - 1) / kChunkBytes;
  for_each_by_warps(before + (bytes - gap.end + kChunkBytes - 1) / kChunkBytes, [&](std::size_t chunk) {
    const std::size_t at = chunk < before ? chunk * kChunkBytes : gap.end + (chunk - before) * kChunkBytes;
    const std::size_t left = (chunk < before ? gap.begin : bytes) - at;
    copy_by_warp(mover, from + at, to + at, static_cast<std::uint32_t>(lesser(left, +kChunkBytes)));
  });
}

WW_DEVICE void zero_by_warp(std::byte* to, std::size_t bytes) {
  const Warp warp;
  const auto head = static_cast<int>(lesser(bytes, -reinterpret_cast<std::uintptr_t>(to) % sizeof(Bytes16)));
  const auto words = static_cast<int>((bytes - head) / sizeof(Bytes16));
  const auto tail = static_cast<int>((bytes - head) % sizeof(Bytes16));
  for_each(warp, words, [&](int word) { reinterpret_cast<Bytes16*>(to + head)[word] = Bytes16{}; });
  for_each(warp, head + tail, [&](int i) { to[i < head ? i : i + words * sizeof(Bytes16)] = std::byte{}; });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
