// A target for tests: warps of WW_FIBER_LANES lanes, each a fiber. It runs the GPUs' lane logic with no GPU.
// With 64 lanes it has the fp8 and the copy engine's packets of gfx942, and with 32 those of gfx1250.
#pragma once

#define WW_TARGET_ROWS_HEADER "warpwire/device/target/vector_rows.hpp"
#define WW_TARGET_QUANTIZE_HEADER "warpwire/device/target/lane_quantize.hpp"
#define WW_HAS_SDMA 1
#if WW_FIBER_LANES == 32
// The rows still go the vector way. It is for the rest of the bulk kernels.
#define WW_HAS_BULK_ROWS 1
#endif

#include "fiber/scheduler.hpp"
#include "warpwire/device/target/host.hpp"

namespace warpwire::inline WW_TARGET::target {

inline constexpr int kWarpSize = WW_FIBER_LANES;
inline constexpr int kMaxWarps = 2;
inline constexpr Fp8Format kFp8 = kWarpSize == 64 ? kFnuzFp8 : kOcpFp8;
inline constexpr bool kSdmaHasScopes = kWarpSize == 32;

inline thread_local detail::BlockPlace running_block{};

inline int thread_index() { return fiber::lane_in_block(); }
inline int block_threads() { return running_block.warps * kWarpSize; }
inline int block_index() { return running_block.index; }
inline int grid_blocks() { return running_block.blocks; }

inline void sync_warp() { fiber::exchange_in_warp(0); }
inline void sync_block() { fiber::vote_in_block(true); }
inline bool block_all(bool value) { return fiber::vote_in_block(value); }
inline std::uint32_t shuffle(std::uint32_t value, int lane) { return fiber::exchange_in_warp(value)[lane]; }

inline std::uint64_t ballot(bool value) {
  const std::uint32_t* votes = fiber::exchange_in_warp(value ? 1 : 0);
  std::uint64_t lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= std::uint64_t{votes[lane]} << lane;
  return lanes;
}

/// Fibers can wait for each other.
template <class Body>
void lane_by_lane(Body body) {
  body();
}

inline void back_off(std::uint64_t polls) {
  if (fiber::yield_from_poll()) rest_thread(polls + 128);
}

template <class... Parameters>
detail::KernelEntry entry_of(void (*kernel)(Parameters...)) {
  return {reinterpret_cast<void*>(kernel), [](void* function, void* const* arguments, detail::BlockPlace place) {
            running_block = place;
            fiber::run_block(place.warps, kWarpSize, [&] { call_kernel<Parameters...>(function, arguments); });
          }};
}

}  // namespace warpwire::inline WW_TARGET::target
