// A kernel of your own. Each rank stores numbers into the next one's window and signals, then waits for its own.
// nvcc compiles this file for the GPU, and a plain C++ compiler for the CPU backend.
//
//   warpwire run -n 4 -- 02_signals
#include <cstdio>
#include <vector>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr int kCount = 1000;

WW_KERNEL void pass_round(ww::DeviceComm comm, ww::DeviceWindow window) {
  const ww::Block block;
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();

  ww::for_each(block, kCount, [&](int i) { window.peer<int>(next)[i] = comm.rank() * kCount + i; });
  comm.signal(block, next, ww::Signal{0});

  // A wait that fails has recorded why, and the host will throw it.
  if (!comm.wait_signal(block, previous, ww::Signal{0}, 1)) return;
  ww::for_each(block, kCount, [&](int i) { window.local<int>()[i] *= 2; });
}

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, pass_round);
  const ww::Window window = comm.allocate(kCount * sizeof(int));

  launch({.warps = 4}, comm.handle(), window.handle());

  std::vector<int> values(kCount);
  comm.copy(values.data(), window.view().data(), window.nbytes());
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  bool right = true;
  for (int i = 0; i < kCount; ++i) right = right && values[i] == 2 * (previous * kCount + i);
  std::printf("rank %d on %s got rank %d's numbers: %s\n", comm.rank(), comm.backend().c_str(), previous,
              right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
