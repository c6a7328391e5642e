// The threads that make a device call together. All of a group's threads must make the call.
#pragma once

#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

/// Lanes in a warp: 32 on NVIDIA GPUs and gfx1250, 64 on gfx942 and gfx950, 1 on the CPU.
inline constexpr int kWarpSize = target::kWarpSize;
/// The most warps that a block can have.
inline constexpr int kMaxWarps = target::kMaxWarps;

struct Thread {
  WW_DEVICE int rank() const { return 0; }
  WW_DEVICE int size() const { return 1; }
  WW_DEVICE void sync() const {}
  WW_DEVICE bool all(bool value) const { return value; }

  /// `Block::depart_from_reads` by one thread of each block, for what came before the block's last sync, while the
  /// others go on.
  WW_DEVICE bool depart_from_reads(std::uint64_t* counter) const {
    // Unless they are done anyway, it releases this block's loads to the same addition in the other blocks.
    const std::uint64_t before = target::kUsedLoadsAreDone
                                     ? target::fetch_add_relaxed<Scope::device>(counter, std::uint64_t{1})
                                     : target::fetch_add_acq_rel<Scope::device>(counter, std::uint64_t{1});
    const bool last = before + 1 == static_cast<std::uint64_t>(target::grid_blocks());
    if (last) *counter = 0;
    return last;
  }
};

/// For a channel's calls: the lanes of a warp call together, but each for itself, with arguments and a result of its
/// own. Their posts take one reservation.
struct Lanes : Thread {};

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
  /// The first lane's value.
  WW_DEVICE std::uint64_t broadcast(std::uint64_t value) const {
    const std::uint64_t high = shuffle(static_cast<std::uint32_t>(value >> 32), 0);
    return high << 32 | shuffle(static_cast<std::uint32_t>(value), 0);
  }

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

  struct Departure {
    bool last;    ///< True in the one block that departed last, which sees all that the others did before.
    bool all_ok;  ///< In that block, whether every block passed true.
  };
  /// Each block of the kernel calls it once for a counter, and none waits. All threads of a block pass the same `ok`.
  /// `counter` is a word of this rank's device memory that starts at 0, and is left so.
  WW_DEVICE Departure depart(std::uint64_t* counter, bool ok = true) const {
    constexpr std::uint64_t kOneFailure = std::uint64_t{1} << 32;
    sync();
    if (count() == 1) return {true, ok};
    const std::uint64_t mine = ok ? 1 : 1 + kOneFailure;
    // Releases this block's accesses to, and acquires those of, the same addition in the other blocks.
    const std::uint64_t total = rank() == 0 ? target::fetch_add_acq_rel<Scope::device>(counter, mine) + mine : 0;
    if (!all(rank() != 0 || total % kOneFailure == static_cast<std::uint64_t>(count()))) return {false, false};
    if (rank() == 0) *counter = 0;
    return {true, all(total < kOneFailure)};
  }

  /// `depart` where the last block need know only that the others have finished reading. It covers the loads whose
  /// values have been stored or branched on, and perhaps nothing else.
  WW_DEVICE bool depart_from_reads(std::uint64_t* counter) const {
    sync();
    return count() == 1 || !all(rank() != 0 || !Thread{}.depart_from_reads(counter));
  }
};

/// Shares [0, count) out among a group's threads. An index always falls to the same thread.
template <class Group, class Body>
WW_DEVICE void for_each(Group group, int count, Body body) {
  // Such loops mostly run once, and unrolling them would only crowd the instruction cache.
  WW_NO_UNROLL
  for (int i = group.rank(); i < count; i += group.size()) body(i);
}

/// Adds to a word of this rank's device memory, atomically and with no ordering. For 32 bits it returns what was there.
using target::device_add;

// Atomic among a block's threads, on WW_SHARED memory. An addition returns what was there.
using target::shared_add;
using target::shared_or;

// For a kernel that is launched to overlap the end of the one before it.
using target::await_previous_kernel;
using target::let_next_kernel_start;

/// Whether a kernel starts with a fence after all that earlier kernels on its stream did.
using target::kKernelsAreFenced;
/// Whether a load has ended once its value has been stored or branched on, so that after a sync no write can reach it.
using target::kUsedLoadsAreDone;

using target::now_ns;
using target::popcount;
using target::prefetch;

}  // namespace WW_TARGET
}  // namespace warpwire
