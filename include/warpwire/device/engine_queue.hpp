// A kernel's side of an AMD copy engine: it reserves room in the engine's ring, writes packets and rings the doorbell.
#pragma once

#include "warpwire/device/proxy_queue.hpp"
#include "warpwire/device/sdma_packets.hpp"

namespace warpwire {
inline namespace WW_TARGET {
namespace posting {

/// What one post has yet to put in the ring.
class EngineOrder {
 public:
  using Packets = sdma::Packets<target::kSdmaHasScopes>;

  EngineOrder() = default;
  WW_DEVICE EngineOrder(const detail::WindowHandle& control, const detail::Request& request, Ends ends)
      : ends_(ends),
        bytes_(request.bytes),
        value_(request.value),
        remote_counter_(counter(control, request.peer, request.remote_slot)),
        local_counter_(counter(control, control.rank, request.local_slot)),
        verb_(request.verb),
        deferred_(request.deferred),
        pending_(true) {}

  WW_DEVICE bool pending() const { return pending_; }
  /// Whether a mark must follow the next piece.
  WW_DEVICE bool commits() const { return is_last() && !deferred_; }

  /// Of the next piece. A long copy has several, and the signals go with the last.
  WW_DEVICE std::uint32_t words() const {
    const std::uint32_t of_data = stores() ? Packets::store_words(bytes_) : (bytes_ != 0 ? Packets::kCopyWords : 0);
    if (!is_last()) return of_data;
    return of_data + Packets::kAddWords * ((remote_counter_ != nullptr ? 1 : 0) + (local_counter_ != nullptr ? 1 : 0));
  }

  WW_DEVICE void write_piece(std::uint32_t* at) {
    pending_ = !is_last();
    const std::uint32_t bytes = pending_ ? sdma::kMostCopyBytes : static_cast<std::uint32_t>(bytes_);
    if (stores()) {
      at = Packets::store(at, ends_.to, value_, bytes);
    } else if (bytes != 0) {
      at = Packets::copy(at, ends_.to, ends_.from, bytes);
    }
    if (pending_) {
      ends_ = {ends_.to + bytes, ends_.from + bytes};
      bytes_ -= bytes;
      return;
    }
    if (remote_counter_ != nullptr) at = Packets::add(at, remote_counter_, verb_ == detail::Verb::signal ? value_ : 1);
    if (local_counter_ != nullptr) Packets::add(at, local_counter_, 1);
  }

 private:
  WW_DEVICE static const std::uint64_t* counter(const detail::WindowHandle& control, int owner, int slot) {
    if (slot == detail::kNoSlot) return nullptr;
    const detail::ControlLayout layout{static_cast<std::size_t>(control.ranks)};
    return DeviceWindow(control).peer<std::uint64_t>(owner,
                                                     layout.signal(control.rank, slot, detail::ControlLayout::kStored));
  }

  WW_DEVICE bool stores() const { return verb_ == detail::Verb::put_value; }
  WW_DEVICE bool is_last() const { return bytes_ <= sdma::kMostCopyBytes; }

  Ends ends_{};
  std::uint64_t bytes_ = 0;
  std::uint64_t value_ = 0;
  const std::uint64_t* remote_counter_ = nullptr;
  const std::uint64_t* local_counter_ = nullptr;
  detail::Verb verb_ = detail::Verb::commit;
  bool deferred_ = false;
  bool pending_ = false;
};

/// One queue to one peer, with the calls of ProxyQueue.
///
/// Other communicators share the ring, so one that fails must not leave a hole in it. Room is therefore taken only
/// once it is free, and from then on a producer waits for nothing but the producers before it.
class EngineQueue {
 public:
  WW_DEVICE EngineQueue(const detail::CommHandle& comm, int peer, int queue)
      : comm_(comm), index_(static_cast<std::uint32_t>(peer) * detail::kRingsPerLink + queue % detail::kRingsPerLink) {}

  template <class Group>
  WW_DEVICE bool post(Group /*group*/, EngineOrder order) const {
    if constexpr (std::is_same_v<Group, Lanes>) {
      return post_by_lanes(order);
    } else {
      if (!order.pending()) return true;
      bool ok = true;
      // Several lanes may be here, and one could not wait for another's turn in the ring.
      target::lane_by_lane([&] {
        WW_NO_UNROLL
        while (ok && order.pending()) {
          const Room room = reserve(order.words(), order.commits());
          if (room.taken) order.write_piece(word_at(room.first));
          ok = room.taken && publish(room);
        }
      });
      return ok;
    }
  }

  WW_DEVICE Backlog backlog() const {
    const std::uint64_t marks = target::load_relaxed<Scope::device>(&counts().marks);
    return {(marks + 1) / 2, marks % 2 != 0};
  }

  /// Waits until the engine has passed so many marks.
  WW_DEVICE bool await(std::uint64_t marks) const {
    std::uint64_t seen = 0;
    return wait(&counts().done, marks, "flush, waiting for the engine", seen);
  }

 private:
  using Packets = EngineOrder::Packets;
  static constexpr std::uint32_t kWordBytes = sizeof(std::uint32_t);

  /// Positions. The packets lie from `first`, which is `start` or else the ring's next beginning.
  struct Room {
    std::uint64_t start;
    std::uint64_t first;
    std::uint64_t end;
    bool marked;
    bool taken;
  };

  WW_DEVICE const detail::EngineRing& ring() const { return comm_.engine_rings[index_]; }
  WW_DEVICE detail::EngineCounts& counts() const { return *ring().counts; }
  WW_DEVICE std::uint32_t* word_at(std::uint64_t position) const {
    return ring().words + (position & (ring().bytes - 1)) / kWordBytes;
  }
  WW_DEVICE bool wait(const std::uint64_t* word, std::uint64_t least, const char* name, std::uint64_t& seen) const {
    return waiting::until_at_least<0>(comm_, word, least, comm_.control.rank, {name}, seen);
  }

  /// In each round, the lanes that have the same ring as the first one with work left take one room together.
  WW_DEVICE bool post_by_lanes(EngineOrder& order) const {
    const Warp warp;
    bool ok = true;
    WW_NO_UNROLL
    for (std::uint64_t left; (left = target::ballot(ok && order.pending())) != 0;) {
      const int leader = target::popcount(~left & (left - 1));
      const bool joins = warp.shuffle(index_, leader) == index_ && ok && order.pending();
      const std::uint32_t words = joins ? order.words() : 0;
      const std::uint32_t end = warp.running_sum(words);
      const std::uint32_t total = warp.shuffle(end, kWarpSize - 1);
      const bool marked = target::ballot(joins && order.commits()) != 0;
      const Room room = warp.rank() == leader ? reserve(total, marked) : Room{};
      // The ring is far smaller than 4 GiB, so the low half of a position finds its place.
      const std::uint32_t first = warp.shuffle(static_cast<std::uint32_t>(room.first), leader);
      const bool taken = target::ballot(room.taken) != 0;
      if (joins && taken) order.write_piece(word_at(first) + end - words);
      warp.sync();
      const bool published = target::ballot(room.taken && publish(room)) != 0;
      ok = ok && (published || !joins);
    }
    return ok;
  }

  /// No packet may cross the ring's end, so what is left before it is filled with packets that do nothing.
  WW_DEVICE Room reserve(std::uint32_t words, bool marked) const {
    const std::uint64_t bytes = std::uint64_t{words + (marked ? Packets::kAddWords : 0)} * kWordBytes;
    Room room{.start = 0, .first = 0, .end = 0, .marked = marked, .taken = false};
    WW_NO_UNROLL
    do {
      room.start = target::load_relaxed<Scope::device>(&counts().reserved);
      const std::uint64_t to_end = ring().bytes - (room.start & (ring().bytes - 1));
      room.first = room.start + (bytes > to_end ? to_end : 0);
      if (!await_room(room.first + bytes)) return room;
    } while (!target::replace_relaxed<Scope::device>(&counts().reserved, room.start, room.first + bytes));
    room.end = room.first + bytes;
    room.taken = true;
    WW_NO_UNROLL
    for (std::uint64_t at = room.start; at < room.first; at += kWordBytes) *word_at(at) = sdma::kNothing;
    if (marked) Packets::add(word_at(room.first) + words, &counts().done, 1);
    return room;
  }

  /// The engine's pointer is in host memory, so it is read only when the copy on the device shows no room.
  WW_DEVICE bool await_room(std::uint64_t end) const {
    // Acquire: pairs with the release below, and through it with the engine's store, after it has read the old packets.
    if (end < target::load_acquire<Scope::device>(&counts().known_read) + ring().bytes) return true;
    std::uint64_t seen = 0;
    // A ring that was wholly full would look empty to the engine.
    if (!wait(ring().read_pointer, end + 1 - ring().bytes, "post, waiting for the engine", seen)) return false;
    // Another thread may store an older position over it, which is still true.
    target::store_release<Scope::device>(&counts().known_read, seen);
    return true;
  }

  WW_DEVICE bool publish(Room room) const {
    // A deferred post of no bytes has no packet, and no turn.
    if (room.end == room.start) return true;
    if (!await_turn(room.start)) return false;
    const std::uint64_t marks = target::load_relaxed<Scope::device>(&counts().marks);
    target::store_relaxed<Scope::device>(&counts().marks, room.marked ? (marks | 1) + 1 : marks | 1);
    target::store_relaxed<Scope::system>(ring().posted, room.end);
    // Releases: the engine reads the packets, and their sources, after it has seen the pointer and then the doorbell.
    target::store_release<Scope::system>(ring().write_pointer, room.end);
    target::store_release<Scope::system>(ring().doorbell, room.end);
    // Release: pairs with the acquire in await_turn(), so that the next producer's stores land after these.
    target::store_release<Scope::system>(&counts().published, room.end);
    return true;
  }

  /// It outlasts a failure of this communicator, for the sake of the others.
  WW_DEVICE bool await_turn(std::uint64_t start) const {
    std::uint64_t seen = 0;
    std::uint64_t failed_ns = 0;
    WW_NO_UNROLL
    while (!wait(&counts().published, start, "post, waiting for its turn", seen)) {
      if (failed_ns == 0) failed_ns = target::now_ns();
      if (target::now_ns() - failed_ns > comm_.timeout_ns) return false;
    }
    return true;
  }

  const detail::CommHandle& comm_;
  std::uint32_t index_;
};

}  // namespace posting
}  // namespace WW_TARGET
}  // namespace warpwire
