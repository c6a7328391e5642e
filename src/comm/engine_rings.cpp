#include "comm/engine_rings.hpp"

#include <atomic>

namespace warpwire::detail {

EngineRings::EngineRings(Backend& backend, const Membership& membership, const HostStatus& status,
                         HostStatus* device_status)
    : status_(status) {
  const std::vector<int>& locals = membership.team(Team::local);
  std::vector<std::string> destinations;
  destinations.reserve(locals.size());
  for (const int rank : locals) destinations.push_back(membership.members[rank].device);
  rings_ = backend.open_engine_rings(destinations);
  if (rings_.empty()) return;
  std::vector<EngineRing> by_rank(membership.members.size() * kRingsPerLink);
  for (std::size_t i = 0; i < rings_.size(); ++i) {
    rings_[i].posted = device_status->engine_posted + i;
    by_rank[static_cast<std::size_t>(locals[i / kRingsPerLink]) * kRingsPerLink + i % kRingsPerLink] = rings_[i];
  }
  const auto bytes = std::as_bytes(std::span(by_rank));
  table_ = backend.allocate_private(bytes.size(), backend.stream());
  backend.upload(table_.get(), bytes);
}

// A commit ends in a mark, which the engine takes only once the copies before it are done.
bool EngineRings::idle() const noexcept {
  const auto load = [](const std::uint64_t& word) {
    return std::atomic_ref(const_cast<std::uint64_t&>(word)).load(std::memory_order_acquire);
  };
  for (std::size_t i = 0; i < rings_.size(); ++i) {
    if (load(*rings_[i].read_pointer) < load(status_.engine_posted[i])) return false;
  }
  return true;
}

}  // namespace warpwire::detail
