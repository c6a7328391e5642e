#pragma once

#include <cstddef>
#include <cstdint>

namespace warpwire::bench {

/// From bf16 to fp8 with an f32 scale for each 128 values.
struct QuantizeArguments {
  const std::byte* x;
  std::byte* codes;
  std::byte* scales;
  std::uint32_t count;
  std::uint32_t hidden;
  std::uint32_t scale_bytes;
  std::uint32_t pieces;
  std::uint32_t piece_values;
};

}  // namespace warpwire::bench
