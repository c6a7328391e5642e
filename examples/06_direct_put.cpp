// A channel. Each block puts its part of a message to the next rank, with a signal, and the host waits for them all.
//
//   warpwire run -n 4 -- 06_direct_put
#include <cstdio>
#include <vector>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr int kBlocks = 4;
constexpr std::size_t kPart = 2500;
constexpr std::size_t kBytes = kBlocks * kPart;

WW_KERNEL void send(ww::DeviceComm comm, ww::DeviceWindow outbox, ww::DeviceWindow inbox) {
  const ww::Block block;
  const ww::Channel channel = comm.channel((comm.rank() + 1) % comm.size(), ww::Path::direct);
  const std::size_t start = block.index() * kPart;
  channel.put(block, inbox.slice(start, kPart), outbox.slice(start, kPart), ww::Signal{0});
}

std::vector<char> message_of(int rank) {
  std::vector<char> message(kBytes);
  for (std::size_t i = 0; i < kBytes; ++i) message[i] = static_cast<char>(1 + (i + rank) % 101);
  return message;
}

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, send);
  const ww::Window outbox = comm.allocate(kBytes);
  const ww::Window inbox = comm.allocate(kBytes);
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  comm.copy(outbox.view().data(), message_of(comm.rank()).data(), kBytes);

  launch({.blocks = kBlocks, .warps = 4}, comm.handle(), outbox.handle(), inbox.handle());
  comm.wait_signal(previous, 0, kBlocks);

  std::vector<char> received(kBytes);
  comm.copy(received.data(), inbox.view().data(), kBytes);
  const bool right = received == message_of(previous);
  std::printf("rank %d on %s: %s\n", comm.rank(), comm.backend().c_str(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
