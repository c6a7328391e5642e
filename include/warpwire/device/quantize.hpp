// Quantises rows as they move, and sums quantised rows. All lanes of a warp make each call together, with the same
// arguments. T is float, Half or Bfloat16, and rows of it may have any length and alignment.
#pragma once

#include "warpwire/device/groups.hpp"
#include WW_TARGET_QUANTIZE_HEADER

namespace warpwire {
inline namespace WW_TARGET {

/// Reads a part of `row` and writes its codes to that part of `count` rows, at most kMaxRowFanOut. `scales_of(i)` gives
/// the start of row i's scales, which is aligned to one. For `fp8_per_token` each part reads the whole row.
template <class T, class ScalesOf>
WW_DEVICE void quantize_row(Quantize format, const std::byte* row, RowPart part, std::byte* const* to, int count,
                            ScalesOf scales_of) {
  const detail::QuantizedRow sizes{format, part.length};
  target::Quantizer().quantize<T>(sizes, row, part, to, count, scales_of);
  if (format != Quantize::fp8_block128_ue8m0 || part.first != 0) return;
  for_each(Warp{}, count, [&](int i) {
    for (std::uint32_t at = sizes.scale_count(); at < sizes.scale_bytes(); ++at) scales_of(i)[at] = std::byte{};
  });
}

/// Writes a part of the row `to`. From +0 and in order, each e4m3 term adds weight * (code * scale) in f32, with one
/// fused multiply-add, and each other term adds its value. The sum is rounded once.
template <class T>
WW_DEVICE void sum_fp8_rows(const Fp8Terms& terms, RowPart part, std::byte* to) {
  target::Quantizer().sum<T>(terms, part, to);
}

}  // namespace WW_TARGET
}  // namespace warpwire
