#pragma once

#include "warpwire/device/rows.hpp"

namespace warpwire {
inline namespace WW_TARGET {
namespace copying {

template <class Unit, class Group>
WW_DEVICE void copy_one(Group group, std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t at = sizeof(Unit) * group.rank();
  if (at < bytes) *reinterpret_cast<Unit*>(to + at) = *reinterpret_cast<const Unit*>(from + at);
}

template <class Unit, class Group>
WW_DEVICE void copy_units(Group group, std::byte* to, const std::byte* from, std::size_t bytes) {
  WW_NO_UNROLL
  for (std::size_t i = group.rank(); i < bytes / sizeof(Unit); i += group.size()) {
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  }
}

template <class Group>
WW_DEVICE void copy_vectors(Group group, std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr int kInFlight = 4;
  const std::size_t step = sizeof(Bytes16) * group.size();
  WW_NO_UNROLL
  for (std::size_t at = sizeof(Bytes16) * group.rank(); at < bytes; at += kInFlight * step) {
    Bytes16 values[kInFlight];
    WW_UNROLL
    for (int i = 0; i < kInFlight; ++i) values[i] = target::load16(from + at + i * step, at + i * step < bytes);
    WW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i * step < bytes) target::store16(to + at + i * step, values[i]);
    }
  }
}

/// The group's threads share a copy of any size, in the widest units that both ends' alignments allow. No sync.
template <class Group>
WW_DEVICE void copy_bytes(Group group, std::byte* to, const std::byte* from, std::size_t bytes) {
  if constexpr (target::kWarpSize == 1) {
    constexpr std::size_t kMost = 1 << 30;
    for (std::size_t at = 0; at < bytes; at += kMost) {
      std::byte* place = to + at;
      RowMover<>().copy(from + at, &place, 1, static_cast<std::uint32_t>(bytes - at < kMost ? bytes - at : kMost));
    }
  } else {
    // Latency matters most to what is small and aligned, which takes one access in each thread and no loop.
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes;
    if (bits % 16 == 0 && bytes <= sizeof(Bytes16) * group.size()) return copy_one<Bytes16>(group, to, from, bytes);
    if (bits % 4 == 0 && bytes <= sizeof(std::uint32_t) * group.size())
      return copy_one<std::uint32_t>(group, to, from, bytes);
    const std::uintptr_t skew = reinterpret_cast<std::uintptr_t>(to) ^ reinterpret_cast<std::uintptr_t>(from);
    const std::size_t low_bits = skew % 16 == 0 ? 15 : (skew % 4 == 0 ? 3 : 0);
    const std::size_t to_boundary = -reinterpret_cast<std::uintptr_t>(to) & low_bits;
    const std::size_t head = to_boundary < bytes ? to_boundary : bytes;
    const std::size_t body = low_bits == 0 ? 0 : (bytes - head) & ~low_bits;
    if (low_bits == 15) {
      copy_vectors(group, to + head, from + head, body);
    } else {
      copy_units<std::uint32_t>(group, to + head, from + head, body);
    }
    copy_units<std::byte>(group, to, from, head);
    copy_units<std::byte>(group, to + head + body, from + head + body, bytes - head - body);
  }
}

}  // namespace copying
}  // namespace WW_TARGET
}  // namespace warpwire
