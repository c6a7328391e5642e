// The arithmetic of the narrow formats, for single values. Targets with the same kFp8 agree to the bit.
#pragma once

#include "warpwire/device/target.hpp"
#include "warpwire/quantize.hpp"

namespace warpwire {

/// Values [first, first + count) of a row of `length`. `first` is a multiple of 128, and so is `count` unless the
/// part ends the row.
struct RowPart {
  std::uint32_t length;
  std::uint32_t first;
  std::uint32_t count;
};

/// The terms of a sum: rows of e4m3, and after them rows of the result's type. Each e4m3 row is aligned and padded to
/// 16 bytes.
struct Fp8Terms {
  const std::byte* const* rows;
  const float* weights;  ///< One for each e4m3 row, or null.
  int fp8_count;
  int count;
  std::uint32_t scales_offset;  ///< From an e4m3 row to its f32 scale for each 128 values, or 0 if it has none.
};

inline namespace WW_TARGET {
namespace target {

inline constexpr std::uint32_t kInfinityBits = 0x7f800000;
inline constexpr std::uint32_t kNanBits = 0x7fc00000;
inline constexpr std::uint32_t kLargestFp4Bits = 0x40c00000;

/// Ordered as the magnitudes are, with NaNs above all.
WW_DEVICE std::uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7fffffff; }
/// All ones if it holds. Given a choice, host compilers move float work into its branches and then do not vectorise.
WW_DEVICE std::uint32_t mask_if(bool condition) { return 0U - static_cast<std::uint32_t>(condition); }
WW_DEVICE std::uint32_t larger(std::uint32_t a, std::uint32_t b) { return a < b ? b : a; }

/// Rounds to the nearest, ties to even, and saturates.
template <int kFractionBits, int kLeastExponent, std::uint32_t kLargestBits>
WW_DEVICE std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
  const std::uint32_t size = kLargestBits ^ ((magnitude ^ kLargestBits) & mask_if(magnitude < kLargestBits));
  const std::uint32_t exponent = larger(size >> 23, 127 + kLeastExponent);
  // The last place of this number is the format's step at that exponent, so the addition does the rounding.
  const std::uint32_t rounder = (exponent + 23 - kFractionBits) << 23;
  const std::uint32_t steps = bits_of(float_from_bits(size) + float_from_bits(rounder)) - rounder;
  return steps + ((exponent - (127 + kLeastExponent)) << kFractionBits);
}

WW_DEVICE std::uint32_t narrow_e4m3(float value) {
  const std::uint32_t size = narrow_magnitude<3, 1 - kFp8.bias, kFp8.largest_bits>(magnitude_bits(value));
  const std::uint32_t code = (bits_of(value) >> 24 & 0x80 & mask_if(!kFp8.is_fnuz || size != 0)) | size;
  const std::uint32_t is_nan = mask_if(magnitude_bits(value) > kInfinityBits);
  return (code & ~is_nan) | (kFp8.nan & is_nan);
}

/// The format has no NaN, which becomes 0.
WW_DEVICE std::uint32_t narrow_e2m1(float value) {
  const std::uint32_t code =
      (bits_of(value) >> 28 & 0x8) | narrow_magnitude<1, 0, kLargestFp4Bits>(magnitude_bits(value));
  return code & mask_if(magnitude_bits(value) <= kInfinityBits);
}

WW_DEVICE float widen_e4m3(std::uint32_t code) {
  const std::uint32_t rest = code & 0x7f;
  // A subnormal is read as if it had the least normal exponent, and the leading 1 that this adds is taken off.
  const std::uint32_t is_subnormal = mask_if(rest < 8);
  const float size = float_from_bits(((rest | (is_subnormal & 8)) << 20) + ((127U - kFp8.bias) << 23)) -
                     float_from_bits(is_subnormal & ((128U - kFp8.bias) << 23));
  const std::uint32_t is_nan = mask_if((kFp8.is_fnuz ? code : rest) == kFp8.nan);
  return float_from_bits((code & 0x80) << 24 | bits_of(size) | (kNanBits & is_nan));
}

/// Saturation would otherwise pass an infinity off as a number. Other values keep their bits.
WW_DEVICE float nan_if_infinite(float value) {
  return float_from_bits(bits_of(value) | (kNanBits & mask_if(magnitude_bits(value) == kInfinityBits)));
}

struct Scale {
  float multiplier;    ///< For the values, before they are narrowed.
  std::uint32_t bits;  ///< What is stored.
};

/// How a format makes and stores its scales, worked out once.
class ScaleRule {
 public:
  WW_DEVICE explicit ScaleRule(detail::QuantizedRow row)
      : least_peak_(row.is_mx() ? 0 : 0x38d1b717),  // 1e-4
        past_largest_((128 << 23) - 1 - static_cast<std::int32_t>(row.is_fp4() ? kLargestFp4Bits : kFp8.largest_bits)),
        exact_(row.format == Quantize::fp8_per_token || row.format == Quantize::fp8_block128),
        wide_(row.scale_width() == 4) {}

  /// `peak` is the largest of the values' `magnitude_bits`.
  WW_DEVICE Scale of(std::uint32_t peak) const {
    const std::uint32_t size = larger(peak, least_peak_);
    // That of the least power of two that brings the peak within the format's range.
    const std::int32_t unbounded = (static_cast<std::int32_t>(size) + past_largest_) >> 23;
    const std::uint32_t exponent = unbounded > 0 ? unbounded : 0;
    Scale scale{float_from_bits((254 - exponent) << 23), wide_ ? exponent << 23 : exponent};
    if (exact_) scale = {kFp8.largest / float_from_bits(size), bits_of(float_from_bits(size) / kFp8.largest)};
    return peak < kInfinityBits ? scale : Scale{float_from_bits(kNanBits), wide_ ? kNanBits : 0xff};
  }

  WW_DEVICE void store(Scale scale, std::byte* scales, std::uint32_t index) const {
    if (wide_) {
      reinterpret_cast<std::uint32_t*>(scales)[index] = scale.bits;
    } else {
      scales[index] = static_cast<std::byte>(scale.bits);
    }
  }

 private:
  std::uint32_t least_peak_;
  std::int32_t past_largest_;
  bool exact_;
  bool wide_;
};

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
