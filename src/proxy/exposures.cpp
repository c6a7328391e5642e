#include "proxy/exposures.hpp"

#include "comm/window_memory.hpp"

namespace warpwire::detail {

std::shared_ptr<const Region> Exposures::region_of(const WindowMemory& window, Transport& transport) {
  struct Held {
    std::shared_ptr<const void> mapping;
    std::unique_ptr<Region> region;
  };
  {
    const std::lock_guard lock(mutex_);
    if (const auto& known = entries_[window.serial].region) return known;
  }
  // It can take long, and the control thread must not wait for that.
  const auto held = std::make_shared<Held>(Held{window.own, transport.expose(window.local(), window.handle.nbytes)});
  const std::lock_guard lock(mutex_);
  auto& region = entries_[window.serial].region;
  if (!region) region = {held, held->region.get()};
  return region;
}

void Exposures::lend(std::uint64_t window, int peer) {
  const std::lock_guard lock(mutex_);
  entries_[window].lent_to.insert(peer);
}

void Exposures::borrow(std::uint64_t window, int peer) {
  const std::lock_guard lock(mutex_);
  entries_[window].borrowed_from.insert(peer);
}

void Exposures::forget(std::uint64_t window) noexcept {
  {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(window);
    if (found == entries_.end()) return;
    for (const int peer : found->second.borrowed_from) release_(peer, window);
    found->second.forgotten = true;
  }
  collect();
}

void Exposures::take_back(std::optional<std::uint64_t> window, int peer) {
  const std::lock_guard lock(mutex_);
  for (auto& [serial, entry] : entries_) {
    if (!window || serial == *window) entry.lent_to.erase(peer);
  }
}

void Exposures::collect() {
  std::vector<std::shared_ptr<const Region>> freed;  // After the lock.
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const auto& entry) {
    const bool unused = entry.second.forgotten && entry.second.lent_to.empty();
    if (unused) freed.push_back(entry.second.region);
    return unused;
  });
}

void Exposures::close() noexcept {
  std::map<std::uint64_t, Entry> freed;
  const std::lock_guard lock(mutex_);
  freed.swap(entries_);
}

}  // namespace warpwire::detail
