// How many requests a second the ring takes from a kernel. They are puts of no bytes, so nothing else is timed, and
// each adds to a signal, so all are seen to arrive. A plain compiler builds it for the CPU, and nvcc for the GPU.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

WW_KERNEL void flood(ww::DeviceComm comm, ww::DeviceWindow window, int rounds, std::uint64_t* count) {
  const ww::Channel channel = comm.channel(0, ww::Path::copy_engine);
  for (int round = 0; round < rounds; ++round)
    channel.put(ww::Lanes{}, window.slice(0, 0), window.slice(0, 0), {.local_signal = {0}, .deferred = true});
  if (channel.flush(ww::Block{}) && ww::Block{}.rank() == 0) *count = comm.read_signal(0, {0});
}

int main() try {
  constexpr int kRequests = 1 << 21;
  constexpr int kRepeats = 5;
  ww::Communicator comm(ww::unique_id({.interface = "lo"}), 0, 1, {.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, flood);
  const ww::Window window = comm.allocate(8);
  auto* counted = window.view().data<std::uint64_t>();
  const bool on_cpu = comm.backend() == "cpu";
  std::uint64_t posted = 0;
  for (int warps = 1; warps <= (on_cpu ? 1 : 16); warps *= 4) {
    const int threads = on_cpu ? 1 : 32 * warps;
    std::vector<double> rates;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto start = std::chrono::steady_clock::now();
      launch({.warps = warps}, comm.handle(), window.handle(), kRequests / threads, counted);
      comm.synchronize();
      rates.push_back(kRequests /
                      std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
      std::uint64_t count = 0;
      comm.copy(&count, counted, sizeof count);
      posted += kRequests;
      if (count != posted) throw ww::Error("Some requests did not arrive.");
    }
    std::sort(rates.begin(), rates.end());
    std::printf("%d %s threads: %.1f million requests a second\n", threads, ww::kTargetBackend, rates[kRepeats / 2]);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
