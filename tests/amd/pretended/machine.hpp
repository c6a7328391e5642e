// A pretended host with 8 AMD GPUs in one hive. Its HIP runtime, its hsakmt and its sysfs tree all describe this.
//
// A `gpu` is a number in KFD's order, which is the same in every process. It is never a HIP ordinal.
#pragma once

#include <array>
#include <atomic>
#include <set>
#include <string>
#include <vector>

#include "warpwire/detail/kernel.hpp"

namespace warpwire::pretended {

inline constexpr int kGpus = 8;
inline constexpr int kCpuNodes = 2;
inline constexpr int kGeneralEngines = 2;
inline constexpr int kXgmiEngines = 14;
inline constexpr int kQueuesPerEngine = 8;
/// The GPUs as HIP lists them.
inline constexpr std::array<int, kGpus> kHipOrder{3, 0, 6, 1, 7, 2, 5, 4};

/// Each of a GPU's links has an engine of its own, and no link has the same in both directions.
constexpr int recommended_engine(int from_gpu, int to_gpu) {
  return kGeneralEngines + (4 * from_gpu + 3 * to_gpu) % kXgmiEngines;
}

constexpr int pci_domain_of(int gpu) { return gpu / 4; }
constexpr int pci_bus_of(int gpu) { return 0x1b + 0x40 * (gpu % 4); }

struct Machine {
  std::string arch = "gfx942";
  /// As by a container: sysfs cannot be read for them, and neither HIP nor hsakmt counts them.
  std::set<int> hidden_gpus{};
  int hip_minor = -1;  ///< Or that of the headers.
  int kfd_minor = 17;
  /// How many queues the process gets before creation fails.
  int most_queues = kGpus * (kGeneralEngines + kXgmiEngines) * kQueuesPerEngine;
  /// Sysfs gives each link the engine of the opposite one, which leads the library astray.
  bool sysfs_swaps_engines = false;
  /// What runs in place of the code objects' kernels of the same names.
  std::vector<detail::KernelTable> kernels{};

  int wave_size() const { return arch == "gfx1250" ? 32 : 64; }
  std::size_t shared_bytes() const { return (arch == "gfx1250" ? 320 : (arch == "gfx950" ? 160 : 64)) << 10; }
};

/// Set it before the process first uses HIP.
Machine& machine();

/// Writes a machine's KFD topology under `root`, which stands for /sys.
void write_sysfs(const Machine& described, const std::string& root);

/// Of this process.
struct CallCounts {
  std::atomic<int> address_reservations;
  std::atomic<int> address_frees;
  std::atomic<int> live_mappings;
  std::atomic<int> stream_writes;  ///< Only the proxy makes them.
};

CallCounts& call_counts();

}  // namespace warpwire::pretended
