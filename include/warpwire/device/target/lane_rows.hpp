// Row operations for any target with wide warps: each lane moves 16 bytes at a time. rows.hpp states the contract.
#pragma once

#include <type_traits>

#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {
namespace target {

/// The f32 sums of the elements in 16 bytes.
template <class T>
class VectorSum {
 public:
  WW_DEVICE void add(Bytes16 value) {
    for_each_element(value, [](float& sum, float element) { sum += element; });
  }
  WW_DEVICE void add(Bytes16 value, float weight) {
    for_each_element(value, [weight](float& sum, float element) { sum = multiply_add(weight, element, sum); });
  }

  WW_DEVICE Bytes16 rounded() const {
    Bytes16 value;
    WW_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        value.words[i] = bits_of(sums_[i]);
      } else {
        value.words[i] = narrow_pair<T>(sums_[i], sums_[i + 4]);
      }
    }
    return value;
  }

 private:
  template <class Add>
  WW_DEVICE void for_each_element(Bytes16 value, Add add) {
    WW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t word = value.words[i];
      if constexpr (std::is_same_v<T, float>) {
        add(sums_[i], float_from_bits(word));
      } else if constexpr (std::is_same_v<T, Bfloat16>) {
        add(sums_[i], float_from_bits(word << 16));
        add(sums_[i + 4], float_from_bits(word & 0xffff0000));
      } else {
        add(sums_[i], widen(T{static_cast<std::uint16_t>(word)}));
        add(sums_[i + 4], widen(T{static_cast<std::uint16_t>(word >> 16)}));
      }
    }
  }

  float sums_[16 / sizeof(T)] = {};
};

/// A lane has up to kCopyDepth or kSumDepth loads in flight, each of which takes four registers.
template <std::uint32_t kCopyDepth, int kSumDepth>
class LaneRowsOf {
 public:
  WW_DEVICE explicit LaneRowsOf(std::size_t /*staging_bytes*/) {}

  WW_DEVICE void begin() {}
  WW_DEVICE void finish() {}

  template <Reuse kReuse = Reuse::likely>
  WW_DEVICE void copy(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    const std::uint32_t low_bits = misalignment(from, to, count, bytes);
    if (low_bits == 0) {
      copy_vectors<kReuse>(from, to, count, bytes);
    } else if (low_bits % 4 == 0) {
      copy_units<std::uint32_t>(from, to, count, bytes);
    } else {
      copy_units<std::byte>(from, to, count, bytes);
    }
  }

  template <class T, Reuse kReuse = Reuse::likely>
  WW_DEVICE void sum(const std::byte* const* from, int count, std::byte* to, std::uint32_t bytes,
                     const float* weights) {
    sum_into<T, kReuse>(from, weights, count, bytes, misalignment(to, from, count, bytes),
                        [&](auto write) { write(to); });
  }

  template <class T>
  WW_DEVICE void sum_in_place(std::byte* const* rows, int count, std::uint32_t bytes) {
    sum_into<T, Reuse::likely>(rows, nullptr, count, bytes, misalignment(nullptr, rows, count, bytes), [&](auto write) {
      for (int row = 0; row < count; ++row) write(rows[row]);
    });
  }

 protected:
  static constexpr std::uint32_t kWarpBytes = kWarpSize * 16;

  WW_DEVICE static std::uint32_t lane() { return static_cast<std::uint32_t>(thread_index()) % kWarpSize; }

  /// 0 if everything is a multiple of 16, else 4 if it is one of 4, else 1.
  WW_DEVICE static std::uint32_t misalignment(const std::byte* one, const std::byte* const* many, int count,
                                              std::uint32_t bytes) {
    std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(one) | bytes;
    WW_NO_UNROLL
    for (auto i = static_cast<int>(lane()); i < count; i += kWarpSize) {
      bits |= reinterpret_cast<std::uintptr_t>(many[i]);
    }
    if (ballot(bits % 16 != 0) == 0) return 0;
    return ballot(bits % 4 != 0) == 0 ? 4 : 1;
  }

 private:
  template <Reuse kReuse>
  WW_DEVICE static void copy_vectors(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    constexpr std::uint32_t kInFlight = kCopyDepth;
    WW_NO_UNROLL
    for (std::uint32_t at = lane() * 16; at < bytes; at += kInFlight * kWarpBytes) {
      Bytes16 values[kInFlight];
      WW_UNROLL
      for (std::uint32_t i = 0; i < kInFlight; ++i) {
        values[i] = load16<Reuse::unlikely>(from + at + std::size_t{i} * kWarpBytes, at + i * kWarpBytes < bytes);
      }
      WW_NO_UNROLL
      for (int row = 0; row < count; ++row) {
        std::byte* place = to[row] + at;
        WW_UNROLL
        for (std::uint32_t i = 0; i < kInFlight; ++i) {
          if (at + i * kWarpBytes < bytes) store16<kReuse>(place + std::size_t{i} * kWarpBytes, values[i]);
        }
      }
    }
  }

