// Random-looking rows that can be made again from a key, so that checking them needs no second copy.
#pragma once

#include "warpwire/detail/handles.hpp"

namespace warpwire::bench {

WW_HOST_DEVICE inline std::uint32_t scramble(std::uint32_t value) {
  value = (value ^ value >> 16) * 0x7feb352dU;
  value = (value ^ value >> 15) * 0x846ca68bU;
  return value ^ value >> 16;
}

WW_HOST_DEVICE inline std::uint8_t pattern_byte(std::uint32_t key, std::uint32_t index) {
  return static_cast<std::uint8_t>(scramble(key + index * 0x9e3779b9U));
}

/// A bf16 of either sign with a magnitude in [0.5, 2), so that sums of them are exact in f32.
WW_HOST_DEVICE inline std::uint16_t pattern_bf16(std::uint32_t key, std::uint32_t index) {
  return static_cast<std::uint16_t>((scramble(key + index * 0x9e3779b9U) & 0x80ff) | 0x3f00);
}

/// What a weighted combine multiplies a row by. Sums stay exact.
WW_HOST_DEVICE inline float pattern_factor(std::uint32_t key) { return static_cast<float>(1 + (key >> 1 & 3)); }

/// A normal e4m3 number. Each block of 128 has the largest, so quantising their multiples gives them back.
WW_HOST_DEVICE inline std::uint8_t pattern_code(std::uint32_t key, std::uint32_t index, bool is_fnuz) {
  const std::uint8_t byte = pattern_byte(key, index);
  return static_cast<std::uint8_t>((byte & 0x80) |
                                   (index % 128 == 0 ? (is_fnuz ? 0x7f : 0x7e) : 8 + (byte & 0x7f) % 118));
}

/// The biased exponent of a block's scale.
WW_HOST_DEVICE inline std::uint32_t pattern_exponent(std::uint32_t key, std::uint32_t block) {
  return 112 + pattern_byte(~key, block) % 16;
}

/// Keys are odd. In a sum, one that is made even starts another node's part, and each part is rounded by itself.
WW_HOST_DEVICE inline bool starts_node(std::uint32_t key) { return key % 2 == 0; }
inline std::uint32_t starting_node(std::uint32_t key) { return key & ~1U; }

enum class Pattern { bytes, other_bytes, bf16, weighted_bf16, codes, scales, scaled_codes, poison };

struct PatternArguments {
  Pattern pattern;
  std::byte* rows;
  std::size_t stride;
  std::uint32_t row_bytes;
  int count;
  const std::uint32_t* keys;
  int keys_per_row;  ///< A bf16 row is the sum of its keys' patterns, up to the first key of 0.
  std::uint64_t* wrong;
};

}  // namespace warpwire::bench
