// Quantised rows on any target with wide warps: each lane takes 16 values at a time. quantize.hpp states the contract.
#pragma once

#include <type_traits>

#include "warpwire/device/target/formats.hpp"

namespace warpwire {
inline namespace WW_TARGET {
namespace target {

#if !defined(WW_HAS_FP8)
WW_DEVICE std::uint32_t narrow_e4m3_pair(float first, float second) {
  return narrow_e4m3(first) | narrow_e4m3(second) << 8;
}
WW_DEVICE void widen_e4m3_pair(std::uint32_t pair, float& first, float& second) {
  first = widen_e4m3(pair & 0xff);
  second = widen_e4m3(pair >> 8 & 0xff);
}
#endif

inline constexpr int kLaneValues = 16;

/// The first `bytes` of 16, at any alignment, and then zeros.
WW_DEVICE Bytes16 load_ragged(const std::byte* from, int bytes) {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
  WW_NO_UNROLL
  for (int at = (bytes < 16 ? bytes : 16) - 1; at >= 0; --at) {
    high = high << 8 | low >> 56;
    low = low << 8 | static_cast<std::uint64_t>(from[at]);
  }
  return {{static_cast<std::uint32_t>(low), static_cast<std::uint32_t>(low >> 32), static_cast<std::uint32_t>(high),
           static_cast<std::uint32_t>(high >> 32)}};
}

/// Up to 16 bytes, at any alignment.
WW_DEVICE void store_ragged(std::byte* to, Bytes16 value, int bytes) {
  if (bytes >= 16 && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return store16(to, value);
  std::uint64_t low = value.words[0] | std::uint64_t{value.words[1]} << 32;
  std::uint64_t high = value.words[2] | std::uint64_t{value.words[3]} << 32;
  WW_NO_UNROLL
  for (int at = 0; at < bytes && at < 16; ++at) {
    to[at] = static_cast<std::byte>(low);
    low = low >> 8 | high << 56;
    high >>= 8;
  }
}

/// A lane's 16 values of a row, as they lie in memory.
template <class T>
class LaneValues {
 public:
  /// Those from `at`. The ones past `end` are zeros.
  WW_DEVICE LaneValues(const std::byte* row, std::uint32_t at, std::uint32_t end) {
    const std::byte* from = row + std::size_t{at} * sizeof(T);
    const int bytes = at < end ? static_cast<int>(end - at) * kVectors : 0;
    const bool whole = bytes >= 16 * kVectors && reinterpret_cast<std::uintptr_t>(row) % 16 == 0;
    WW_UNROLL
    for (int i = 0; i < kVectors; ++i) raw_[i] = load16<Reuse::unlikely>(from + std::ptrdiff_t{16} * i, whole);
    if (whole || bytes == 0) return;
    WW_UNROLL
    for (int i = 0; i < kVectors; ++i) raw_[i] = load_ragged(from + std::ptrdiff_t{16} * i, bytes - 16 * i);
  }

  WW_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return float_from_bits(raw_[i / 4].words[i % 4]);
    } else {
      const std::uint32_t pair = raw_[i / 8].words[i / 2 % 4];
      return std::is_same_v<T, Bfloat16> ? float_from_bits(i % 2 == 0 ? pair << 16 : pair & 0xffff0000)
                                         : widen(Half{static_cast<std::uint16_t>(pair >> i % 2 * 16)});
    }
  }

  WW_DEVICE std::uint32_t peak() const {
    std::uint32_t peak = 0;
    WW_UNROLL
    for (int i = 0; i < 4 * kVectors; ++i) {
      const std::uint32_t word = raw_[i / 4].words[i % 4];
      peak = kVectors == 4 ? larger(peak, word & 0x7fffffff) : larger_halves(peak, word & 0x7fff7fff);
    }
    if constexpr (kVectors == 2)
      peak = magnitude_bits(widen(T{static_cast<std::uint16_t>(larger(peak >> 16, peak & 0xffff))}));
    return peak;
  }

 private:
  static constexpr int kVectors = sizeof(T);

  Bytes16 raw_[kVectors];
};

class Quantizer {
 public:
  template <class T, class ScalesOf>
  WW_DEVICE void quantize(detail::QuantizedRow format, const std::byte* row, RowPart part, std::byte* const* to,
                          int count, ScalesOf scales_of) const {
    const ScaleRule rule(format);
    const std::uint32_t end = part.first + part.count;
    // The next round's values load while these are worked on, unless that would take too many registers.
    constexpr bool kLoadsAhead = sizeof(T) == 2;
    LaneValues<T> next(row, part.first + lane() * kLaneValues, kLoadsAhead ? end : 0);
    // A block's lanes share its places out.
    const int block_lanes = format.has_blocks() ? static_cast<int>(format.block_values()) / kLaneValues : kWarpSize;
    const int helper = lane() & (block_lanes - 1);
    std::byte* const first_scales = helper < count ? scales_of(helper) : nullptr;
    const auto store_scale = [&](Scale scale, std::uint32_t index) {
      if (helper < count) rule.store(scale, first_scales, index);
      WW_NO_UNROLL
      for (int i = helper + block_lanes; i < count; i += block_lanes) rule.store(scale, scales_of(i), index);
    };
    const bool aligned = all_aligned(to, count);
    Scale scale{1, 0};
    if (format.format == Quantize::fp8_per_token) {
      scale = rule.of(peak_of_row<T>(row, part.length));
      if (part.first == 0) store_scale(scale, 0);
    }
    WW_NO_UNROLL
    for (std::uint32_t round = part.first; round < end; round += kRoundValues) {
      const std::uint32_t at = round + lane() * kLaneValues;
      const LaneValues<T> values = kLoadsAhead ? next : LaneValues<T>(row, at, end);
      if constexpr (kLoadsAhead) next = LaneValues<T>(row, at + kRoundValues, end);
      if (format.has_blocks()) {
        std::uint32_t peak = peak_among<1, 2>(values.peak());
        if (!format.is_mx()) peak = peak_among<2, 8>(peak);
        scale = rule.of(peak);
        if (at - helper * kLaneValues < end) store_scale(scale, at >> (format.is_mx() ? 5 : 7));
      }
      const Bytes16 codes = narrowed(format, values, scale.multiplier);
      if (aligned && at + kLaneValues <= end) {
        format.is_fp4() ? store_to_all(to, count, at / 2, codes.words[0] | std::uint64_t{codes.words[1]} << 32)
                        : store_to_all(to, count, at, codes);
      } else if (at < end) {
        const auto bytes = static_cast<int>(format.bytes_of(end - at < kLaneValues ? end - at : kLaneValues));
        WW_NO_UNROLL
        for (int i = 0; i < count; ++i) store_ragged(to[i] + format.bytes_of(at), codes, bytes);
      }
    }
  }

  template <class T>
  WW_DEVICE void sum(const Fp8Terms& terms, RowPart part, std::byte* to) const {
    const std::uint32_t end = part.first + part.count;
    WW_NO_UNROLL
    for (std::uint32_t at = part.first + lane() * kLaneValues; at < end; at += kRoundValues) {
      float sums[kLaneValues] = {};
      add_fp8_rows(terms, at, sums);
      WW_NO_UNROLL
      for (int row = terms.fp8_count; row < terms.count; ++row) {
        const LaneValues<T> values(terms.rows[row], at, end);
        WW_UNROLL
        for (int i = 0; i < kLaneValues; ++i) sums[i] += values[i];
      }
      store_sums<T>(sums, to + std::size_t{at} * sizeof(T), static_cast<int>((end - at) * sizeof(T)));
    }
  }

 private:
  static constexpr std::uint32_t kRoundValues = kWarpSize * kLaneValues;

  WW_DEVICE static int lane() { return static_cast<int>(static_cast<unsigned>(thread_index()) % kWarpSize); }

  WW_DEVICE static bool all_aligned(std::byte* const* places, int count) {
    return ballot(lane() < count && reinterpret_cast<std::uintptr_t>(places[lane()]) % 16 != 0) == 0;
  }

  template <class Word>
  WW_DEVICE static void store_to_all(std::byte* const* places, int count, std::uint32_t offset, Word word) {
    WW_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      if constexpr (std::is_same_v<Word, Bytes16>) {
        store16(places[i] + offset, word);
      } else {
        *reinterpret_cast<Word*>(places[i] + offset) = word;
      }
    }
  }

  /// From the peak of each kFrom neighbouring lanes to that of each kTo.
  template <int kFrom, int kTo>
  WW_DEVICE static std::uint32_t peak_among(std::uint32_t peak) {
    WW_UNROLL
    for (int distance = kFrom; distance < kTo; distance *= 2) peak = larger(peak, shuffle(peak, lane() ^ distance));
    return peak;
  }

  template <class T>
  WW_DEVICE static std::uint32_t peak_of_row(const std::byte* row, std::uint32_t length) {
    std::uint32_t peak = 0;
    WW_NO_UNROLL
    for (std::uint32_t at = lane() * kLaneValues; at < length; at += (sizeof(T) == 2 ? 2 : 1) * kRoundValues) {
      const LaneValues<T> first(row, at, length);
      const LaneValues<T> second(row, at + kRoundValues, sizeof(T) == 2 ? length : 0);
      peak = larger(peak, larger(first.peak(), second.peak()));
    }
    return peak_among<1, kWarpSize>(peak);
  }

  template <class T>
  WW_DEVICE static Bytes16 narrowed(detail::QuantizedRow format, const LaneValues<T>& values, float multiplier) {
    Bytes16 codes{};
    if (format.is_fp4()) {
      WW_UNROLL
      for (int i = 0; i < kLaneValues; ++i) codes.words[i / 8] |= narrow_e2m1(values[i] * multiplier) << i % 8 * 4;
    } else if (format.format == Quantize::fp8_cast) {
      WW_UNROLL
      for (int i = 0; i < kLaneValues; i += 2) {
        codes.words[i / 4] |= narrow_e4m3_pair(nan_if_infinite(values[i]), nan_if_infinite(values[i + 1])) << i % 4 * 8;
      }
    } else {
      WW_UNROLL
      for (int i = 0; i < kLaneValues; i += 2) {
        codes.words[i / 4] |= narrow_e4m3_pair(values[i] * multiplier, values[i + 1] * multiplier) << i % 4 * 8;
      }
    }
    return codes;
  }

  WW_DEVICE static void add_fp8_rows(const Fp8Terms& terms, std::uint32_t at, float (&sums)[kLaneValues]) {
    constexpr int kInFlight = 4;
    WW_NO_UNROLL
    for (int first = 0; first < terms.fp8_count; first += kInFlight) {
      Bytes16 codes[kInFlight];
      float scales[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const bool wanted = first + i < terms.fp8_count;
        const std::byte* row = terms.rows[wanted ? first + i : 0];
        codes[i] = load16<Reuse::unlikely>(row + at, wanted);
        scales[i] = 1;
        if (wanted && terms.scales_offset != 0)
          scales[i] = reinterpret_cast<const float*>(row + terms.scales_offset)[at / 128];
      }
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= terms.fp8_count) break;
        const float weight = terms.weights != nullptr ? terms.weights[first + i] : 1;
        WW_UNROLL
        for (int value = 0; value < kLaneValues; value += 2) {
          float low;
          float high;
          widen_e4m3_pair(codes[i].words[value / 4] >> value % 4 * 8, low, high);
          sums[value] = multiply_add(weight, low * scales[i], sums[value]);
          sums[value + 1] = multiply_add(weight, high * scales[i], sums[value + 1]);
        }
      }
    }
  }

  template <class T>
  WW_DEVICE static void store_sums(const float (&sums)[kLaneValues], std::byte* to, int bytes) {
    WW_UNROLL
    for (int vector = 0; vector < static_cast<int>(sizeof(T)); ++vector) {
      Bytes16 rounded;
      WW_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (std::is_same_v<T, float>) {
          rounded.words[i] = bits_of(sums[4 * vector + i]);
        } else {
          rounded.words[i] = narrow_pair<T>(sums[8 * vector + 2 * i], sums[8 * vector + 2 * i + 1]);
        }
      }
      store_ragged(to + std::ptrdiff_t{16} * vector, rounded, bytes - 16 * vector);
    }
  }
};

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
