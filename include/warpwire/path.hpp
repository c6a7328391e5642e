#pragma once

namespace warpwire {

/// How bytes get to a peer.
enum class Path {
  automatic,    ///< The direct path within a node, and else the network.
  direct,       ///< The caller's threads load and store.
  copy_engine,  ///< A DMA engine copies, and needs no SM. On the CPU another thread does.
  network,      ///< A network card copies, between nodes or within one.
};

}  // namespace warpwire
