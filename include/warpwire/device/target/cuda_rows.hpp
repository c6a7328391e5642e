// Row operations on CUDA. From Hopper on, the bulk copy unit moves rows through a warp's share of the block's
// dynamic shared memory, which keeps more bytes in flight than registers can. rows.hpp states the contract.
#pragma once

#include "warpwire/device/target/lane_rows.hpp"

#if __CUDA_ARCH__ >= 900
#define WW_HAS_BULK_ROWS 1
#endif

namespace warpwire {
inline namespace WW_TARGET {
namespace target {

#if defined(WW_HAS_BULK_ROWS)

// With so much shared memory little cache is left, so a spilled register is slow. The fallback takes few.
class BulkRows : LaneRowsOf<2, 2> {
 public:
  WW_DEVICE explicit BulkRows(std::size_t staging_bytes)
      : LaneRowsOf(0), stage_bytes_(static_cast<std::uint32_t>(staging_bytes) / kWarpBytes * kWarpBytes) {
    extern __shared__ __align__(128) std::byte staging[];
    __shared__ std::uint64_t barriers[kMaxWarps];
    const int warp = thread_index() / kWarpSize;
    stage_ = staging + warp * stage_bytes_;
    barrier_ = shared_address(barriers + warp);
    if (lane() == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier_) : "memory");
  }

  // The copy unit is a proxy of its own. This fence puts its accesses after the barrier's initialisation and after
  // whatever the caller has acquired.
  WW_DEVICE void begin() {
    asm volatile("fence.proxy.async;" ::: "memory");
    sync_warp();
  }

  // Completes the unit's stores, and puts them before the caller's next release.
  WW_DEVICE void finish() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async;" ::: "memory"); }

  template <Reuse kReuse>
  WW_DEVICE void copy(const std::byte* from, std::byte* const* to, int count, std::uint32_t bytes) {
    if (misalignment(from, to, count, bytes) != 0 || stage_bytes_ == 0)
      return LaneRowsOf::copy<kReuse>(from, to, count, bytes);
    for (std::uint32_t at = 0; at < bytes; at += stage_bytes_) {
      const std::uint32_t chunk = min(stage_bytes_, bytes - at);
      if (lane() == 0) {
        expect(chunk);
        fetch(0, from + at, chunk);
      }
      await_fetches();
      if (lane() < count) drain(to[lane()] + at, chunk);
      sync_warp();
    }
  }

  template <class T, Reuse kReuse>
  WW_DEVICE void sum(const std::byte* const* from, int count, std::byte* to, std::uint32_t bytes,
                     const float* weights) {
    if (misalignment(to, from, count, bytes) != 0 || count == 0 || count > kWarpSize || stage_bytes_ == 0)
      return LaneRowsOf::sum<T, kReuse>(from, count, to, bytes, weights);
    const std::uint32_t share = stage_bytes_ / count;
    const std::uint32_t step = share >= kWarpBytes ? share / kWarpBytes * kWarpBytes : share / 16 * 16;
    for (std::uint32_t at = 0; at < bytes; at += step) {
      const std::uint32_t chunk = min(step, bytes - at);
      if (lane() == 0) expect(chunk * count);
      if (lane() < count) fetch(lane() * step, from[lane()] + at, chunk);
      await_fetches();
      for (std::uint32_t i = lane() * 16; i < chunk; i += kWarpBytes) {
        VectorSum<T> sum;
        const auto staged = [&](int row) { return *reinterpret_cast<const Bytes16*>(stage_ + row * step + i); };
        if (weights == nullptr) {
          for (int row = 0; row < count; ++row) sum.add(staged(row));
        } else {
          for (int row = 0; row < count; ++row) sum.add(staged(row), weights[row]);
        }
        store16<kReuse>(to + at + i, sum.rounded());
      }
      sync_warp();
    }
  }

 private:
  WW_DEVICE static std::uint32_t shared_address(const void* pointer) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
  }

  WW_DEVICE void expect(std::uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier_), "r"(bytes) : "memory");
  }

  WW_DEVICE void fetch(std::uint32_t stage_offset, const std::byte* from, std::uint32_t bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(stage_ + stage_offset)), "l"(from), "r"(bytes), "r"(barrier_)
                 : "memory");
  }

  // This waits for the hardware, never for a peer, so it needs no deadline.
  WW_DEVICE void await_fetches() {
    std::uint32_t arrived = 0;
    while (arrived == 0) {
      asm volatile(
          "{ .reg .pred ready; mbarrier.try_wait.parity.shared.b64 ready, [%1], %2; selp.u32 %0, 1, 0, ready; }"
          : "=r"(arrived)
          : "r"(barrier_), "r"(parity_)
          : "memory");
    }
    parity_ ^= 1;
  }

  // Returns when the stage has been read, which is before the bytes have arrived.
  WW_DEVICE void drain(std::byte* to, std::uint32_t bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :
                 : "l"(to), "r"(shared_address(stage_)), "r"(bytes)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  std::byte* stage_;
  std::uint32_t stage_bytes_;
  std::uint32_t barrier_;
  std::uint32_t parity_ = 0;
};

template <RowPath kPath>
using Rows = std::conditional_t<kPath == RowPath::bulk, BulkRows, LaneRows>;

#else

template <RowPath>
using Rows = LaneRows;

#endif

}  // namespace target
}  // namespace WW_TARGET
}  // namespace warpwire
