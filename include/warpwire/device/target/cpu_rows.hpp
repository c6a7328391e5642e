// Row operations on the CPU, with the widest vector instructions that it has. rows.hpp states the contract.
#pragma once

#include <algorithm>
#include <cstring>

#include "warpwire/device/target/cpu.hpp"

#if defined(__x86_64__)
#include "warpwire/device/target/x86_rows.hpp"
#endif

#define WW_HAS_BULK_ROWS 1

namespace warpwire::inline WW_TARGET::target {

enum class Isa { portable, avx2, avx512 };

inline Isa best_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) return Isa::avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::portable;
}

template <RowPath kPath>
class Rows {
 public:
  explicit Rows(std::size_t /*staging_bytes*/, Isa isa = best_isa()) : isa_(isa) {}

  void begin() {}

  void finish() {
#if defined(__x86_64__)
    // A release does not order streaming stores. This puts them before the caller's next one.
    if constexpr (kStream) _mm_sfence();
#endif
  }

  template <Reuse = Reuse::likely>
  void copy(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    for (int row = 0; row < count; ++row) {
      std::size_t done = 0;
      if constexpr (kStream) {
        done = std::min<std::size_t>(bytes, bytes_to_next_line(to[row]));
        std::memcpy(to[row], from, done);
        done += stream_copy(from + done, to[row] + done, bytes - done);
      }
      std::memcpy(to[row] + done, from + done, bytes - done);
    }
  }

  template <class T, Reuse = Reuse::likely>
  void sum(const std::byte* const* from, int count, std::byte* to, std::uint32_t bytes,
           const float* weights = nullptr) {
    constexpr std::size_t kBatch = 64;  // Elements; short loops over a batch are ones that compilers vectorise.
    const std::size_t elements = bytes / sizeof(T);
    for (std::size_t at = sum_vectors<T>(from, weights, count, to, bytes) / sizeof(T); at < elements; at += kBatch) {
      const std::size_t batch = std::min(kBatch, elements - at);
      float sums[kBatch] = {};
      for (int row = 0; row < count; ++row) {
        const T* values = reinterpret_cast<const T*>(from[row]) + at;
        if (weights == nullptr) {
          for (std::size_t i = 0; i < batch; ++i) sums[i] += widen(values[i]);
        } else {
          for (std::size_t i = 0; i < batch; ++i) sums[i] = multiply_add(weights[row], widen(values[i]), sums[i]);
        }
      }
      for (std::size_t i = 0; i < batch; ++i) reinterpret_cast<T*>(to)[at + i] = narrow<T>(sums[i]);
    }
  }

  template <class T>
  void sum_in_place(std::byte* const* rows, int count, std::uint32_t bytes) {
    if (count == 0) return;
    sum<T>(rows, count, rows[0], bytes);
    copy(rows[0], rows + 1, count - 1, bytes);
  }

 private:
  static constexpr bool kStream = kPath == RowPath::bulk;

  static std::size_t bytes_to_next_line(const std::byte* place) {
    return -reinterpret_cast<std::uintptr_t>(place) % 64;
  }

#if defined(__x86_64__)
  std::size_t stream_copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
    if (isa_ == Isa::avx512) return detail::x86::avx512::stream_copy(from, to, bytes);
    return isa_ == Isa::avx2 ? detail::x86::avx2::stream_copy(from, to, bytes) : 0;
  }

  template <class T>
  std::size_t sum_vectors(const std::byte* const* from, const float* weights, int count, std::byte* to,
                          std::size_t bytes) const {
    const bool stream = kStream && bytes_to_next_line(to) == 0;
    if (isa_ == Isa::avx512) return detail::x86::avx512::sum<T>(from, weights, count, to, bytes, stream);
    return isa_ == Isa::avx2 ? detail::x86::avx2::sum<T>(from, weights, count, to, bytes, stream) : 0;
  }
#else
  static std::size_t stream_copy(const std::byte*, std::byte*, std::size_t) { return 0; }

  template <class T>
  static std::size_t sum_vectors(const std::byte* const*, const float*, int, std::byte*, std::size_t) {
    return 0;
  }
#endif

  Isa isa_;
};

}  // namespace warpwire::inline WW_TARGET::target
