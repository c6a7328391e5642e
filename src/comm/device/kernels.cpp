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

WW_PROGRAM_KERNEL void transfer_by_network(detail::NetworkArguments arguments) {
  const DeviceComm comm(arguments.comm);
  const Thread thread;
  if (Block{}.rank() != 0 || comm.failed()) return;
  const Channel channel = comm.channel(arguments.peer, Path::network);
  const Slice remote = DeviceWindow(arguments.remote).slice(arguments.remote_offset, arguments.bytes);
  const Slice local = DeviceWindow(arguments.local).slice(arguments.local_offset, arguments.bytes);
  if (arguments.gets ? channel.get(thread, local, remote) : channel.put(thread, remote, local, Signal{arguments.slot}))
    channel.flush(thread);
}

WW_PROGRAM_KERNEL void wait_for_signal(detail::WaitArguments arguments) {
  DeviceComm(arguments.comm).wait_signal(Block{}, arguments.source, {arguments.slot}, arguments.at_least);
}

WW_PROGRAM(WW_ENTRY(transfer), WW_ENTRY(transfer_by_network), WW_ENTRY(wait_for_signal))
