// An all-gather on the copy engines. One thread posts the copies, and the rest of the GPU is free while they run.
//
//   warpwire run -n 4 -- 08_all_gather
#include <cstdio>
#include <vector>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr std::size_t kBytes = 1 << 20;  // From each rank.

WW_KERNEL void gather(ww::DeviceComm comm, ww::DeviceWindow window) {
  if (ww::Block{}.rank() != 0) return;
  const ww::Thread thread;
  const ww::Slice mine = window.slice(comm.rank() * kBytes, kBytes);
  // Each rank starts with its own neighbour, so that they do not all write to the same GPU at once.
  for (int step = 1; step < comm.size(); ++step) {
    comm.channel((comm.rank() + step) % comm.size(), ww::Path::copy_engine).put(thread, mine, mine, ww::Signal{0});
  }
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer != comm.rank() && !comm.wait_signal(thread, peer, ww::Signal{0}, 1)) return;
  }
}

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, gather);
  const ww::Window window = comm.allocate(comm.size() * kBytes);
  std::vector<char> expected(window.nbytes());
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = static_cast<char>(1 + i % 113);
  comm.copy(window.view().data() + comm.rank() * kBytes, &expected[comm.rank() * kBytes], kBytes);

  launch({}, comm.handle(), window.handle());
  comm.synchronize();

  std::vector<char> gathered(window.nbytes());
  comm.copy(gathered.data(), window.view().data(), window.nbytes());
  const bool right = gathered == expected;
  std::printf("rank %d on %s: %s\n", comm.rank(), comm.backend().c_str(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
