// This host's network cards, and which of them each rank uses.
#pragma once

#include <string>
#include <vector>

namespace warpwire::detail {

struct Card {
  /// As UCX names it: "mlx5_0:1" or "eth0".
  std::string name;
  bool rdma;
  /// "0000:3b:00.0", or empty.
  std::string pci_address;
};

/// Active RDMA ports, then interfaces that are up; each sorted by name.
std::vector<Card> list_cards(const std::string& sysfs = "/sys");

struct CardRequest {
  /// What the user asked for, or empty. "mlx5_0" names each of its active ports. "eth1+eth2" is one candidate, whose
  /// cards a rank stripes over.
  std::vector<std::string> named;
  /// The rendezvous interface: the fallback where there is no RDMA card.
  std::string interface;
  /// All ranks are on this host, so with nothing named the answer is `interface`.
  bool stays_on_host;
  /// The PCI address of the GPU of each rank of this host, in rank order. Empty strings for CPU ranks.
  std::vector<std::string> gpus;
  /// This rank's place in `gpus`.
  int index;
};

/// The cards of one candidate: the nearest to this rank's GPU, with equally near ones shared evenly. The candidates are
/// those named, else all RDMA ports, else the interface. Ranks whose requests differ only in `index` work out the same
/// assignment.
///
/// Throws InvalidArgument for a name that is not in `cards`, and Unsupported if the choice needs hwloc and there is
/// none.
std::vector<Card> choose_cards(const std::vector<Card>& cards, const CardRequest& request);

}  // namespace warpwire::detail
