// The agreement on who is lost. docs/failures.md gives the reasons, and tests/model/ checks them.
#pragma once

#include <list>

#include "bootstrap/mesh.hpp"
#include "recovery/ballot.hpp"

namespace warpwire::detail {

/// One rank's part in one recovery. Its set of lost ranks only grows, and each time it does the recovery starts again.
class Survivors {
 public:
  struct Start {
    Ranks voters;    ///< Those that were not lost before. They alone count for the majority.
    Ranks suspects;  ///< Those of them that this rank has given up already.
    std::optional<int> newcomer{};
    std::vector<int> culprits{};  ///< Of the error that led here, for peers that have yet to meet one.
  };

  Survivors(Mesh& mesh, Start start);

  /// Runs `attempt` until all survivors have got through it with the same ranks lost, and returns those. Throws
  /// PeerError if this rank is given up or is in a minority. Whatever it throws, the others go on without this rank.
  Ranks agree(const std::function<void()>& attempt);
  /// For a rank that cannot even begin.
  void resign() noexcept;

  // For `attempt`.
  /// The survivors' frames, by rank, as from Mesh::all_gather.
  std::vector<Frame> gather(const std::string& bytes = "", int descriptor = -1);
  std::vector<int> ranks() const;
  /// It grows from one attempt to the next, over all recoveries.
  std::uint64_t attempt_number() const { return std::uint64_t{round_} << 32 | view_.size(); }

  /// After `agree`, these may be more than it returned: a rank can be lost just as the others finish.
  const Ranks& suspects() const { return lost_; }

 private:
  struct MoreAreLost {};
  struct Committed {};

  struct Step {
    Ballot ballot;
    Descriptor descriptor;
  };
  struct Peer {
    std::optional<Ballot> vote;
    std::list<Step> steps;
    bool ended = false;
  };

  void settle();
  void require_majority() const;
  /// Until `has_come(peer)` for all survivors.
  void await(const std::function<bool(int)>& has_come);
  void give_up_on_late(const std::vector<int>& awaited, Inquiry::Clock::time_point now, bool overdue);
  void listen();
  bool hear(int peer, Frame& frame);
  void hear_vote(int peer, Ballot vote);
  void vote();

  Mesh& mesh_;
  const Start start_;
  Ranks members_;
  std::uint32_t round_;
  Ranks lost_;
  Ranks fenced_;
  Ranks told_;  ///< They are fenced unless their own verdict on this rank has come meanwhile.
  std::optional<Ballot> own_vote_;
  Ranks view_;          ///< The lost of the current attempt.
  bool ready_ = false;  ///< Whether this rank has finished that attempt.
  bool committed_ = false;
  bool announced_;
  std::vector<Peer> peers_;
};

}  // namespace warpwire::detail
