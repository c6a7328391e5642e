// What the ranks tell each other of a dispatch before any row moves, and the checks that they agree.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory: what each rank has said of itself.
struct PeerTerms {
  std::uint32_t room[kMaxLocalRanks];
  std::uint8_t id_bytes[kMaxLocalRanks];  ///< The width in which it wants its ids.
};

/// The parts of kCallTerm. A rank with no tokens says nothing of weights.
struct CallTerm {
  static constexpr std::uint32_t kTokenBound = (1U << 24) - 1;
  static constexpr std::uint32_t kWideIds = 1U << 24;
  static constexpr std::uint32_t kWeights = 1U << 25;
  static constexpr std::uint32_t kNoWeights = 1U << 26;
  static_assert(kMaxTokens <= kTokenBound);

  WW_DEVICE static std::uint8_t id_bytes_in(std::uint32_t term) { return (term & kWideIds) != 0 ? 8 : 4; }
};

/// Records an error if not.
WW_DEVICE bool terms_agree(const Workspace& workspace, Operation operation, int source, int term, std::uint32_t theirs,
                           std::uint32_t own) {
  constexpr std::uint32_t kBothWays = CallTerm::kWeights | CallTerm::kNoWeights;
  if (term == kRoomTerm || theirs == own) return true;
  const int me = workspace.comm.rank();
  const char* message = nullptr;
  int values[4] = {source, me, 0, 0};
  if (term == kOptionsTerm) {
    message =
        "the ranks disagree: the exchange on rank {} has other options than that on rank {}, which has hidden={} and "
        "top_k={}";
    values[2] = static_cast<int>(workspace.shape.hidden);
    values[3] = workspace.shape.top_k;
  } else if (term == kPlacementTerm) {
    message = "the ranks disagree: rank {} has other expert_ranks than rank {}";
  } else if (((theirs ^ own) & CallTerm::kTokenBound) != 0) {
    message = "the ranks disagree: ranks {} and {} have max_tokens={} and max_tokens={} in this call";
    values[2] = static_cast<int>(theirs & CallTerm::kTokenBound);
    values[3] = static_cast<int>(own & CallTerm::kTokenBound);
  } else if (((theirs | own) & kBothWays) == kBothWays) {
    message = "the ranks disagree: rank {} passed weights, and rank {} did not";
    if ((own & CallTerm::kWeights) != 0) values[0] = me, values[1] = source;
  } else {
    return true;
  }
  workspace.comm.fail(operation, message, values[0], values[1], values[2], values[3]);
  return false;
}

WW_DEVICE bool has_same_options(const Workspace& workspace, Operation operation, int source, std::uint32_t theirs) {
  return terms_agree(workspace, operation, source, kOptionsTerm, theirs, workspace.site.options);
}

class Terms {
 public:
  WW_DEVICE Terms(const DispatchArguments& arguments, const Workspace& workspace, std::uint32_t placement,
                  Operation operation)
      : arguments_(arguments), workspace_(workspace), placement_(placement), operation_(operation) {}

  /// The stream has finished with the buffer's last rows by now, so this is also the credit to overwrite them.
  WW_DEVICE void post() const {
    for_each_term([&](int peer, int term) {
      if (!workspace_.takes_part(peer)) return;
      Workspace::post_credit(
          workspace_.at<Mailbox>(peer, workspace_.control.terms, workspace_.comm.rank() * kTerms + term),
          operation_.call, own(term));
    });
  }

  /// The answer is this thread's own, and `peers` is complete after a sync.
  WW_DEVICE bool await(PeerTerms& peers) const {
    bool ok = true;
    for_each_term([&](int source, int term) {
      if (!workspace_.takes_part(source)) {
        // What is counted for it is not sent, and so fits.
        if (term == kRoomTerm) peers.room[source] = ~0U;
        return;
      }
      if (!ok) return;
      const Post post =
          workspace_.await_alone(*workspace_.mine<Mailbox>(workspace_.control.terms, source * kTerms + term), source,
                                 operation_.call, operation_, term == 0 && Block{}.index() == 0);
      if (term == kRoomTerm) peers.room[source] = post.message;
      if (term == kCallTerm) peers.id_bytes[source] = CallTerm::id_bytes_in(post.message);
      ok = post.arrived && terms_agree(workspace_, operation_, source, term, post.message, own(term));
    });
    return ok;
  }

  WW_DEVICE std::uint32_t own(int term) const {
    const std::uint32_t weights = arguments_.weights != nullptr ? CallTerm::kWeights : CallTerm::kNoWeights;
    const std::uint32_t call = arguments_.max_tokens | (arguments_.received_id_bytes == 8 ? CallTerm::kWideIds : 0) |
                               (arguments_.tokens > 0 ? weights : 0);
    if (term == kOptionsTerm || term == kCallTerm) return term == kCallTerm ? call : workspace_.site.options;
    return term == kPlacementTerm ? placement_ : arguments_.room;
  }

 private:
  template <class Body>
  WW_DEVICE void for_each_term(Body body) const {
    for_each_from_last(workspace_.shape.ranks * kTerms, 0,
                       [&](unsigned i) { body(static_cast<int>(i / kTerms), static_cast<int>(i % kTerms)); });
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  std::uint32_t placement_;
  Operation operation_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
