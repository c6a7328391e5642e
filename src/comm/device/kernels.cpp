// The kernels of the host's put, get and wait_signal. This file is compiled for every target.
#include "backend/program.hpp"
#include "comm/transfer_arguments.hpp"
#include "warpwire/device/channel.hpp"

using namespace warpwire;

WW_PROGRAM_KERNEL void transfer(detail::TransferArguments arguments) {
  constexpr std::size_t kLineBytes = 128;
  const DeviceComm comm(arguments.comm);
  const Block block;
  if (!block.all(!comm.failed())) return;
  const std::size_t share = (arguments.bytes / block.count() / kLineBytes + 1) * kLineBytes;
  if (const std::size_t start = share * block.index(); start < arguments.bytes) {
    const std::size_t left = arguments.bytes - start;
    copying::copy_bytes(block, arguments.to + start, arguments.from + start, left < share ? left : share);
  }
  if (arguments.slot != detail::kNoSlot) comm.signal(block, arguments.peer, {arguments.slot});
}

WW_PROGRAM_KERNEL void wait_for_signal(detail::WaitArguments arguments) {
  DeviceComm(arguments.comm).wait_signal(Block{}, arguments.source, {arguments.slot}, arguments.at_least);
}

WW_PROGRAM(WW_ENTRY(transfer), WW_ENTRY(wait_for_signal))
