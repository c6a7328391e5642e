// Checks and copies the routing that a dispatch leaves behind.
#pragma once

#include "moe/device/workspace.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Only the device can tell, since a graph's replay dispatches without the host's knowledge.
WW_DEVICE bool is_current(const DeviceComm& comm, Operation operation, std::uint64_t found, std::uint64_t expected) {
  if (found == expected) return true;
  if (Block{}.rank() == 0) {
    comm.fail(operation,
              "this Dispatched is stale: it came from dispatch call {}, and call {} has replaced it. Take its "
              "routing() before the next dispatch",
              expected, found);
  }
  return false;
}

/// All warps of the kernel copy one run of bytes.
template <RowPath kPath>
WW_DEVICE void copy_by_all(RowMover<kPath>& mover, const std::byte* from, std::byte* to, std::size_t bytes) {
  constexpr std::size_t kChunkBytes = kWarpSize == 1 ? 65536 : 5120;
  const Warp warp;
  const Block block;
  const std::size_t step = kChunkBytes * warp.count() * block.count();
  mover.begin();
  WW_NO_UNROLL
  for (std::size_t at = kChunkBytes * (warp.index() * block.count() + block.index()); at < bytes; at += step) {
    std::byte* place = to + at;
    mover.copy(from + at, &place, 1, static_cast<std::uint32_t>(lesser(kChunkBytes, bytes - at)));
  }
  mover.finish();
}

WW_DEVICE void copy_routing(const SaveArguments& arguments) {
  const std::uint64_t found = reinterpret_cast<const RoutingHeader*>(arguments.from)->serial;
  if (!is_current(arguments.comm, {"routing"}, found, arguments.serial)) return;
  RowMover<> mover;
  copy_by_all(mover, arguments.from, arguments.to, arguments.bytes);
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
