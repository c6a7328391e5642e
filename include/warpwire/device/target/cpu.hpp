// The CPU target: a block is one thread, and a warp is one lane.
#pragma once

#define WW_TARGET cpu_target
#define WW_TARGET_ROWS_HEADER "warpwire/device/target/cpu_rows.hpp"
#define WW_TARGET_QUANTIZE_HEADER "warpwire/device/target/cpu_quantize.hpp"

#include "warpwire/device/target/host.hpp"

namespace warpwire::inline WW_TARGET::target {

inline constexpr int kWarpSize = 1;
inline constexpr int kMaxWarps = 1;  ///< In a block.
inline constexpr Fp8Format kFp8 = kOcpFp8;

inline thread_local detail::BlockPlace running_block{};

inline int thread_index() { return 0; }
inline int block_threads() { return 1; }
inline int block_index() { return running_block.index; }
inline int grid_blocks() { return running_block.blocks; }

// Every thread of the warp or block makes these calls together. The syncs, and `block_all`, order their memory.
inline void sync_warp() {}
inline void sync_block() {}
inline bool block_all(bool value) { return value; }
/// Bit i is lane i's value.
inline std::uint64_t ballot(bool value) { return value ? 1 : 0; }
/// The given lane's value.
inline std::uint32_t shuffle(std::uint32_t value, int /*lane*/) { return value; }

/// Called between the polls of a wait.
inline void back_off(std::uint64_t polls) { rest_thread(polls); }

/// The form in which a backend takes a kernel.
template <class... Parameters>
detail::KernelEntry entry_of(void (*kernel)(Parameters...)) {
  return {reinterpret_cast<void*>(kernel), [](void* function, void* const* arguments, detail::BlockPlace place) {
            running_block = place;
            call_kernel<Parameters...>(function, arguments);
          }};
}

}  // namespace warpwire::inline WW_TARGET::target
