#pragma once

#include "moe/arguments.hpp"
#include "warpwire/device/comm.hpp"
#include "warpwire/device/groups.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

template <class T>
WW_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

/// [begin, end)
struct Span {
  int begin;
  int end;

  /// This block's run of `count` things.
  WW_DEVICE static Span share_of(int count) {
    const Block block;
    const int each = count / block.count();
    const int extra = count - each * block.count();
    const int begin = block.index() * each + lesser(block.index(), extra);
    return {begin, begin + each + (block.index() < extra ? 1 : 0)};
  }
};

/// Shares [0, count) out among the block's threads from the last one down, passing over `busy` of them. Rows fall to
/// warps from the first one up, so in a small batch these threads are free to wait.
template <class Body>
WW_DEVICE void for_each_from_last(int count, int busy, Body body) {
  const int threads = Block{}.size() - busy;
  WW_NO_UNROLL
  for (int i = threads - 1 - Block{}.rank(); static_cast<unsigned>(i) < static_cast<unsigned>(count); i += threads)
    body(i);
}

/// One buffer on all ranks, as one rank's kernel sees it. Keep it by value: an object that holds a reference to its
/// own member is put in a GPU's local memory, and not in registers.
class Workspace {
 public:
  /// `lean` is a constant of the kernel, so that the compiler drops what it rules out.
  WW_DEVICE explicit Workspace(const Site& where, bool lean = false)
      : comm(where.comm),
        site(where),
        shape(where.shape),
        control(where.control),
        arrays(where.arrays),
        table(where.table),
        window_(where.window),
        lean_(lean),
        whole_(!lean && comm.all_active()),
        active_(lean ? where.comm.vitals->first_active : 0) {}

  WW_DEVICE bool is_lean() const { return lean_; }

  /// Nothing is sent to a rank that is lost or excluded, or awaited from it.
  WW_DEVICE bool takes_part(int rank) const {
    return lean_ ? (active_ >> rank & 1) != 0 : whole_ || comm.is_active(rank);
  }
  /// A bit for each of `count` ranks from `first` on.
  WW_DEVICE std::uint32_t taking_part(int first, int count) const {
    std::uint32_t ranks = (1U << count) - 1;
    if (lean_) return active_ >> first & ranks;
    WW_NO_UNROLL
    for (int i = 0; !whole_ && i < count; ++i) ranks ^= comm.is_active(first + i) ? 0 : 1U << i;
    return ranks;
  }

  /// Null if none are kept.
  WW_DEVICE Counters* counters() const { return lean_ ? nullptr : table.counters; }

  /// Element `index` of the array at `offset` on a rank.
  template <class T>
  WW_DEVICE T* at(int rank, std::size_t offset, std::size_t index = 0) const {
    return window_.peer<T>(rank, offset) + index;
  }
  template <class T>
  WW_DEVICE T* mine(std::size_t offset, std::size_t index = 0) const {
    return window_.local<T>(offset) + index;
  }

  WW_DEVICE State& state() const { return *mine<State>(control.state); }

  /// Of any buffer in the window.
  WW_DEVICE State& state_of(int buffer) const { return *mine<State>(control.stride * buffer); }

  /// Calls `body(rank)` for each active rank of this node, in one of the block's threads. kSpans says that there are
  /// others.
  template <bool kSpans, class Body>
  WW_DEVICE void for_each_local(Body body) const {
    for_each_from_last(kSpans ? comm.size(Team::local) : shape.ranks, 0, [&](int index) {
      if (const int rank = kSpans ? comm.member(Team::local, index) : index; takes_part(rank)) body(rank);
    });
  }

  /// Posts to this rank's mailbox on every rank of the node. What the block did before its last sync goes with it.
  template <bool kSpans>
  WW_DEVICE void post_to_all(std::size_t mailboxes, std::uint64_t epoch, std::uint32_t message = 0) const {
    for_each_local<kSpans>([&](int peer) { at<Mailbox>(peer, mailboxes, comm.rank())->post(epoch, message); });
  }

  /// For a post that speaks only of earlier kernels. On a GPU the fence between kernels stands in for its release.
  WW_DEVICE static void post_credit(Mailbox* mailbox, std::uint64_t epoch, std::uint32_t message) {
    kKernelsAreFenced ? mailbox->post_alone(epoch, message) : mailbox->post(epoch, message);
  }

  /// Of the threads that wait for the same thing, one is `counted`.
  WW_DEVICE Post await(const Mailbox& mailbox, int source, std::uint64_t epoch, Operation operation,
                       bool counted) const {
    const bool timed = counters() != nullptr && counted;
    const std::uint64_t start_ns = timed ? now_ns() : 0;
    const Post post = comm.wait_post(mailbox, source, epoch, operation);
    if (timed) device_add(&counters()[source].wait_ns, now_ns() - start_ns);
    return post;
  }

  /// `await` for a post that is its own message, or one of `post_credit`. A look that does not acquire is the quicker.
  WW_DEVICE Post await_alone(const Mailbox& mailbox, int source, std::uint64_t epoch, Operation operation,
                             bool counted) const {
    WW_NO_UNROLL
    for (int looks = kKernelsAreFenced && counters() == nullptr ? 32 : 0; looks > 0; --looks) {
      if (const Post post = mailbox.copy_if(true).held(epoch); post.arrived) return post;
    }
    return await(mailbox, source, epoch, operation, counted);
  }

  /// Waits for their posts, and gives each to `accept(source, post)`, which may refuse it.
  template <bool kSpans, class Accept>
  WW_DEVICE bool await_all(std::size_t mailboxes, std::uint64_t epoch, Operation operation, bool counted,
                           Accept accept) const {
    const Block block;
    bool ok = true;
    for_each_local<kSpans>([&](int source) {
      if (!ok) return;
      const Post post = await(*mine<Mailbox>(mailboxes, source), source, epoch, operation, counted);
      ok = post.arrived && accept(source, post);
    });
    return block.all(ok);
  }

  const DeviceComm comm;
  const Site& site;
  const Shape& shape;
  const ControlOffsets& control;
  const BufferOffsets& arrays;
  const Table& table;

 private:
  DeviceWindow window_;
  bool lean_;
  bool whole_;
  std::uint32_t active_;
};

/// A saved routing may lead to a rank that is no longer active, or pass over one that is.
WW_DEVICE bool is_of_these_ranks(const CommHandle& comm, Operation operation, const RoutingHeader& saved) {
  if (saved.generation == comm.vitals->generation) return true;
  if (Block{}.rank() == 0)
    DeviceComm(comm).fail(operation, "this routing was saved before a recovery or an exclusion. Dispatch by ids");
  return false;
}

/// Whether the buffer is between the halves of just the call that is `expected`, which is 0 for none.
WW_DEVICE bool is_in_turn(const Workspace& workspace, Operation operation, std::uint64_t pending,
                          std::uint64_t expected) {
  if (pending == expected) return true;
  if (Block{}.rank() != 0) return false;
  workspace.comm.fail(operation,
                      expected == 0
                          ? "buffer {} is between the halves of another call. Make that call's receive half first, or "
                            "use another buffer"
                          : "this handle is not of the last send half on buffer {}, or has been received already",
                      workspace.site.buffer);
  return false;
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
