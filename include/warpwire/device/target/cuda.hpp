// The CUDA target, for sm_80 and later. cpu.hpp and host.hpp state the contracts.
#pragma once

#include <type_traits>

#include "warpwire/device/target/common.hpp"

#if !defined(WW_COMPILED_AT_RUN_TIME)
#include <cuda_runtime.h>

#include <string>

#include "warpwire/detail/kernel.hpp"
#include "warpwire/error.hpp"
#endif

#define WW_TARGET cuda_target
#define WW_TARGET_ROWS_HEADER "warpwire/device/target/cuda_rows.hpp"
#define WW_TARGET_QUANTIZE_HEADER "warpwire/device/target/lane_quantize.hpp"
#define WW_KERNEL __global__
#define WW_DEVICE __device__ __forceinline__
#define WW_DEVICE_COLD __device__ __noinline__ inline
#define WW_SHARED __shared__
#define WW_UNROLL _Pragma("unroll")
#define WW_NO_UNROLL _Pragma("unroll 1")

namespace warpwire {
inline namespace WW_TARGET {
namespace target {

inline constexpr const char* kBackend = "cuda";
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxWarps = 32;
inline constexpr bool kKernelsAreFenced = true;
inline constexpr bool kUsedLoadsAreDone = true;
inline constexpr Fp8Format kFp8 = kOcpFp8;
inline constexpr unsigned kAllLanes = ~0U;

WW_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
WW_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
WW_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
WW_DEVICE int grid_blocks() { return static_cast<int>(gridDim.x); }

WW_DEVICE void sync_warp() { __syncwarp(); }
WW_DEVICE void sync_block() { __syncthreads(); }
WW_DEVICE bool block_all(bool value) { return __syncthreads_and(value) != 0; }
WW_DEVICE std::uint64_t ballot(bool value) { return __ballot_sync(kAllLanes, value); }
WW_DEVICE std::uint32_t shuffle(std::uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// PTX spells the scope in the instruction's name.
#define WW_SCOPED_ASM(scope, head, tail, ...)     \
  if constexpr ((scope) == Scope::system) {       \
    asm volatile(head ".sys" tail : __VA_ARGS__); \
  } else {                                        \
    asm volatile(head ".gpu" tail : __VA_ARGS__); \
  }

template <Scope kScope>
WW_DEVICE std::uint64_t load_relaxed(const std::uint64_t* word) {
  std::uint64_t value;
  WW_SCOPED_ASM(kScope, "ld.relaxed", ".global.u64 %0, [%1];", "=l"(value) : "l"(word) : "memory")
  return value;
}
template <Scope kScope>
WW_DEVICE std::uint64_t load_acquire(const std::uint64_t* word) {
  std::uint64_t value;
  WW_SCOPED_ASM(kScope, "ld.acquire", ".global.u64 %0, [%1];", "=l"(value) : "l"(word) : "memory")
  return value;
}
template <Scope kScope>
WW_DEVICE void store_release(std::uint64_t* word, std::uint64_t value) {
  WW_SCOPED_ASM(kScope, "st.release", ".global.u64 [%0], %1;", : "l"(word), "l"(value) : "memory")
}
template <Scope kScope>
WW_DEVICE void store_relaxed(std::uint64_t* word, std::uint64_t value) {
  WW_SCOPED_ASM(kScope, "st.relaxed", ".global.u64 [%0], %1;", : "l"(word), "l"(value) : "memory")
}
template <Scope kScope>
WW_DEVICE std::uint64_t fetch_add_relaxed(std::uint64_t* word, std::uint64_t value) {
  std::uint64_t old;
  WW_SCOPED_ASM(kScope, "atom.relaxed", ".global.add.u64 %0, [%1], %2;", "=l"(old) : "l"(word), "l"(value) : "memory")
  return old;
}
template <Scope kScope>
WW_DEVICE void raise_relaxed(std::uint64_t* word, std::uint64_t value) {
  WW_SCOPED_ASM(kScope, "red.relaxed", ".global.max.u64 [%0], %1;", : "l"(word), "l"(value) : "memory")
}
template <Scope kScope>
WW_DEVICE void add_release(std::uint64_t* word, std::uint64_t value) {
  WW_SCOPED_ASM(kScope, "red.release", ".global.add.u64 [%0], %1;", : "l"(word), "l"(value) : "memory")
}
template <Scope kScope>
WW_DEVICE std::uint64_t fetch_add_acq_rel(std::uint64_t* word, std::uint64_t value) {
  std::uint64_t old;
  WW_SCOPED_ASM(kScope, "atom.acq_rel", ".global.add.u64 %0, [%1], %2;", "=l"(old) : "l"(word), "l"(value) : "memory")
  return old;
}

#undef WW_SCOPED_ASM

WW_DEVICE void store_four_release(std::uint64_t* words, const std::uint64_t (&values)[4]) {
  asm volatile("st.release.sys.global.v2.u64 [%0], {%1, %2}; st.relaxed.sys.global.v2.u64 [%0 + 16], {%3, %4};"
               :
               : "l"(words), "l"(values[0]), "l"(values[1]), "l"(values[2]), "l"(values[3])
               : "memory");
}

WW_DEVICE std::uint64_t load_relaxed_if(const std::uint64_t* word, bool wanted) {
  std::uint64_t value = 0;
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted ld.relaxed.sys.global.u64 %0, [%1]; }"
               : "+l"(value)
               : "l"(word), "r"(wanted ? 1 : 0)
               : "memory");
  return value;
}

WW_DEVICE std::uint64_t load_sum_acquire(const std::uint64_t* pair) {
  std::uint64_t first;
  std::uint64_t second;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(pair) : "memory");
  return first + second;
}

WW_DEVICE std::uint32_t device_add(std::uint32_t* word, std::uint32_t value) { return atomicAdd(word, value); }
WW_DEVICE void device_add(std::uint64_t* word, std::uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}
WW_DEVICE std::uint32_t shared_add(std::uint32_t* word, std::uint32_t value) { return atomicAdd(word, value); }
WW_DEVICE void shared_or(std::uint32_t* word, std::uint32_t bits) { atomicOr(word, bits); }

WW_DEVICE std::uint32_t larger_halves(std::uint32_t a, std::uint32_t b) { return __vmaxu2(a, b); }

WW_DEVICE int popcount(std::uint64_t bits) { return __popcll(bits); }

WW_DEVICE std::uint64_t now_ns() {
  std::uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// A check reads host memory, which takes microseconds, so a wait of ordinary length makes none.
inline constexpr std::uint32_t kPollsPerCheck = 1024;

WW_DEVICE void call_host(void (*const& /*function*/)()) {}

WW_DEVICE void back_off(std::uint64_t polls) {
  if (polls > kPollsPerCheck) __nanosleep(200);
}

// Given an `if`, the compiler copies each result out before the next load, and so waits for it.
#define WW_LOAD16_IF(cache)                                                                             \
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.global." cache               \
               ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                                                      \
               : "+r"(value.words[0]), "+r"(value.words[1]), "+r"(value.words[2]), "+r"(value.words[3]) \
               : "l"(from), "r"(wanted ? 1 : 0))

template <Reuse kReuse = Reuse::likely>
WW_DEVICE Bytes16 load16(const std::byte* from, bool wanted) {
  Bytes16 value{};
  if constexpr (kReuse == Reuse::likely) {
    WW_LOAD16_IF("cg");
  } else {
    WW_LOAD16_IF("cs");
  }
  return value;
}

#undef WW_LOAD16_IF

template <Reuse kReuse = Reuse::likely>
WW_DEVICE void store16(std::byte* to, Bytes16 bytes) {
  auto* place = reinterpret_cast<uint4*>(to);
  const uint4 value{bytes.words[0], bytes.words[1], bytes.words[2], bytes.words[3]};
  kReuse == Reuse::likely ? __stcg(place, value) : __stcs(place, value);
}

template <class T>
WW_DEVICE void store_streaming(T* place, T value) {
  std::conditional_t<sizeof(T) == 4, unsigned, std::conditional_t<sizeof(T) == 8, uint2, uint4>> words;
  memcpy(&words, &value, sizeof value);
  __stcs(reinterpret_cast<decltype(words)*>(place), words);
}

WW_DEVICE std::uint32_t load_constant(const std::uint32_t* word) { return __ldg(word); }

WW_DEVICE void prefetch(const std::byte* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

WW_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

WW_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

WW_DEVICE float float_from_bits(std::uint32_t bits) { return __uint_as_float(bits); }
WW_DEVICE std::uint32_t bits_of(float value) { return __float_as_uint(value); }

WW_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

WW_DEVICE float widen(float value) { return value; }
WW_DEVICE float widen(Bfloat16 value) { return float_from_bits(std::uint32_t{value.bits} << 16); }
WW_DEVICE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T>
WW_DEVICE std::uint32_t narrow_pair(float first, float second) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
WW_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<std::uint16_t>(narrow_pair<T>(value, 0))};
  }
}

#if __CUDA_ARCH__ >= 890
#define WW_HAS_FP8 1

WW_DEVICE std::uint32_t narrow_e4m3_pair(float first, float second) {
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

WW_DEVICE void widen_e4m3_pair(std::uint32_t pair, float& first, float& second) {
  std::uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<std::uint16_t>(pair)));
  first = widen(Half{static_cast<std::uint16_t>(halves)});
  second = widen(Half{static_cast<std::uint16_t>(halves >> 16)});
}
#endif

#if !defined(WW_COMPILED_AT_RUN_TIME)
template <class... Parameters>
detail::KernelEntry entry_of(void (*kernel)(Parameters...)) {
  cudaKernel_t handle = nullptr;
  if (const cudaError_t code = cudaGetKernel(&handle, reinterpret_cast<const void*>(kernel)); code != cudaSuccess) {
    throw Error(std::string("cudaGetKernel failed with ") + cudaGetErrorName(code) + ": " + cudaGetErrorString(code));
  }
  return {handle, nullptr};
}
#endif

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
