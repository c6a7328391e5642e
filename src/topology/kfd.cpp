#include "topology/kfd.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "topology/pci_tree.hpp"

namespace warpwire::detail {
namespace {

namespace fs = std::filesystem;

constexpr int kXgmiLinkType = 11;
constexpr std::uint64_t kNoPeerDmaFlag = 1 << 4;

template <class Number>
std::optional<Number> whole_decimal(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end() || text.starts_with('-')) return std::nullopt;
  return number;
}

/// A file with a key and a decimal number on each line.
class KfdProperties {
 public:
  explicit KfdProperties(const fs::path& folder) {
    std::ifstream file(folder / "properties");
    for (std::string line; std::getline(file, line);) {
      std::string key;
      std::string value;
      std::istringstream(line) >> key >> value;
      values_[key] = value;
    }
  }

  /// Nothing if the key is missing, or if its value is not a Number.
  template <class Number = int>
  std::optional<Number> get(const std::string& key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : whole_decimal<Number>(found->second);
  }

 private:
  std::map<std::string, std::string> values_;
};

std::map<int, fs::path> numbered_folders(const fs::path& parent) {
  std::map<int, fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator entry(parent, error), end; !error && entry != end; entry.increment(error)) {
    if (const auto number = whole_decimal<int>(entry->path().filename().string())) folders[*number] = *entry;
  }
  return folders;
}

std::map<int, fs::path> kfd_node_folders(const fs::path& sysfs) {
  // A copy from another machine often holds only the end of the path.
  for (const char* below : {"class/kfd/kfd/topology/nodes", "topology/nodes", "nodes"}) {
    if (auto folders = numbered_folders(sysfs / below); !folders.empty()) return folders;
  }
  return {};
}

void read_kfd_links(const fs::path& parent, KfdGpu& gpu) {
  for (const auto& [number, folder] : numbered_folders(parent)) {
    const KfdProperties link(folder);
    const auto to = link.get("node_to");
    if (!to || gpu.link_to(*to) != nullptr) continue;
    gpu.links.push_back({.to = *to,
                         .xgmi = link.get("type") == kXgmiLinkType,
                         .weight = link.get("weight").value_or(0),
                         .peer_dma = (link.get<std::uint64_t>("flags").value_or(0) & kNoPeerDmaFlag) == 0,
                         .engines = link.get<std::uint64_t>("recommended_sdma_engine_id_mask").value_or(0)});
  }
}

/// 90010 is gfx90a: two decimal digits each for the minor version and the stepping, which the name has in hexadecimal.
std::string gfx_name(int version) {
  return version == 0 ? "" : fmt::format("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100);
}

KfdGpu read_kfd_gpu(const fs::path& folder, const KfdProperties& node, unsigned location) {
  KfdGpu gpu{};
  gpu.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.{:x}", node.get<unsigned>("domain").value_or(0), location >> 8,
                                (location >> 3) & 31, location & 7);
  gpu.arch = gfx_name(node.get("gfx_target_version").value_or(0));
  gpu.hive = node.get<std::uint64_t>("hive_id").value_or(0);
  gpu.general_engines = node.get<std::uint8_t>("num_sdma_engines").value_or(0);
  gpu.xgmi_engines = node.get<std::uint8_t>("num_sdma_xgmi_engines").value_or(0);
  read_kfd_links(folder / "io_links", gpu);
  read_kfd_links(folder / "p2p_links", gpu);
  return gpu;
}

/// The addresses of a package's partitions differ in the last digit alone.
void number_partitions(std::vector<KfdGpu>& gpus) {
  for (KfdGpu& gpu : gpus) {
    const std::string package = gpu.pci_address.substr(0, gpu.pci_address.size() - 1);
    gpu.partitions = 1;
    for (const KfdGpu& other : gpus) {
      if (!other.pci_address.starts_with(package) || other.pci_address == gpu.pci_address) continue;
      ++gpu.partitions;
      if (other.pci_address < gpu.pci_address) ++gpu.partition;
    }
  }
}

std::uint64_t engines_below(int id) { return id >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << id) - 1; }

std::uint64_t fitting_engines(const KfdGpu& gpu, const KfdLink* link) {
  const std::uint64_t all = engines_below(gpu.general_engines + gpu.xgmi_engines);
  const std::uint64_t general = engines_below(gpu.general_engines);
  if (link != nullptr && (link->engines & all) != 0) return link->engines & all;
  // The rule by which newer drivers fill the mask.
  const std::uint64_t of_its_kind = link != nullptr && link->xgmi ? all & ~general : general;
  return of_its_kind != 0 ? of_its_kind : all;
}

}  // namespace

const KfdLink* KfdGpu::link_to(int other_node) const {
  const auto found = std::ranges::find(links, other_node, &KfdLink::to);
  return found == links.end() ? nullptr : &*found;
}

KfdTopology KfdTopology::read(const std::string& sysfs) {
  KfdTopology topology;
  for (const auto& [number, folder] : kfd_node_folders(sysfs)) {
    const KfdProperties node(folder);
    const auto simds = node.get("simd_count");
    if (!simds && !node.get("cpu_cores_count")) {
      topology.unreadable_nodes.push_back(number);
      continue;
    }
    const int place = topology.readable_nodes++;
    const auto location = node.get<std::uint16_t>("location_id");
    if (simds.value_or(0) == 0) continue;
    if (!location) {
      topology.unreadable_nodes.push_back(number);
      continue;
    }
    KfdGpu& gpu = topology.gpus.emplace_back(read_kfd_gpu(folder, node, *location));
    gpu.node = number;
    gpu.place = place;
  }
  number_partitions(topology.gpus);
  return topology;
}

const KfdGpu* KfdTopology::at(const std::string& pci_address) const {
  const auto found = std::ranges::find(gpus, as_in_sysfs(pci_address), &KfdGpu::pci_address);
  return found == gpus.end() ? nullptr : &*found;
}

std::optional<EngineChoice> choose_engine(const KfdGpu& gpu, int to_node, int queue) {
  std::uint64_t engines = fitting_engines(gpu, gpu.link_to(to_node));
  if (engines == 0) return std::nullopt;
  const auto earlier_peers = std::ranges::count_if(
      gpu.links, [&](const KfdLink& link) { return link.to < to_node && fitting_engines(gpu, &link) == engines; });
  for (auto turn = (earlier_peers + queue) % std::popcount(engines); turn > 0; --turn) engines &= engines - 1;
  const int id = std::countr_zero(engines);
  return EngineChoice{id, id >= gpu.general_engines};
}

}  // namespace warpwire::detail
