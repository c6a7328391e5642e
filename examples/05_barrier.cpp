// A barrier inside a kernel. In each round every rank writes a number, and then reads all the others'.
//
//   warpwire run -n 4 -- 05_barrier
#include <cstdio>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr int kRounds = 10;

WW_KERNEL void take_turns(ww::DeviceComm comm, ww::DeviceWindow window, int* total) {
  const ww::Warp warp;
  for (int round = 1; round <= kRounds; ++round) {
    if (warp.rank() == 0) *window.local<int>() = round;
    if (!comm.barrier(warp)) return;
    if (warp.rank() == 0) {
      for (int peer = 0; peer < comm.size(); ++peer) *total += *window.peer<int>(peer);
    }
    // This one keeps the next number from replacing one that a peer is still reading.
    if (!comm.barrier(warp)) return;
  }
}

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, take_turns);
  const ww::Window window = comm.allocate(sizeof(int));
  const ww::View result = comm.allocate_local(sizeof(int));

  launch({}, comm.handle(), window.handle(), result.data<int>());

  int total = 0;
  comm.copy(&total, result.data(), sizeof total);
  const bool right = total == comm.size() * kRounds * (kRounds + 1) / 2;
  std::printf("rank %d on %s: %s\n", comm.rank(), comm.backend().c_str(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
