// How the ranks of a node tell each other that a dispatch's rows have arrived. A sender has several mailboxes at each
// receiver, so that each of its blocks can speak for itself, and need not first report to the last of them.
#pragma once

#include "moe/device/round.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

class Announcements {
 public:
  /// `tag` is that of the routing which the dispatch replays, or 0.
  WW_DEVICE Announcements(const Workspace& workspace, Operation operation, std::uint32_t tag)
      : workspace_(workspace), operation_(operation), tag_(tag) {}

  /// By the block that is this `speaker`. What it did before its last sync goes with the post.
  WW_DEVICE void post(int speaker) const {
    for_each(Block{}, workspace_.shape.ranks, [&](int peer) {
      if (workspace_.takes_part(peer)) mailbox_at(peer, speaker)->post(operation_.call, tag_);
    });
  }

  /// A receiver cannot know how many speak, so one block fills the other mailboxes, once the credits have come.
  WW_DEVICE void post_for_the_silent(int speakers) const {
    for_each_from_last(workspace_.shape.ranks * kInUse, Warp{}.count() > 1 ? kWarpSize : 0, [&](int i) {
      if (i % kInUse >= speakers && workspace_.takes_part(i / kInUse))
        mailbox_at(i / kInUse, i % kInUse)->post_alone(operation_.call, tag_);
    });
  }

  /// kSpeakers is the most that any rank may have. `ok` is this thread's own, and without it that waits for nothing.
  template <int kSpeakers = most_speakers(kWarpSize)>
  WW_DEVICE bool await(bool ok, bool counted) const {
    for_each(Block{}, workspace_.shape.ranks * kSpeakers, [&](int i) {
      const int source = i / kSpeakers;
      const int speaker = i % kSpeakers;
      if (!ok || !workspace_.takes_part(source)) return;
      const Post post =
          workspace_.await(*workspace_.mine<Mailbox>(workspace_.control.rows_sent, source * kMaxSpeakers + speaker),
                           source, operation_.call, operation_, counted && speaker == 0);
      ok = post.arrived && is_same_replay(workspace_.comm, operation_, source, post.message, tag_);
    });
    return Block{}.all(ok);
  }

 private:
  static constexpr int kInUse = most_speakers(kWarpSize);

  WW_DEVICE Mailbox* mailbox_at(int peer, int speaker) const {
    return workspace_.at<Mailbox>(peer, workspace_.control.rows_sent, workspace_.comm.rank() * kMaxSpeakers + speaker);
  }

  const Workspace workspace_;
  Operation operation_;
  std::uint32_t tag_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
