// AMD GPUs, their links and their copy engines, as the kernel driver (KFD) shows them in sysfs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace warpwire::detail {

struct KfdLink {
  int to;  ///< A node.
  bool xgmi;
  int weight;
  bool peer_dma;
  std::uint64_t engines;  ///< A bit for each engine that the driver recommends, or 0 if it does not say.
};

/// A GPU, or one partition of one.
struct KfdGpu {
  int node;                 ///< Its folder's number, which is the same in every process.
  int place;                ///< Among the nodes that can be read, CPUs too. hsakmt numbers nodes so.
  std::string pci_address;  ///< "0000:3b:00.0". A partition's number stands in the last digit.
  std::string arch;         ///< "gfx942", or empty if the driver does not say.
  std::uint64_t hive;       ///< 0 for none.
  int partition;            ///< Among the `partitions` of its package that can be read.
  int partitions;
  int general_engines;  ///< Their ids come first.
  int xgmi_engines;
  std::vector<KfdLink> links;

  const KfdLink* link_to(int other_node) const;
};

struct KfdTopology {
  /// `sysfs` stands for /sys. Nodes that are missing or cannot be read are passed over. With no driver it is empty.
  static KfdTopology read(const std::string& sysfs);

  const KfdGpu* at(const std::string& pci_address) const;

  std::vector<KfdGpu> gpus;
  int readable_nodes = 0;
  std::vector<int> unreadable_nodes;  ///< Also GPUs that have no address, though `readable_nodes` counts those.
};

struct EngineChoice {
  int id;
  bool xgmi;
};

/// The SDMA engine for a GPU's `queue`-th queue to a node, which may be its own. It is the one that the link
/// recommends. Where there is a choice, peers and queues are spread over it. Nothing if the GPU has no engine.
std::optional<EngineChoice> choose_engine(const KfdGpu& gpu, int to_node, int queue);

}  // namespace warpwire::detail
