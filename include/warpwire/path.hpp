#pragma once

namespace warpwire {

/// How bytes get to a peer.
enum class Path {
  automatic,    ///< The direct path, where it reaches.
  direct,       ///< The caller's threads load and store.
  copy_engine,  ///< A DMA engine copies, and needs no SM. On the CPU another thread does.
  network,
};

}  // namespace warpwire
