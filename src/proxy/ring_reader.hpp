#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "warpwire/detail/ring.hpp"

namespace warpwire::detail {

/// When nothing has come for so long, deferred posts start by themselves.
inline constexpr std::chrono::microseconds kSettleAfter{200};

/// The host's end of the ring. One thread pops; any may peek.
class RingReader {
 public:
  RingReader(Ring& ring, std::uint32_t depth) : ring_(ring), depth_(depth) {}

  std::uint64_t position() const { return std::atomic_ref(ring_.consumed).load(std::memory_order_acquire); }

  /// The next request, if all of it has been written.
  std::optional<Request> peek() const {
    const std::uint64_t next = position();
    RingEntry entry{};
    for (int i = 0; i < RingEntry::kWords; ++i) {
      // Acquire: pairs with the release in ProxyQueue::post().
      const std::uint64_t word = std::atomic_ref(ring_.entries[next % depth_].words[i]).load(std::memory_order_acquire);
      if ((word & RingEntry::kLapBit) != RingEntry::lap_of(next, depth_)) return std::nullopt;
      entry.words[i] = word & ~RingEntry::kLapBit;
    }
    return entry.request();
  }

  // Release: pairs with the acquire in ProxyQueue::await_room(), after which the entry is written again.
  void pop() { std::atomic_ref(ring_.consumed).store(position() + 1, std::memory_order_release); }

 private:
  Ring& ring_;
  std::uint32_t depth_;
};

}  // namespace warpwire::detail
