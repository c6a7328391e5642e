// A kernel's side of the proxy.
#pragma once

#include <type_traits>

#include "warpwire/device/groups.hpp"
#include "warpwire/device/wait.hpp"
#include "warpwire/device/window.hpp"

namespace warpwire {
inline namespace WW_TARGET {
namespace posting {

/// A transfer's addresses on this node.
struct Ends {
  std::byte* to;
  const std::byte* from;
};

struct Backlog {
  std::uint64_t end;  ///< What to `await`, for all that the queue has had so far.
  bool needs_commit;
};

/// One queue to one peer. All of a rank's queues share one ring, and each has its own count of what is done.
class ProxyQueue {
 public:
  WW_DEVICE ProxyQueue(const detail::CommHandle& comm, int peer, int queue) : comm_(comm), peer_(peer), queue_(queue) {}

  /// Posts in the calling thread, if `wanted`, after all that it has done or synced with. With `Lanes` the whole
  /// warp calls it. A full ring makes it wait.
  template <class Group>
  WW_DEVICE bool post(Group group, bool wanted, const detail::Request& request) const {
    const std::uint64_t position = reserve(group, wanted);
    if (!wanted) return true;
    if (!await_room(position)) return false;
    if (is_network() && request.local_slot != detail::kNoSlot) point_to_host(request.local_slot);
    const detail::RingEntry entry = detail::RingEntry::of(request);
    const std::uint64_t lap = detail::RingEntry::lap_of(position, comm_.ring_depth);
    std::uint64_t* words = comm_.status->ring.entries[position & (comm_.ring_depth - 1)].words;
    // Release: pairs with the acquire in RingReader::peek(), so the engine reads the source after it was written.
    target::store_four_release(
        words, {entry.words[0] | lap, entry.words[1] | lap, entry.words[2] | lap, entry.words[3] | lap});
    target::raise_relaxed<Scope::device>(word(layout().posted(peer_, queue_)), 2 * (position + 1) + request.deferred);
    return true;
  }

  WW_DEVICE Backlog backlog() const {
    const std::uint64_t posted = target::load_relaxed<Scope::device>(word(layout().posted(peer_, queue_)));
    return {posted / 2, posted % 2 != 0};
  }

  /// Waits until the queue's entries before that position are done.
  WW_DEVICE bool await(std::uint64_t end) const {
    std::uint64_t seen = 0;
    return waiting::until_at_least<0>(comm_, done(), end, comm_.control.rank, {"flush, waiting for the proxy"}, seen);
  }

 private:
  WW_DEVICE bool is_network() const { return queue_ >= kQueues; }
  WW_DEVICE detail::ControlLayout layout() const { return {static_cast<std::size_t>(comm_.control.ranks)}; }
  WW_DEVICE std::uint64_t* word(std::size_t offset) const {
    return DeviceWindow(comm_.control).local<std::uint64_t>(offset);
  }
  WW_DEVICE const std::uint64_t* done() const {
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): a bad peer has no backlog to wait for.
    return is_network() ? &comm_.status->network.done[peer_][queue_ - kQueues] : word(layout().done(peer_, queue_));
  }
  WW_DEVICE std::uint64_t take(std::uint64_t count) const {
    return target::fetch_add_relaxed<Scope::device>(word(detail::ControlLayout::kRingHead), count);
  }

  /// So only the readers of such a slot pay for a trip across the bus.
  WW_DEVICE void point_to_host(int slot) const {
    target::store_relaxed<Scope::device>(
        word(layout().signal(comm_.control.rank, slot, detail::ControlLayout::kOnHost)),
        reinterpret_cast<std::uint64_t>(&comm_.status->network.local_signals[slot]));
  }

  template <class Group>
  WW_DEVICE std::uint64_t reserve(Group /*group*/, bool wanted) const {
    if constexpr (std::is_same_v<Group, Lanes>) {
      const Warp warp;
      const Warp::Tally tally = warp.tally(wanted);
      const std::uint64_t first = warp.rank() == 0 && tally.total != 0 ? take(tally.total) : 0;
      return warp.broadcast(first) + tally.before;
    } else {
      return wanted ? take(1) : 0;
    }
  }

  /// The proxy's count is in host memory, so it is read only when the copy on the device shows no room.
  WW_DEVICE bool await_room(std::uint64_t position) const {
    std::uint64_t* known = word(detail::ControlLayout::kRingConsumed);
    // Acquire: pairs with the release below, and through it with the proxy's, after it has read the old entry.
    if (position < target::load_acquire<Scope::device>(known) + comm_.ring_depth) return true;
    std::uint64_t seen = 0;
    if (!waiting::until_at_least<0>(comm_, &comm_.status->ring.consumed, position + 1 - comm_.ring_depth,
                                    comm_.control.rank, {"post, waiting for the proxy"}, seen)) {
      return false;
    }
    // Another thread may store an older count over it, which is still true.
    target::store_release<Scope::device>(known, seen);
    return true;
  }

  const detail::CommHandle& comm_;
  int peer_;
  int queue_;
};

}  // namespace posting
}  // namespace WW_TARGET
}  // namespace warpwire
