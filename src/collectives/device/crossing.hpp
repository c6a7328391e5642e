// How the blocks of one number meet where the ranks span nodes: with their own node, and with their partners and
// clients on the others. Every step has both, so no block is more than one step ahead of any that it writes to.
#pragma once

#include "collectives/device/meetings.hpp"
#include "warpwire/device/channel.hpp"

namespace warpwire::detail::collectives {
inline namespace WW_TARGET {

class Crossing {
 public:
  WW_DEVICE explicit Crossing(const Arguments& arguments)
      : comm(arguments.comm),
        rails(comm.rails()),
        own_node(rails.node_of(comm.rank())),
        arguments_(arguments),
        window_(arguments.workspace),
        station_(comm.size(), arguments.comm.spread),
        start_(station_.bytes * Block{}.index()),
        epoch_(*own<std::uint64_t>(Station::kEpoch) + 1) {}

  /// Of this step, or of the next.
  WW_DEVICE std::size_t area(Station::Area which, int ahead = 0) const {
    return start_ + station_.area(which, epoch_ + ahead);
  }
  WW_DEVICE std::byte* at(int rank, std::size_t offset) const { return window_.peer(rank, offset); }

  /// One thread calls it, between `meet_node(kShown)` and `cross`. A failure shows in the latter.
  WW_DEVICE void put(int peer, std::size_t to, std::size_t from, std::size_t bytes) const {
    if (bytes != 0) channel_to(peer).put(Thread{}, window_.slice(to, bytes), window_.slice(from, bytes));
  }

  WW_DEVICE bool meet_node(Station::Meeting meeting) const {
    const Block block;
    // For a peer whose tag differs.
    if (block.rank() == 0 && meeting == Station::kShown) *own<Terms>(Station::kOwnTerms) = arguments_.terms;
    block.sync();
    for_each(block, comm.size(Team::local), [&](int index) {
      window_.peer<Mailbox>(comm.member(Team::local, index), mailbox(meeting, epoch_, comm.rank()))
          ->post(epoch_, arguments_.tag);
    });
    bool ok = true;
    for_each(block, comm.size(Team::local),
             [&](int index) { ok = ok && hear(meeting, comm.member(Team::local, index)); });
    return block.all(ok);
  }

  /// On return, what the partners and clients have put in this step is here.
  WW_DEVICE bool cross() const {
    const Block block;
    block.sync();
    bool ok = true;
    for_each_neighbour([&](int peer) { ok = ok && tell(peer, epoch_); });
    for_each_neighbour([&](int peer) { ok = ok && hear(Station::kCrossed, peer); });
    return block.all(ok);
  }

  WW_DEVICE void end_step() {
    Block{}.sync();
    if (Block{}.rank() == 0) *own<std::uint64_t>(Station::kEpoch) = epoch_;
    ++epoch_;
  }

  const DeviceComm comm;
  const Rails rails;
  const int own_node;

 private:
  /// Below those of the exchange's buffers.
  static constexpr int kQueue = 3;

  template <class T>
  WW_DEVICE T* own(std::size_t offset) const {
    return window_.local<T>(start_ + offset);
  }
  WW_DEVICE std::size_t mailbox(Station::Meeting meeting, std::uint64_t epoch, int source) const {
    return start_ + station_.post(meeting, epoch, source);
  }
  WW_DEVICE Channel channel_to(int peer) const { return comm.channel(peer, Path::network, kQueue); }

  /// Each partner and client on another node, once.
  template <class Body>
  WW_DEVICE void for_each_neighbour(Body body) const {
    for_each(Block{}, rails.nodes() + rails.inlets(), [&](int index) {
      const bool is_partner = index < rails.nodes();
      const int peer = is_partner ? rails.partner_of(comm.rank(), index) : rails.client_at(index - rails.nodes());
      if (peer < 0 || peer == comm.rank()) return;
      if (is_partner || peer != rails.partner_of(comm.rank(), rails.node_of(peer))) body(peer);
    });
  }

  WW_DEVICE bool tell(int peer, std::uint64_t epoch) const {
    return channel_to(peer).post(Thread{},
                                 window_.slice(mailbox(Station::kCrossed, epoch, comm.rank()), sizeof(Mailbox)), epoch,
                                 arguments_.tag);
  }

  WW_DEVICE Post await(Station::Meeting meeting, int source, std::uint64_t epoch) const {
    return comm.wait_post(*window_.local<Mailbox>(mailbox(meeting, epoch, source)), source, epoch,
                          {name_of(arguments_.terms.kind)});
  }

  WW_DEVICE bool hear(Station::Meeting meeting, int source) const {
    const Post post = await(meeting, source, epoch_);
    if (!post.arrived || post.message == arguments_.tag) return post.arrived;
    const Terms* theirs = own<Terms>(station_.their_terms) + source;
    if (meeting == Station::kCrossed) {
      // The peer finds the same, so they swap their terms.
      put(source, start_ + station_.their_terms + comm.rank() * sizeof(Terms), start_ + Station::kOwnTerms,
          sizeof(Terms));
      if (!tell(source, epoch_ + 1) || !await(meeting, source, epoch_ + 1).arrived) return false;
    } else {
      theirs = window_.peer<Terms>(source, start_ + Station::kOwnTerms);
    }
    report_disagreement(arguments_, source, *theirs);
    return false;
  }

  const Arguments& arguments_;
  const DeviceWindow window_;
  const Station station_;
  const std::size_t start_;
  std::uint64_t epoch_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::collectives
