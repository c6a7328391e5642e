#include "backend/hip/engine_rings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "backend/hip/hsakmt.hpp"
#include "backend/hip/identity.hpp"
#include "base/arithmetic.hpp"

namespace warpwire::detail::hip {
namespace {

struct RingKey {
  int from_node;
  int to_node;
  int index;

  auto operator<=>(const RingKey&) const = default;
};

struct OwnedRing {
  std::unique_ptr<hsakmt::SdmaQueue> queue;
  std::shared_ptr<AddressRange> memory;  ///< It holds the counts.
  EngineCounts* counts;
};

using RingsByKey = std::map<RingKey, OwnedRing>;

struct ProcessRings {
  std::mutex mutex;
  RingsByKey by_key;
};

void add_queues(const BackendChoice& choice, int own_node, RingsByKey& rings) {
  const KfdTopology topology = KfdTopology::read(choice.sysfs);
  const auto gpu = std::ranges::find(topology.gpus, own_node, &KfdGpu::node);
  if (gpu == topology.gpus.end()) throw Unsupported(fmt::format("KFD node {} can no longer be read.", own_node));
  for (auto& [key, ring] : rings)
    ring.queue = std::make_unique<hsakmt::SdmaQueue>(topology, *gpu, key.to_node, key.index, choice.engine_ring_bytes);
}

/// In uncached memory, as kernels poll what the engine writes. A queue need not start at position 0.
void add_counts(Backend& backend, RingsByKey& rings) {
  const Allocation allocation =
      backend.allocate(round_up(rings.size() * sizeof(EngineCounts), backend.device().granularity));
  const std::shared_ptr<AddressRange> memory = backend.reserve(allocation.bytes);
  memory->map_own(0, allocation);
  std::vector<EngineCounts> counts;
  for (auto& [key, ring] : rings) {
    const std::uint64_t start = *ring.queue->ring().write_pointer;
    ring.memory = memory;
    ring.counts = reinterpret_cast<EngineCounts*>(memory->base()) + counts.size();
    counts.push_back({.reserved = start, .known_read = start, .published = start, .marks = 0, .done = 0});
  }
  backend.upload(memory->base(), std::as_bytes(std::span(counts)));
}

}  // namespace

std::vector<EngineRing> rings_from(Backend& backend, const BackendChoice& choice,
                                   std::span<const std::string> destinations) {
  const int own_node = node_of(backend.device().identity);
  std::vector<RingKey> keys;
  for (const std::string& destination : destinations) {
    for (int index = 0; index < kRingsPerLink; ++index) keys.push_back({own_node, node_of(destination), index});
  }

  auto& all = immortal<ProcessRings>();
  const std::lock_guard lock(all.mutex);
  RingsByKey missing;
  for (const RingKey& key : keys) {
    if (!all.by_key.contains(key)) missing.try_emplace(key);
  }
  if (!missing.empty()) {
    add_queues(choice, own_node, missing);
    add_counts(backend, missing);
    all.by_key.merge(missing);
  }

  std::vector<EngineRing> rings;
  for (const RingKey& key : keys) {
    const OwnedRing& owned = all.by_key.at(key);
    rings.emplace_back(owned.queue->ring()).counts = owned.counts;
  }
  return rings;
}

}  // namespace warpwire::detail::hip
