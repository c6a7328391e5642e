// The part of the target layer that is the same wherever kernels run on CPU threads: atomics, time and floats.
// The including target defines WW_TARGET.
#pragma once

#include <sched.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <type_traits>
#include <utility>

#include "warpwire/detail/kernel.hpp"
#include "warpwire/device/target/common.hpp"

#define WW_HOST_TARGET 1
#define WW_KERNEL
#define WW_DEVICE inline
#define WW_DEVICE_COLD __attribute__((noinline, cold)) inline
#define WW_SHARED static thread_local
#define WW_UNROLL
#define WW_NO_UNROLL

namespace warpwire::inline WW_TARGET::target {

inline constexpr const char* kBackend = "cpu";
inline constexpr bool kKernelsAreFenced = false;
inline constexpr bool kUsedLoadsAreDone = false;

template <Scope, class T>
T load_relaxed(const T* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
template <Scope, class T>
T load_acquire(const T* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
template <Scope, class T>
void store_release(T* word, T value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
template <Scope, class T>
void store_relaxed(T* word, T value) {
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}
template <Scope, class T>
T fetch_add_relaxed(T* word, T value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}
/// Makes the word at least `value`.
template <Scope, class T>
void raise_relaxed(T* word, T value) {
  T old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(word, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}
/// Stores `value` if the word holds `expected`, and tells whether it did.
template <Scope, class T>
bool replace_relaxed(T* word, T expected, T value) {
  return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
template <Scope, class T>
void add_release(T* word, T value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}
template <Scope, class T>
T fetch_add_acq_rel(T* word, T value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}

/// Words that share 32 aligned bytes, at system scope and in any order. The first is a release.
inline void store_four_release(std::uint64_t* words, const std::uint64_t (&values)[4]) {
  store_release<Scope::system>(words, values[0]);
  for (int i = 1; i < 4; ++i) store_relaxed<Scope::system>(words + i, values[i]);
}

/// At system scope; 0, with no access, if it is not wanted.
inline std::uint64_t load_relaxed_if(const std::uint64_t* word, bool wanted) {
  return wanted ? load_relaxed<Scope::system>(word) : 0;
}

/// Of two words that share 16 aligned bytes, each acquired at system scope.
inline std::uint64_t load_sum_acquire(const std::uint64_t* pair) {
  return load_acquire<Scope::system>(pair) + load_acquire<Scope::system>(pair + 1);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
inline std::uint32_t device_add(std::uint32_t* word, std::uint32_t value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}
// NOLINTNEXTLINE(readability-non-const-parameter)
inline void device_add(std::uint64_t* word, std::uint64_t value) { __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }

// Atomic among a block's threads, on WW_SHARED memory. Here a block never leaves one CPU thread.
inline std::uint32_t shared_add(std::uint32_t* word, std::uint32_t value) {
  return std::exchange(*word, *word + value);
}
inline void shared_or(std::uint32_t* word, std::uint32_t bits) { *word |= bits; }

/// Of each pair of 16-bit halves.
inline std::uint32_t larger_halves(std::uint32_t a, std::uint32_t b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xffff, b & 0xffff);
}

inline int popcount(std::uint64_t bits) { return std::popcount(bits); }

inline std::uint64_t now_ns() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}

/// How often a wait looks at the clock and the abort flag.
inline constexpr std::uint32_t kPollsPerCheck = 64;

/// Lets the host code whose thread this is have a turn.
inline void call_host(void (*const& function)()) { function(); }

/// Spins, then yields, then sleeps, so that ranks may outnumber cores.
inline void rest_thread(std::uint64_t polls) {
  constexpr std::uint64_t kSpins = 128;
  constexpr std::uint64_t kYields = 8192;
  if (polls < kSpins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  } else if (polls < kYields) {
    sched_yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

/// Zeros, with no access, if it is not wanted.
template <Reuse = Reuse::likely>
Bytes16 load16(const std::byte* from, bool wanted) {
  Bytes16 value{};
  if (wanted) std::memcpy(&value, from, sizeof value);
  return value;
}
template <Reuse = Reuse::likely>
void store16(std::byte* to, Bytes16 value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
void store_streaming(T* place, T value) {
  std::memcpy(place, &value, sizeof value);
}

/// Of a word that nothing writes while the kernel runs.
inline std::uint32_t load_constant(const std::uint32_t* word) { return *word; }

/// A hint that the line will soon be read.
inline void prefetch(const std::byte* /*line*/) {}

/// A kernel that is launched to start early calls this before it touches memory.
inline void await_previous_kernel() {}
/// Once each block has called it, such a kernel may take its place on the device.
inline void let_next_kernel_start() {}

/// a * b + c, rounded once.
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float widen(float value) { return value; }
inline float widen(Bfloat16 value) { return std::bit_cast<float>(std::uint32_t{value.bits} << 16); }
inline float widen(Half value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t rest = value.bits & 0x7fffU;
  if (rest >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest << 13);
  if (rest >= 0x0400) return std::bit_cast<float>(sign | ((rest << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

/// Rounds to the nearest, ties to even.
template <class T>
T narrow(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rest = bits & 0x7fffffff;
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    if (rest > 0x7f800000) return {0x7fff};
    return {static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    if (rest > 0x7f800000) return {0x7fff};
    std::uint32_t half = 0x7c00;
    if (rest < 113U << 23) {
      // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
      half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(rest) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    } else if (rest < 143U << 23) {
      half = (rest - (112U << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    }
    return {static_cast<std::uint16_t>((bits >> 16 & 0x8000) | half)};
  }
}

/// Two 16-bit elements in one word, the first in the low half.
template <class T>
std::uint32_t narrow_pair(float first, float second) {
  return narrow<T>(first).bits | std::uint32_t{narrow<T>(second).bits} << 16;
}

inline float float_from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }

template <class... Parameters>
void call_kernel(void* function, void* const* arguments) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    reinterpret_cast<void (*)(Parameters...)>(function)(*static_cast<Parameters*>(arguments[kIndex])...);
  }(std::index_sequence_for<Parameters...>{});
}

}  // namespace warpwire::inline WW_TARGET::target
