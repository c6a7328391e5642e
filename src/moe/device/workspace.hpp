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

/// The workspaces of all ranks, as one rank's kernel sees them. Keep it by value: an object that holds a reference
/// to its own member is put in a GPU's local memory, and not in registers.
class Workspace {
 public:
  WW_DEVICE explicit Workspace(const Site& site)
      : comm(site.comm), shape(site.shape), layout(site.layout), window_(site.workspace) {}

  /// Element `index` of the array at `offset` on a rank.
  template <class T>
  WW_DEVICE T* at(int rank, std::size_t offset, std::size_t index = 0) const {
    return window_.peer<T>(rank, offset) + index;
  }
  template <class T>
  WW_DEVICE T* mine(std::size_t offset, std::size_t index = 0) const {
    return window_.local<T>(offset) + index;
  }

  WW_DEVICE State& state() const { return *mine<State>(layout.control.state); }

  /// Posts to this rank's mailbox on every rank. What the block did before its last sync goes with it.
  WW_DEVICE void post_to_all(std::size_t mailboxes, std::uint64_t epoch, std::uint32_t message = 0) const {
    for_each(Block{}, shape.ranks, [&](int peer) { at<Mailbox>(peer, mailboxes, comm.rank())->post(epoch, message); });
  }

  /// Waits for every rank's post, and gives each to `accept(source, post)`, which may refuse it.
  template <class Accept>
  WW_DEVICE bool await_all(std::size_t mailboxes, std::uint64_t epoch, Operation operation, Accept accept) const {
    const Block block;
    bool ok = true;
    for_each(block, shape.ranks, [&](int source) {
      if (!ok) return;
      const Post post = comm.wait_post(*mine<Mailbox>(mailboxes, source), source, epoch, operation);
      ok = post.arrived && accept(source, post);
    });
    return block.all(ok);
  }
  WW_DEVICE bool await_all(std::size_t mailboxes, std::uint64_t epoch, Operation operation) const {
    return await_all(mailboxes, epoch, operation, [](int, Post) { return true; });
  }

  const DeviceComm comm;
  const Shape& shape;
  const Layout& layout;

 private:
  DeviceWindow window_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
