#include <fmt/format.h>

#include <filesystem>
#include <fstream>

#include "amd/pretended/machine.hpp"

namespace warpwire::pretended {
namespace {

namespace fs = std::filesystem;

constexpr int kPcieLink = 2;
constexpr int kXgmiLink = 11;
constexpr int kGpusPerCpu = kGpus / kCpuNodes;

void write_file(const fs::path& file, const std::string& text) {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << text;
}

void write_link(const fs::path& node, int index, int type, int to_node, int engine_mask) {
  write_file(node / "io_links" / std::to_string(index) / "properties",
             fmt::format("type {}\nnode_from {}\nnode_to {}\nweight {}\nrecommended_sdma_engine_id_mask {}\nflags 1\n",
                         type, node.filename().string(), to_node, type == kXgmiLink ? 15 : 20, engine_mask));
}

/// "gfx90a" is 90010.
int target_version(const std::string& arch) {
  const auto digit = [&](std::size_t from_end) { return std::stoi(arch.substr(arch.size() - from_end, 1), {}, 16); };
  return std::stoi(arch.substr(3, arch.size() - 5)) * 10000 + digit(2) * 100 + digit(1);
}

void write_cpu(const fs::path& node, int cpu) {
  write_file(node / "gpu_id", "0\n");
  write_file(node / "properties",
             fmt::format("cpu_cores_count 48\nsimd_count 0\nio_links_count {}\np2p_links_count 0\n", kGpusPerCpu));
  for (int link = 0; link < kGpusPerCpu; ++link)
    write_link(node, link, kPcieLink, kCpuNodes + cpu * kGpusPerCpu + link, 0);
}

void write_gpu(const Machine& described, const fs::path& node, int gpu) {
  write_file(node / "gpu_id", fmt::format("{}\n", 40000 + 1111 * gpu));
  write_file(node / "properties",
             fmt::format("cpu_cores_count 0\nsimd_count 1216\nio_links_count {}\np2p_links_count 0\n"
                         "wave_front_size {}\ngfx_target_version {}\nvendor_id 4098\ndevice_id 29857\n"
                         "location_id {}\ndomain {}\nhive_id 12345678901234567890\nunique_id {}\nnum_sdma_engines {}\n"
                         "num_sdma_xgmi_engines {}\nnum_sdma_queues_per_engine {}\nnum_xcc 8\n",
                         kGpus, described.wave_size(), target_version(described.arch), pci_bus_of(gpu) << 8,
                         pci_domain_of(gpu), 7000 + gpu, kGeneralEngines, kXgmiEngines, kQueuesPerEngine));
  int links = 0;
  write_link(node, links++, kPcieLink, gpu / kGpusPerCpu, (1 << kGeneralEngines) - 1);
  for (int peer = 0; peer < kGpus; ++peer) {
    const int engine = described.sysfs_swaps_engines ? recommended_engine(peer, gpu) : recommended_engine(gpu, peer);
    if (peer != gpu) write_link(node, links++, kXgmiLink, kCpuNodes + peer, 1 << engine);
  }
}

/// A hidden GPU's files can be opened and not read. So can a folder, even by root.
void write_hidden_gpu(const fs::path& node) {
  for (const char* file : {"gpu_id", "properties"}) fs::create_directories(node / file);
}

}  // namespace

void write_sysfs(const Machine& described, const std::string& root) {
  const fs::path nodes = fs::path(root) / "class/kfd/kfd/topology/nodes";
  for (int cpu = 0; cpu < kCpuNodes; ++cpu) write_cpu(nodes / std::to_string(cpu), cpu);
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    const fs::path node = nodes / std::to_string(kCpuNodes + gpu);
    described.hidden_gpus.contains(gpu) ? write_hidden_gpu(node) : write_gpu(described, node, gpu);
  }
}

}  // namespace warpwire::pretended
