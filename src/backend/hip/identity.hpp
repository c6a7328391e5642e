// An AMD GPU's hardware identity. It holds the KFD node, so that a peer can be named even where it is hidden.
#pragma once

#include <string>

#include "topology/kfd.hpp"

namespace warpwire::detail::hip {

inline std::string identity_of(const KfdGpu& gpu) { return gpu.pci_address + "/node" + std::to_string(gpu.node); }

inline int node_of(const std::string& identity) { return std::stoi(identity.substr(identity.rfind('e') + 1)); }

}  // namespace warpwire::detail::hip