  template <class Unit>
  WW_DEVICE static void copy_units(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    WW_NO_UNROLL
    for (std::uint32_t i = lane(); i < bytes / sizeof(Unit); i += kWarpSize) {
      const Unit value = reinterpret_cast<const Unit*>(from)[i];
      WW_NO_UNROLL
      for (int row = 0; row < count; ++row) reinterpret_cast<Unit*>(to[row])[i] = value;
    }
  }

  /// `to_each(write)` calls `write` with each place of the sum.
  template <class T, Reuse kReuse, class ToEach>
  WW_DEVICE static void sum_into(const std::byte* const* from, const float* weights, int count, std::uint32_t bytes,
                                 std::uint32_t low_bits, ToEach to_each) {
    low_bits == 0 ? sum_vectors<T, kReuse>(from, weights, count, bytes, to_each)
                  : sum_elements<T>(from, weights, count, bytes, to_each);
  }

  template <class T, Reuse kReuse, class ToEach>
  WW_DEVICE static void sum_vectors(const std::byte* const* from, const float* weights, int count, std::uint32_t bytes,
                                    ToEach to_each) {
    constexpr int kInFlight = kSumDepth;
    if (kInFlight >= 8 && bytes > kWarpBytes && count <= 4) {
      return count <= 2 ? sum_few<T, kReuse, 2>(from, weights, count, bytes, to_each)
                        : sum_few<T, kReuse, 4>(from, weights, count, bytes, to_each);
    }
    WW_NO_UNROLL
    for (std::uint32_t at = lane() * 16; at < bytes; at += kWarpBytes) {
      VectorSum<T> sum;
      WW_NO_UNROLL
      for (int first = 0; first < count; first += kInFlight) {
        Bytes16 values[kInFlight];
        WW_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const bool wanted = first + i < count;
          values[i] = load16<Reuse::unlikely>(from[wanted ? first + i : 0] + at, wanted);
        }
        if (weights == nullptr) {
          // A plain sum that starts at +0 is never -0, so adding the unused +0 values changes no bit.
          WW_UNROLL
          for (const Bytes16& value : values) sum.add(value);
        } else {
          WW_UNROLL
          for (int i = 0; i < kInFlight; ++i) {
            if (first + i < count) sum.add(values[i], weights[first + i]);
          }
        }
      }
      to_each([at, rounded = sum.rounded()](std::byte* to) { store16<kReuse>(to + at, rounded); });
    }
  }

  /// Of at most kRows rows, which leaves room for several vectors of each in flight.
  template <class T, Reuse kReuse, int kRows, class ToEach>
  WW_DEVICE static void sum_few(const std::byte* const* from, const float* weights, int count, std::uint32_t bytes,
                                ToEach to_each) {
    constexpr std::uint32_t kVectors = 8 / kRows;
    WW_NO_UNROLL
    for (std::uint32_t first = lane() * 16; first < bytes; first += kVectors * kWarpBytes) {
      Bytes16 values[kRows][kVectors];
      WW_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const std::byte* start = row < count ? from[row] + first : nullptr;
        WW_UNROLL
        for (std::uint32_t i = 0; i < kVectors; ++i) {
          const bool wanted = row < count && first + i * kWarpBytes < bytes;
          values[row][i] = load16<Reuse::unlikely>(wanted ? start + std::size_t{i} * kWarpBytes : nullptr, wanted);
        }
      }
      WW_UNROLL
      for (std::uint32_t i = 0; i < kVectors; ++i) {
        const std::uint32_t at = first + i * kWarpBytes;
        VectorSum<T> sum;
        WW_UNROLL
        for (int row = 0; row < kRows; ++row) {
          // A factor of 1 gives the bits of a plain sum.
          if (row < count) sum.add(values[row][i], weights != nullptr ? weights[row] : 1);
        }
        if (at < bytes) to_each([at, rounded = sum.rounded()](std::byte* to) { store16<kReuse>(to + at, rounded); });
      }
    }
  }

  template <class T, class ToEach>
  WW_DEVICE static void sum_elements(const std::byte* const* from, const float* weights, int count, std::uint32_t bytes,
                                     ToEach to_each) {
    WW_NO_UNROLL
    for (std::uint32_t i = lane(); i < bytes / sizeof(T); i += kWarpSize) {
      float sum = 0;
      WW_NO_UNROLL
      for (int row = 0; row < count; ++row) {
        const float value = widen(reinterpret_cast<const T*>(from[row])[i]);
        sum = weights == nullptr ? sum + value : multiply_add(weights[row], value, sum);
      }
      to_each([&](std::byte* to) { reinterpret_cast<T*>(to)[i] = narrow<T>(sum); });
    }
  }
};

using LaneRows = LaneRowsOf<5, 8>;

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
