// SDMA queues, made through hsakmt, which is loaded at run time.
#pragma once

#include "backend/hip/hsakmt_abi.hpp"
#include "topology/kfd.hpp"
#include "warpwire/detail/engine_ring.hpp"

namespace warpwire::detail::hsakmt {

/// A queue and its ring, from a GPU to a node. Any failure is an Unsupported that says why.
class SdmaQueue {
 public:
  /// `index` tells the queues of one link apart.
  SdmaQueue(const KfdTopology& topology, const KfdGpu& gpu, int to_node, int index, std::uint64_t ring_bytes);
  SdmaQueue(const SdmaQueue&) = delete;
  SdmaQueue& operator=(const SdmaQueue&) = delete;
  ~SdmaQueue() { release(); }

  /// With no counts.
  EngineRing ring() const;

 private:
  void release() noexcept;

  std::uint64_t ring_bytes_;
  void* ring_ = nullptr;
  bool is_mapped_ = false;
  std::optional<Queue> queue_;
};

}  // namespace warpwire::detail::hsakmt
