// Copying and summing rows with AVX2 and AVX-512. Each function does a whole number of its vectors and returns how
// many bytes that was. With `stream`, stores bypass the cache, and the destination must be 64-byte aligned.
#pragma once

#include <immintrin.h>

#include <type_traits>

#include "warpwire/device/target/common.hpp"

#define WW_AVX2 __attribute__((target("avx2,f16c,fma"))) inline
#define WW_AVX512 __attribute__((target("avx512f,avx512bw"))) inline

// GCC 12's AVX-512 headers trip this warning with their own "undefined" vectors.
#if !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace warpwire::detail::x86 {

// A vector of 16-bit elements widens to two of floats. For bf16 these hold the even and the odd elements, which
// needs no shuffle; for f16, the first and the second half.

namespace avx2 {

/// Runs `body`, compiled for these instructions.
template <class Body>
__attribute__((flatten)) WW_AVX2 void compiled(const Body& body) {
  body();
}

WW_AVX2 __m256i load(const std::byte* from) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)); }

WW_AVX2 void store(std::byte* to, __m256i value, bool stream) {
  auto* place = reinterpret_cast<__m256i*>(to);
  stream ? _mm256_stream_si256(place, value) : _mm256_storeu_si256(place, value);
}

/// Leaves the bf16 in the high half of each word.
WW_AVX2 __m256i round_to_bf16(__m256 value) {
  const __m256i bits = _mm256_castps_si256(value);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  // Rounding could carry a NaN's low bits into its sign.
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  return _mm256_add_epi32(bits, _mm256_andnot_si256(is_nan, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff))));
}

WW_AVX2 std::size_t stream_copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + 32 <= bytes; at += 32) store(to + at, load(from + at), true);
  return at;
}

template <class T>
WW_AVX2 std::size_t sum(const std::byte* const* from, const float* weights, int count, std::byte* to, std::size_t bytes,
                        bool stream) {
  const __m256i high_halves = _mm256_set1_epi32(~0xffff);
  std::size_t at = 0;
  for (; at + 32 <= bytes; at += 32) {
    __m256 first = _mm256_setzero_ps();
    __m256 second = first;
    for (int row = 0; row < count; ++row) {
      const __m256i value = load(from[row] + at);
      const __m256 weight = _mm256_set1_ps(weights != nullptr ? weights[row] : 1);
      if constexpr (std::is_same_v<T, float>) {
        first = _mm256_fmadd_ps(weight, _mm256_castsi256_ps(value), first);
      } else if constexpr (std::is_same_v<T, Bfloat16>) {
        first = _mm256_fmadd_ps(weight, _mm256_castsi256_ps(_mm256_slli_epi32(value, 16)), first);
        second = _mm256_fmadd_ps(weight, _mm256_castsi256_ps(value & high_halves), second);
      } else {
        first = _mm256_fmadd_ps(weight, _mm256_cvtph_ps(_mm256_castsi256_si128(value)), first);
        second = _mm256_fmadd_ps(weight, _mm256_cvtph_ps(_mm256_extracti128_si256(value, 1)), second);
      }
    }
    __m256i packed = _mm256_castps_si256(first);
    if constexpr (std::is_same_v<T, Bfloat16>) {
      packed = _mm256_srli_epi32(round_to_bf16(first), 16) | (round_to_bf16(second) & high_halves);
    } else if constexpr (std::is_same_v<T, Half>) {
      packed = _mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
    }
    store(to + at, packed, stream);
  }
  return at;
}

}  // namespace avx2

namespace avx512 {

template <class Body>
__attribute__((flatten)) WW_AVX512 void compiled(const Body& body) {
  body();
}

WW_AVX512 void store(std::byte* to, __m512i value, bool stream) {
  stream ? _mm512_stream_si512(reinterpret_cast<__m512i*>(to), value) : _mm512_storeu_si512(to, value);
}

WW_AVX512 __m512i round_to_bf16(__m512 value) {
  const __m512i bits = _mm512_castps_si512(value);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  return _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q), bits,
                               _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
}

WW_AVX512 std::size_t stream_copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + 64 <= bytes; at += 64) store(to + at, _mm512_loadu_si512(from + at), true);
  return at;
}

template <class T>
WW_AVX512 std::size_t sum(const std::byte* const* from, const float* weights, int count, std::byte* to,
                          std::size_t bytes, bool stream) {
  const __m512i high_halves = _mm512_set1_epi32(~0xffff);
  std::size_t at = 0;
  for (; at + 64 <= bytes; at += 64) {
    __m512 first = _mm512_setzero_ps();
    __m512 second = first;
    for (int row = 0; row < count; ++row) {
      const __m512i value = _mm512_loadu_si512(from[row] + at);
      const __m512 weight = _mm512_set1_ps(weights != nullptr ? weights[row] : 1);
      if constexpr (std::is_same_v<T, float>) {
        first = _mm512_fmadd_ps(weight, _mm512_castsi512_ps(value), first);
      } else if constexpr (std::is_same_v<T, Bfloat16>) {
        first = _mm512_fmadd_ps(weight, _mm512_castsi512_ps(_mm512_slli_epi32(value, 16)), first);
        second = _mm512_fmadd_ps(weight, _mm512_castsi512_ps(value & high_halves), second);
      } else {
        first = _mm512_fmadd_ps(weight, _mm512_cvtph_ps(_mm512_castsi512_si256(value)), first);
        second = _mm512_fmadd_ps(weight, _mm512_cvtph_ps(_mm512_extracti64x4_epi64(value, 1)), second);
      }
    }
    __m512i packed = _mm512_castps_si512(first);
    if constexpr (std::is_same_v<T, Bfloat16>) {
      packed = _mm512_srli_epi32(round_to_bf16(first), 16) | (round_to_bf16(second) & high_halves);
    } else if constexpr (std::is_same_v<T, Half>) {
      packed = _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)),
                                  _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT), 1);
    }
    store(to + at, packed, stream);
  }
  return at;
}

}  // namespace avx512
}  // namespace warpwire::detail::x86

#if !defined(__clang__)
#pragma GCC diagnostic pop
#endif

#undef WW_AVX2
#undef WW_AVX512
