// The HIP target, for gfx942, gfx950 and gfx1250. It uses only the compiler's builtins, so it needs no ROCm header.
// cpu.hpp and host.hpp state the contracts.
#pragma once

#include <type_traits>

#include "warpwire/device/target/common.hpp"

#if !defined(WW_COMPILED_AT_RUN_TIME)
#include "warpwire/detail/kernel.hpp"
#endif

#define WW_TARGET hip_target
#define WW_TARGET_QUANTIZE_HEADER "warpwire/device/target/lane_quantize.hpp"
#define WW_TARGET_ROWS_HEADER "warpwire/device/target/vector_rows.hpp"
#define WW_KERNEL __attribute__((global))
#define WW_DEVICE __attribute__((device, always_inline)) inline
#define WW_DEVICE_COLD __attribute__((device, noinline)) inline
#define WW_SHARED __attribute__((shared))
#define WW_UNROLL _Pragma("unroll")
#define WW_NO_UNROLL _Pragma("unroll 1")
#define WW_HAS_FP8 1
#define WW_HAS_SDMA 1

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx942__) && !defined(__gfx950__) && !defined(__gfx1250__)
#error "warpwire's kernels are for gfx942, gfx950 and gfx1250."
#endif

namespace warpwire {
inline namespace WW_TARGET {
namespace target {

inline constexpr const char* kBackend = "hip";
#if defined(__gfx1250__)
inline constexpr int kWarpSize = 32;
inline constexpr bool kSdmaHasScopes = true;
#else
inline constexpr int kWarpSize = 64;
inline constexpr bool kSdmaHasScopes = false;
#endif
#if defined(__gfx942__)
inline constexpr Fp8Format kFp8 = kFnuzFp8;
#else
inline constexpr Fp8Format kFp8 = kOcpFp8;
#endif
inline constexpr int kMaxWarps = 1024 / kWarpSize;
// Between a stream's kernels, HIP may fence at the device's scope alone.
inline constexpr bool kKernelsAreFenced = false;
inline constexpr bool kUsedLoadsAreDone = false;

WW_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
WW_DEVICE int block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
WW_DEVICE int block_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
// The first of a kernel's hidden arguments, from code object version 5 on.
WW_DEVICE int grid_blocks() { return *(const int*)__builtin_amdgcn_implicitarg_ptr(); }

/// On gfx9, clang 22 (without LLVM change 178316) leaves out a release's wait for the cache's write-back if the wave
/// has no store of its own in flight, and a barrier has no wait for stores at all. Either could let a signal overtake
/// another wave's data.
WW_DEVICE void finish_accesses() {
#if defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

WW_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
WW_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  finish_accesses();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
WW_DEVICE std::uint64_t ballot(bool value) { return __builtin_amdgcn_ballot_w64(value); }
WW_DEVICE std::uint32_t shuffle(std::uint32_t value, int lane) {
  return static_cast<std::uint32_t>(__builtin_amdgcn_ds_bpermute(4 * lane, static_cast<int>(value)));
}

WW_DEVICE bool block_all(bool value) {
  WW_SHARED bool of_warp[kMaxWarps];
  const auto thread = static_cast<unsigned>(thread_index());
  const unsigned lane = thread % kWarpSize;
  const bool in_warp = ballot(!value) == 0;
  if (lane == 0) of_warp[thread / kWarpSize] = in_warp;
  sync_block();
  const bool all = ballot(lane * kWarpSize < static_cast<unsigned>(block_threads()) && !of_warp[lane]) == 0;
  // Or a warp that is ahead could vote again while another still reads.
  sync_block();
  return all;
}

/// The lanes that are here run `body` one after another. A wave runs in lockstep, so its lanes cannot wait for each
/// other.
template <class Body>
WW_DEVICE void lane_by_lane(Body body) {
  WW_NO_UNROLL
  for (std::uint64_t lanes = ballot(true); lanes != 0; lanes &= lanes - 1) {
    if (thread_index() % kWarpSize == __builtin_ctzll(lanes)) body();
    __builtin_amdgcn_wave_barrier();
  }
}

template <Scope kScope>
inline constexpr int kHipScope = kScope == Scope::system ? __HIP_MEMORY_SCOPE_SYSTEM : __HIP_MEMORY_SCOPE_AGENT;

/// An access through a plain pointer has to find out at run time whether it is to shared memory.
template <class T>
WW_DEVICE auto* in_global(T* address) {
  return (__attribute__((address_space(1))) T*)address;
}

/// For the atomic access that follows.
template <Scope kScope>
WW_DEVICE void release() {
  kScope == Scope::system ? __builtin_amdgcn_fence(__ATOMIC_RELEASE, "")
                          : __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  finish_accesses();
}

template <Scope kScope>
WW_DEVICE std::uint64_t load_relaxed(const std::uint64_t* word) {
  return __hip_atomic_load(in_global(word), __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE std::uint64_t load_acquire(const std::uint64_t* word) {
  return __hip_atomic_load(in_global(word), __ATOMIC_ACQUIRE, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE void store_release(std::uint64_t* word, std::uint64_t value) {
  release<kScope>();
  __hip_atomic_store(in_global(word), value, __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE void store_relaxed(std::uint64_t* word, std::uint64_t value) {
  __hip_atomic_store(in_global(word), value, __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE std::uint64_t fetch_add_relaxed(std::uint64_t* word, std::uint64_t value) {
  return __hip_atomic_fetch_add(in_global(word), value, __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE void raise_relaxed(std::uint64_t* word, std::uint64_t value) {
  __hip_atomic_fetch_max(in_global(word), value, __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE bool replace_relaxed(std::uint64_t* word, std::uint64_t expected, std::uint64_t value) {
  return __hip_atomic_compare_exchange_strong(in_global(word), &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                              kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE void add_release(std::uint64_t* word, std::uint64_t value) {
  release<kScope>();
  __hip_atomic_fetch_add(in_global(word), value, __ATOMIC_RELAXED, kHipScope<kScope>);
}
template <Scope kScope>
WW_DEVICE std::uint64_t fetch_add_acq_rel(std::uint64_t* word, std::uint64_t value) {
  release<kScope>();
  return __hip_atomic_fetch_add(in_global(word), value, __ATOMIC_ACQUIRE, kHipScope<kScope>);
}

WW_DEVICE void store_four_release(std::uint64_t* words, const std::uint64_t (&values)[4]) {
  store_release<Scope::system>(words, values[0]);
  for (int i = 1; i < 4; ++i) store_relaxed<Scope::system>(words + i, values[i]);
}

WW_DEVICE std::uint64_t load_relaxed_if(const std::uint64_t* word, bool wanted) {
  return wanted ? load_relaxed<Scope::system>(word) : 0;
}

WW_DEVICE std::uint64_t load_sum_acquire(const std::uint64_t* pair) {
  const std::uint64_t sum = load_relaxed<Scope::system>(pair) + load_relaxed<Scope::system>(pair + 1);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  return sum;
}

WW_DEVICE std::uint32_t device_add(std::uint32_t* word, std::uint32_t value) {
  return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
WW_DEVICE void device_add(std::uint64_t* word, std::uint64_t value) { fetch_add_relaxed<Scope::device>(word, value); }
WW_DEVICE std::uint32_t shared_add(std::uint32_t* word, std::uint32_t value) {
  return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
WW_DEVICE void shared_or(std::uint32_t* word, std::uint32_t bits) {
  __hip_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

WW_DEVICE std::uint32_t larger_halves(std::uint32_t a, std::uint32_t b) {
  using Halves = Vector<std::uint16_t, 2>;
  return __builtin_bit_cast(std::uint32_t,
                            __builtin_elementwise_max(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b)));
}

WW_DEVICE int popcount(std::uint64_t bits) { return __builtin_popcountll(bits); }

// The counter runs at 100 MHz, which the backend checks.
WW_DEVICE std::uint64_t now_ns() { return 10 * __builtin_readsteadycounter(); }

// A check reads host memory, which takes microseconds, so a wait of ordinary length makes none.
inline constexpr std::uint32_t kPollsPerCheck = 1024;

WW_DEVICE void call_host(void (*const& /*function*/)()) {}

WW_DEVICE void back_off(std::uint64_t polls) {
  // It keeps the compiler from copying a wait into two branches, where it would hold up the other branch's lanes.
  __builtin_amdgcn_wave_barrier();
  if (polls > kPollsPerCheck) __builtin_amdgcn_s_sleep(8);
}

template <Reuse kReuse = Reuse::likely>
WW_DEVICE Bytes16 load16(const std::byte* from, bool wanted) {
  const auto* place = in_global(reinterpret_cast<const Vector<std::uint32_t, 4>*>(from));
  Vector<std::uint32_t, 4> value = 0;
  if (wanted) value = kReuse == Reuse::likely ? *place : __builtin_nontemporal_load(place);
  return __builtin_bit_cast(Bytes16, value);
}

template <Reuse kReuse = Reuse::likely>
WW_DEVICE void store16(std::byte* to, Bytes16 bytes) {
  auto* place = in_global(reinterpret_cast<Vector<std::uint32_t, 4>*>(to));
  const auto value = __builtin_bit_cast(Vector<std::uint32_t, 4>, bytes);
  kReuse == Reuse::likely ? void(*place = value) : __builtin_nontemporal_store(value, place);
}

template <class T>
WW_DEVICE void store_streaming(T* place, T value) {
  using Words = Vector<std::uint32_t, sizeof(T) / 4>;
  __builtin_nontemporal_store(__builtin_bit_cast(Words, value), in_global(reinterpret_cast<Words*>(place)));
}

WW_DEVICE std::uint32_t load_constant(const std::uint32_t* word) { return *in_global(word); }

WW_DEVICE void prefetch(const std::byte* /*line*/) {}
WW_DEVICE void await_previous_kernel() {}
WW_DEVICE void let_next_kernel_start() {}

WW_DEVICE float float_from_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
WW_DEVICE std::uint32_t bits_of(float value) { return __builtin_bit_cast(std::uint32_t, value); }

WW_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

WW_DEVICE float widen(float value) { return value; }
WW_DEVICE float widen(Bfloat16 value) { return float_from_bits(std::uint32_t{value.bits} << 16); }
WW_DEVICE float widen(Half value) { return __builtin_bit_cast(_Float16, value); }

template <class T>
WW_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return __builtin_bit_cast(T, static_cast<std::conditional_t<std::is_same_v<T, Half>, _Float16, __bf16>>(value));
  }
}

template <class T>
WW_DEVICE std::uint32_t narrow_pair(float first, float second) {
  return narrow<T>(first).bits | std::uint32_t{narrow<T>(second).bits} << 16;
}

// The instruction does not saturate, and the clamp would make a number of a NaN.
WW_DEVICE std::uint32_t narrow_e4m3_pair(float first, float second) {
  const auto clamped = [](float value) { return __builtin_amdgcn_fmed3f(value, -kFp8.largest, kFp8.largest); };
  auto pair = static_cast<std::uint32_t>(__builtin_amdgcn_cvt_pk_fp8_f32(clamped(first), clamped(second), 0, false));
  if (__builtin_isnan(first)) pair = (pair & 0xff00) | kFp8.nan;
  if (__builtin_isnan(second)) pair = (pair & 0xff) | kFp8.nan << 8;
  return pair & 0xffff;
}

WW_DEVICE void widen_e4m3_pair(std::uint32_t pair, float& first, float& second) {
  const auto both = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(pair), false);
  first = both[0];
  second = both[1];
}

#if !defined(WW_COMPILED_AT_RUN_TIME)
// The runtime knows a kernel by the address of its stub on the host.
template <class... Parameters>
detail::KernelEntry entry_of(void (*kernel)(Parameters...)) {
  return {reinterpret_cast<void*>(kernel), nullptr};
}
#endif

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
