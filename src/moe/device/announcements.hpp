// How a kernel tells the ranks of its node that it has written or read their rows. It has several mailboxes at each, so
// that each of its blocks can speak for itself, and need not first report to the last of them.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

inline constexpr int kSpeakers = most_speakers(kWarpSize);

class Announcements {
 public:
  /// `mailboxes` is an array of [source][kMaxSpeakers].
  WW_DEVICE Announcements(const Workspace& workspace, std::size_t mailboxes, std::uint64_t epoch)
      : workspace_(workspace), mailboxes_(mailboxes), epoch_(epoch) {}

  /// By the block that is this `speaker`. What it did before its last sync goes with the post.
  WW_DEVICE void post(int speaker, std::uint32_t message) const {
    for_each_peer([&](int peer) { mailbox_at(peer, speaker)->post(epoch_, message); });
  }

  /// The same where only its loads matter, all of whose values it has used.
  WW_DEVICE void post_of_reads(int speaker) const {
    if (!kUsedLoadsAreDone) return post(speaker, 0);
    for_each_peer([&](int peer) { mailbox_at(peer, speaker)->post_alone(epoch_); });
  }

  /// A receiver cannot know how many speak, so one block fills the other mailboxes. That may be done ahead.
  WW_DEVICE void post_for_the_silent(int speakers, std::uint32_t message) const {
    for_each_from_last(workspace_.shape.ranks * kSpeakers, 0, [&](int i) {
      if (i % kSpeakers >= speakers && workspace_.takes_part(i / kSpeakers))
        Workspace::post_credit(mailbox_at(i / kSpeakers, i % kSpeakers), epoch_, message);
    });
  }

  /// As `Workspace::await_all`, of ranks that have at most kMost speakers. A thread that is not `ok` waits for nothing.
  template <int kMost = kSpeakers, class Accept>
  WW_DEVICE bool await(bool ok, Operation operation, bool counted, Accept accept) const {
    for_each(Block{}, workspace_.shape.ranks * kMost, [&](int i) {
      const int source = i / kMost;
      const int speaker = i % kMost;
      if (!ok || !workspace_.takes_part(source)) return;
      const Post post = workspace_.await(*workspace_.mine<Mailbox>(mailboxes_, source * kMaxSpeakers + speaker), source,
                                         epoch_, operation, counted && speaker == 0);
      ok = post.arrived && accept(source, post);
    });
    return Block{}.all(ok);
  }

 private:
  template <class Body>
  WW_DEVICE void for_each_peer(Body body) const {
    for_each(Block{}, workspace_.shape.ranks, [&](int peer) {
      if (workspace_.takes_part(peer)) body(peer);
    });
  }

  WW_DEVICE Mailbox* mailbox_at(int peer, int speaker) const {
    return workspace_.at<Mailbox>(peer, mailboxes_, workspace_.comm.rank() * kMaxSpeakers + speaker);
  }

  const Workspace workspace_;
  std::size_t mailboxes_;
  std::uint64_t epoch_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
