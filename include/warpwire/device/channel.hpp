#pragma once

#include "warpwire/device/comm.hpp"
#include "warpwire/device/copy.hpp"
#include "warpwire/device/queue.hpp"

namespace warpwire {
inline namespace WW_TARGET {

struct PostOptions {
  /// The peer's counter for this rank grows by 1 once this transfer and the queue's earlier ones are done.
  Signal remote_signal{detail::kNoSlot};
  /// So does this rank's counter for itself. The local memory may then be reused, or after a get be read.
  Signal local_signal{detail::kNoSlot};
  /// It may wait for the queue's next commit, flush or post that is not deferred, and go in one batch with others.
  bool deferred = false;
};

/// What `flush_async` returns, and `wait` takes on any channel of the communicator.
struct Ticket {
  std::uint64_t position;  ///< 0 in a thread that has nothing to wait for.
  int peer;
  int queue;
  bool valid;
};

/// A queue to a peer on one path, from `DeviceComm::channel`. Any number of groups may use one at once.
///
/// A `Thread`, `Warp` or `Block` makes one transfer, with the same arguments in each thread; with `Lanes`, each lane
/// makes its own. Transfers are not ordered among themselves, and the two ranges of one may not overlap. A call that
/// returns false has recorded an error.
class Channel {
 public:
  /// Copies a range of this rank's memory to one of the same size at the peer.
  template <class Group>
  WW_DEVICE bool put(Group group, Slice to, Slice from, PostOptions options = {}) const {
    return transfer(group, {"put"}, detail::Verb::put, to, from, options);
  }
  // The type is deduced, so that `{}` means the options above.
  template <class Group, class S>
    requires std::is_same_v<S, Signal>
  WW_DEVICE bool put(Group group, Slice to, Slice from, S remote_signal) const {
    return put(group, to, from, PostOptions{.remote_signal = remote_signal});
  }

  /// Copies a range at the peer to one of this rank's, which may be read after a flush or a local signal.
  template <class Group>
  WW_DEVICE bool get(Group group, Slice to, Slice from, PostOptions options = {}) const {
    return transfer(group, {"get"}, detail::Verb::get, from, to, options);
  }

  /// Writes a value of 4 or 8 bytes to a range of that size and alignment at the peer.
  template <class Group, class T>
  WW_DEVICE bool put_value(Group group, Slice to, T value, PostOptions options = {}) const {
    static_assert(std::is_trivially_copyable_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
    using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    const auto word = __builtin_bit_cast(Word, value);
    return write_word(group, {"put_value"}, to, word, options, [&](std::byte* place) {
      if (group.rank() == 0) *reinterpret_cast<Word*>(place) = word;
    });
  }

  /// Posts to the Mailbox in a range of 8 bytes at the peer, once all before it in the queue is done.
  template <class Group>
  WW_DEVICE bool post(Group group, Slice to, std::uint64_t epoch, std::uint32_t message = 0) const {
    return write_word(group, {"post"}, to, Mailbox::word_of(epoch, message), {}, [&](std::byte* place) {
      if (group.rank() == 0) reinterpret_cast<Mailbox*>(place)->post(epoch, message);
    });
  }

  /// Adds `amount` to the peer's counter for this rank, once all before it in the queue is done.
  template <class Group>
  WW_DEVICE bool signal(Group group, Signal signal, std::uint64_t amount = 1) const {
    detail::Request request = request_for(detail::Verb::signal, {.remote_signal = signal});
    request.value = amount;
    return issue(group, check({"signal"}, {}) && comm_.check_signal({"signal"}, peer_, signal), request, Nowhere{},
                 [] {});
  }

  /// Starts the queue's deferred posts.
  template <class Group>
  WW_DEVICE bool commit(Group group) const {
    return issue(group, check({"commit"}, {}), request_for(detail::Verb::commit, {}), Nowhere{}, [] {});
  }

  /// Commits, and waits for the posts that came before it on the queue. Their sources may then be reused, and what
  /// they got may be read. It does not say that the peer sees a put; a signal does.
  template <class Group>
  WW_DEVICE bool flush(Group group) const {
    return wait(group, flush_async(group));
  }

  /// The first half of a flush.
  template <class Group>
  WW_DEVICE Ticket flush_async(Group group) const {
    const bool ok = check({"flush"}, {});
    group.sync();
    const posting::Backlog backlog = ok && is_queued() && group.rank() == 0 ? queue().backlog() : posting::Backlog{};
    const bool posted = queue().post(group, backlog.needs_commit, request_for(detail::Verb::commit, {}), Nowhere{});
    return {backlog.end, peer_, queue_number(), group.all(ok && posted)};
  }

  template <class Group>
  WW_DEVICE bool wait(Group group, Ticket ticket) const {
    const posting::Queue flushed(comm_.handle_, ticket.peer, ticket.queue, ticket.queue < kQueues);
    return group.all(ticket.valid && (ticket.position == 0 || flushed.await(ticket.position)));
  }

 private:
  friend class DeviceComm;

  struct Nowhere {
    WW_DEVICE posting::Ends operator()() const { return {}; }
  };

  WW_DEVICE Channel(const DeviceComm& comm, int peer, Path path, int queue)
      : comm_(comm),
        peer_(peer),
        path_(path == Path::automatic && !comm.control().reaches(peer) ? Path::network : path),
        queue_(queue),
        usable_(static_cast<unsigned>(queue) < kQueues &&
                (path_ == Path::network ? static_cast<unsigned>(peer) < static_cast<unsigned>(comm.size())
                                        : is_path(path) && comm.control().reaches(peer))),
        counters_(usable_ && !is_queued() ? comm.counters_at(peer) : nullptr) {}

  WW_DEVICE static bool is_path(Path path) { return path >= Path::automatic && path <= Path::network; }
  WW_DEVICE bool is_queued() const { return path_ >= Path::copy_engine; }
  WW_DEVICE int queue_number() const { return path_ == Path::network ? kQueues + queue_ : queue_; }
  WW_DEVICE posting::Queue queue() const { return {comm_.handle_, peer_, queue_number(), path_ == Path::copy_engine}; }

  WW_DEVICE detail::Request request_for(detail::Verb verb, PostOptions options) const {
    return {
        verb, options.deferred, peer_, queue_number(), options.remote_signal.slot, options.local_signal.slot, {}, {}, 0,
        0};
  }

  /// The proxy or the engine writes a word after all before it in the queue. On the direct path `store` gets its
  /// address.
  template <class Group, class Word, class Store>
  WW_DEVICE bool write_word(Group group, Operation operation, Slice to, Word word, PostOptions options,
                            Store store) const {
    const bool ok = check(operation, options) && check_slice(operation, to) && check_word(operation, to, sizeof word);
    detail::Request request = request_for(detail::Verb::put_value, options);
    request.remote = {to.window.id, to.offset};
    request.bytes = sizeof word;
    request.value = word;
    const auto locate = [&] { return posting::Ends{DeviceWindow(to.window).peer(peer_, to.offset), nullptr}; };
    return issue(group, ok, request, locate, [&] { store(locate().to); });
  }

  template <class Group>
  WW_DEVICE bool transfer(Group group, Operation operation, detail::Verb verb, Slice remote, Slice local,
                          PostOptions options) const {
    // One test with no branch in it, since a lone warp pays tens of cycles for each.
    const bool ok =
        all_of(allows(options), holds(remote), holds(local), remote.bytes == local.bytes, !overlap(remote, local));
    if (!ok && check(operation, options) && check_slice(operation, remote) && check_slice(operation, local))
      refuse_pair(operation, remote, local);
    detail::Request request = request_for(verb, options);
    request.remote = {remote.window.id, remote.offset};
    request.local = {local.window.id, local.offset};
    request.bytes = local.bytes;
    const auto locate = [&] {
      std::byte* theirs = DeviceWindow(remote.window).peer(peer_, remote.offset);
      std::byte* mine = DeviceWindow(local.window).local(local.offset);
      const bool outward = verb == detail::Verb::put;
      return posting::Ends{outward ? theirs : mine, outward ? mine : theirs};
    };
    return issue(group, ok, request, locate, [&] {
      const posting::Ends ends = locate();
      copying::copy_bytes(group, ends.to, ends.from, local.bytes);
    });
  }

  /// Queues the request, or on the direct path runs `move` and adds to the signals.
  template <class Group, class Locate, class Move>
  WW_DEVICE bool issue(Group group, bool ok, const detail::Request& request, Locate locate, Move move) const {
    group.sync();
    const bool direct = ok && !is_queued();
    // Lanes may differ in their paths, and all take part in the reservation.
    if (!direct || std::is_same_v<Group, Lanes>) {
      const bool posted = queue().post(group, ok && is_queued() && group.rank() == 0, request, locate);
      if (!direct) return group.all(ok && posted);
    }
    move();
    if (request.remote_slot != detail::kNoSlot) {
      DeviceComm::add(group, counters_, {request.remote_slot},
                      request.verb == detail::Verb::signal ? request.value : 1);
    }
    if (request.local_slot != detail::kNoSlot)
      DeviceComm::add(group, comm_.counters_at(comm_.rank()), {request.local_slot}, 1);
    return true;
  }

  template <class... Tests>
  WW_DEVICE static bool all_of(Tests... tests) {
    return (static_cast<int>(tests) & ...) != 0;
  }

  WW_DEVICE bool allows(PostOptions options) const {
    const auto is_slot = [](int slot) { return slot == detail::kNoSlot || static_cast<unsigned>(slot) < kSignalSlots; };
    return all_of(usable_, is_slot(options.remote_signal.slot), is_slot(options.local_signal.slot));
  }

  WW_DEVICE bool is_mine(const Slice& slice) const {
    return slice.window.communicator == comm_.handle_.control.communicator;
  }

  WW_DEVICE bool holds(const Slice& slice) const {
    const std::size_t nbytes = slice.window.nbytes;
    return all_of(is_mine(slice), slice.offset <= nbytes, slice.bytes <= nbytes - slice.offset);
  }

  WW_DEVICE bool overlap(const Slice& remote, const Slice& local) const {
    return all_of(peer_ == comm_.rank(), remote.window.id == local.window.id,
                  remote.offset < local.offset + local.bytes, local.offset < remote.offset + remote.bytes);
  }

  WW_DEVICE void refuse_pair(Operation operation, const Slice& remote, const Slice& local) const {
    comm_.fail(operation,
               remote.bytes != local.bytes ? "the peer's range has {} bytes, but this rank's has {}"
                                           : "{} bytes and {} bytes of one window overlap, at offsets {} and {}",
               remote.bytes, local.bytes, remote.offset, local.offset);
  }

  WW_DEVICE bool check(Operation operation, PostOptions options) const {
    if (allows(options)) return true;
    if (!comm_.check_peer(operation, peer_) ||
        !comm_.check_range(operation, "queue {} is not in [0, {})", queue_, kQueues)) {
      return false;
    }
    if (!is_path(path_)) {
      comm_.fail(operation, "{} is not a Path", path_);
      return false;
    }
    if (!usable_) {
      comm_.record(detail::FaultKind::unsupported, operation,
                   "rank {} is on another node, which only Path::network reaches", peer_);
      return false;
    }
    const auto check_slot = [&](Signal signal) {
      return signal.slot == detail::kNoSlot || comm_.check_slot(operation, signal);
    };
    return check_slot(options.remote_signal) && check_slot(options.local_signal);
  }

  WW_DEVICE bool check_slice(Operation operation, const Slice& slice) const {
    if (holds(slice)) return true;
    if (!is_mine(slice)) {
      comm_.fail(operation, "a window of {} bytes belongs to another communicator", slice.window.nbytes);
      return false;
    }
    comm_.fail(operation, "{} bytes at offset {} do not lie in a window of {}", slice.bytes, slice.offset,
               slice.window.nbytes);
    return false;
  }

  WW_DEVICE bool check_word(Operation operation, const Slice& slice, std::size_t bytes) const {
    // Only the proxy knows where a window starts on another node, and checks that.
    const DeviceWindow window(slice.window);
    const std::uintptr_t address =
        window.reaches(peer_) ? reinterpret_cast<std::uintptr_t>(window.peer(peer_, slice.offset)) : 0;
    if (slice.bytes == bytes && address % bytes == 0) return true;
    comm_.fail(operation, "a value of {} bytes needs a range of that size and alignment, not {} bytes at offset {}",
               bytes, slice.bytes, slice.offset);
    return false;
  }

  DeviceComm comm_;
  int peer_;
  Path path_;
  int queue_;
  bool usable_;
  std::uint64_t* counters_;  ///< The peer's, for this rank.
};

WW_DEVICE Channel DeviceComm::channel(int peer, Path path, int queue) const { return {*this, peer, path, queue}; }

template <class Group>
WW_DEVICE bool DeviceComm::flush(Group group, int peer) const {
  bool ok = true;
  WW_NO_UNROLL
  for (int queue = 0; queue < detail::kProxyQueues; ++queue) {
    const Path path = queue < kQueues && control().reaches(peer) ? Path::copy_engine : Path::network;
    ok = channel(peer, path, queue % kQueues).flush(group) && ok;
  }
  return ok;
}

}  // namespace WW_TARGET
}  // namespace warpwire
