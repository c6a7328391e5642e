#include "amd/pretended/address_space.hpp"

#include "amd/pretended/violation.hpp"
#include "base/system.hpp"

namespace warpwire::pretended {

AddressSpace AddressSpace::lock() {
  struct Tables {
    std::mutex mutex;
    Regions regions;
  };
  auto& tables = detail::immortal<Tables>();
  return {tables.mutex, tables.regions};
}

void AddressSpace::add(Region region) {
  require(find(region.start, region.bytes) == nullptr, "some of the {} bytes at {:#x} are mapped already", region.bytes,
          region.start);
  const std::uint64_t start = region.start;
  regions_.emplace(start, std::move(region));
}

Region& AddressSpace::exactly(Origin origin, std::uint64_t start) {
  const auto found = regions_.find(start);
  require(found != regions_.end() && found->second.origin == origin, "no mapping of this kind begins at {:#x}", start);
  return found->second;
}

void AddressSpace::remove(Origin origin, std::uint64_t start) {
  exactly(origin, start);
  regions_.erase(start);
}

Region* AddressSpace::find(std::uint64_t start, std::uint64_t bytes) {
  const auto after = regions_.lower_bound(start + bytes);
  if (after == regions_.begin()) return nullptr;
  Region& last = std::prev(after)->second;
  return last.start + last.bytes > start ? &last : nullptr;
}

const Region& AddressSpace::touch(int gpu, std::uint64_t start, std::uint64_t bytes) {
  const Region* region = find(start);
  require(region != nullptr && start + bytes <= region->start + region->bytes,
          "GPU {} touches {} bytes at {:#x}, which no one mapping holds", gpu, bytes, start);
  require(region->reachable_from[gpu], "GPU {} touches {:#x}, which is mapped for other GPUs only", gpu, start);
  return *region;
}

}  // namespace warpwire::pretended
