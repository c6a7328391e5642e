// The threads that make a device call together. All of a group's threads must make the call.
#pragma once

#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

/// Lanes in a warp: 32 on NVIDIA GPUs, 1 on the CPU.
inline constexpr int kWarpSize = target::kWarpSize;
/// The most warps that a block can have.
inline constexpr int kMaxWarps = target::kMaxWarps;

struct Thread {
  WW_DEVICE int rank() const { return 0; }
  WW_DEVICE int size() const { return 1; }
  WW_DEVICE void sync() const {}
  WW_DEVICE bool all(bool value) const { return value; }
};

struct Warp {
  WW_DEVICE int rank() const { return static_cast<int>(static_cast<unsigned>(target::thread_index()) % kWarpSize); }
  WW_DEVICE int size() const { return kWarpSize; }
  /// This warp's place among the `count()` of its block.
  WW_DEVICE int index() const { return static_cast<int>(static_cast<unsigned>(target::thread_index()) / kWarpSize); }
  WW_DEVICE int count() const { return static_cast<int>(static_cast<unsigned>(target::block_threads()) / kWarpSize); }

  WW_DEVICE void sync() const { target::sync_warp(); }
  /// Syncs, and tells whether every lane passed true.
  WW_DEVICE bool all(bool value) const {
    sync();
    return target::ballot(!value) == 0;
  }
  WW_DEVICE std::uint32_t shuffle(std::uint32_t value, int lane) const { return target::shuffle(value, lane); }

  struct Tally {
    int before;  ///< Among the lanes below this one.
    int total;
  };
  /// Counts the lanes that passed true.
  WW_DEVICE Tally tally(bool value) const {
    const std::uint64_t lanes = target::ballot(value);
    return {target::popcount(lanes & ((std::uint64_t{1} << rank()) - 1)), target::popcount(lanes)};
  }

  /// The sum of the values of this lane and those below it.
  WW_DEVICE std::uint32_t running_sum(std::uint32_t value) const {
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const std::uint32_t lower = shuffle(value, rank() >= distance ? rank() - distance : 0);
      if (rank() >= distance) value += lower;
    }
    return value;
  }
};

struct Block {
  WW_DEVICE int rank() const { return target::thread_index(); }
  WW_DEVICE int size() const { return target::block_threads(); }
  /// This block's place among the `count()` of its kernel.
  WW_DEVICE int index() const { return target::block_index(); }
  WW_DEVICE int count() const { return target::grid_blocks(); }

  WW_DEVICE void sync() const { target::sync_block(); }
  /// Syncs, and tells whether every thread passed true.
  WW_DEVICE bool all(bool value) const { return target::block_all(value); }

  /// True in the one block that makes this call last, which then sees all that the others did before theirs.
  /// Nothing waits. `counter` is a word of this rank's device memory that starts at 0, and is left so.
  WW_DEVICE bool is_last(std::uint64_t* counter) const {
    sync();
    bool last = true;
    if (rank() == 0 && count() > 1) {
      // Releases this block's accesses to, and acquires those of, the same addition in the other blocks.
      const std::uint64_t earlier = target::fetch_add_acq_rel<Scope::device>(counter, std::uint64_t{1});
      last = earlier + 1 == static_cast<std::uint64_t>(count());
      if (last) *counter = 0;
    }
    return all(last);
  }
};

// Atomic among a block's threads, on WW_SHARED memory.
using target::shared_add;
using target::shared_or;

using target::now_ns;
using target::popcount;

}  // namespace WW_TARGET
}  // namespace warpwire
