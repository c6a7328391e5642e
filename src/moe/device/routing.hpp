// Checks the routing that a dispatch leaves behind, and copies it and the received arrays out.
#pragma once

#include "moe/device/workspace.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Only the device can tell, since a graph's replay dispatches without the host's knowledge.
WW_DEVICE bool is_current(const DeviceComm& comm, Operation operation, std::uint64_t found, std::uint64_t expected) {
  if (found == expected) return true;
  if (Block{}.rank() != 0) return false;
  if ((expected & RoutingHeader::kSaved) != 0) {
    comm.fail(operation,
              "this routing has been overwritten, or was saved for another communicator, shape or number of tokens");
  } else {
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

/// All threads of the kernel zero one run of bytes.
WW_DEVICE void zero_by_all(std::byte* to, std::size_t bytes) {
  struct alignas(16) Word {
    std::uint64_t halves[2];
  };
  const Block block;
  const std::size_t head = lesser(bytes, -reinterpret_cast<std::uintptr_t>(to) % sizeof(Word));
  const std::size_t words = (bytes - head) / sizeof(Word);
  const std::size_t share = words / block.count() + 1;
  const std::size_t end = lesser(words, share * (block.index() + 1));
  for (std::size_t word = share * block.index() + block.rank(); word < end; word += block.size()) {
    reinterpret_cast<Word*>(to + head)[word] = Word{};
  }
  if (block.index() != 0 || block.rank() != 0) return;
  for (std::size_t at = 0; at < head; ++at) to[at] = std::byte{};
  for (std::size_t at = head + words * sizeof(Word); at < bytes; ++at) to[at] = std::byte{};
}

WW_DEVICE void save_dispatch(const SaveArguments& arguments) {
  RoutingHeader header = *reinterpret_cast<const RoutingHeader*>(arguments.from);
  if (!is_current(arguments.comm, {"routing"}, header.serial, arguments.serial)) return;
  RowMover<> mover;
  if (arguments.to != nullptr) {
    header.serial = arguments.saved_serial;
    if (Block{}.index() == 0 && Block{}.rank() == 0) *reinterpret_cast<RoutingHeader*>(arguments.to) = header;
    copy_by_all(mover, arguments.from + sizeof header, arguments.to + sizeof header, arguments.bytes - sizeof header);
  }
  WW_NO_UNROLL
  for (int index = 0; index < arguments.array_count; ++index) {
    const ArrayCopy& array = arguments.arrays[index];
    const std::size_t rows = array.zero_unused ? lesser<std::size_t>(array.rows, header.count) : array.rows;
    copy_by_all(mover, array.from, array.to, rows * array.row_bytes);
    zero_by_all(array.to + rows * array.row_bytes, (array.rows - rows) * array.row_bytes);
  }
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
