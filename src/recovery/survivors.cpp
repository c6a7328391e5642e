#include "recovery/survivors.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace warpwire::detail {

Survivors::Survivors(Mesh& mesh, Start start)
    : mesh_(mesh),
      start_(std::move(start)),
      members_(start_.voters),
      round_(mesh.generation() + 1),
      lost_(start_.suspects),
      announced_(start_.newcomer.has_value()),
      peers_(mesh.size()) {
  if (start_.newcomer) members_.insert(*start_.newcomer);
}

Ranks Survivors::agree(const std::function<void()>& attempt) try {
  while (true) {
    try {
      settle();
      attempt();
      ready_ = true;
      gather();
      break;
    } catch (const MoreAreLost&) {
      continue;
    } catch (const Committed&) {
      break;
    }
  }
  // For a rank that missed the last step of one that has died since.
  for (const int peer : ranks())
    mesh_.send_ballot(peer, Ballot{Ballot::Kind::commit, round_, view_}.encode(), Deadline(0));
  return view_;
} catch (...) {
  resign();
  throw;
}

void Survivors::resign() noexcept try {
  const Ballot vote{Ballot::Kind::vote, round_, {mesh_.rank()}, {mesh_.rank()}};
  for (const int peer : members_) mesh_.send_ballot(peer, vote.encode(), Deadline(0));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers then wait until their deadlines.
}

std::vector<int> Survivors::ranks() const {
  std::vector<int> survivors;
  std::ranges::set_difference(members_, view_, std::back_inserter(survivors));
  return survivors;
}

void Survivors::settle() {
  await([&](int peer) {
    const auto& theirs = peers_[peer].vote;
    return theirs && theirs->lost == lost_ && theirs->fenced == fenced_;
  });
  view_ = lost_;
  ready_ = false;
  require_majority();
}

// Of two sides that cannot hear each other, at most one passes. Those that are fenced are on neither.
void Survivors::require_majority() const {
  Ranks possible;
  for (const int rank : start_.voters) {
    if (!fenced_.contains(rank) || mesh_.is_rival(rank)) possible.insert(rank);
  }
  const auto is_here = [&](int rank) { return !lost_.contains(rank); };
  const std::ptrdiff_t here = std::ranges::count_if(possible, is_here);
  if (here != 0 &&
      (2 * here > std::ssize(possible) || (2 * here == std::ssize(possible) && is_here(*possible.begin()))))
    return;
  std::erase_if(possible, is_here);
  throw PeerError(
      fmt::format("recover on rank {}: {} cannot be reached and may carry on, so {} may not. Close the "
                  "communicator.",
                  mesh_.rank(), name_ranks(listed(possible.empty() ? lost_ : possible)), name_ranks(ranks())),
      listed(lost_));
}

std::vector<Frame> Survivors::gather(const std::string& bytes, int descriptor) {
  const std::string message = Ballot{Ballot::Kind::step, round_, view_, {}, bytes}.encode();
  const Deadline deadline(mesh_.timeout());
  for (const int peer : ranks()) mesh_.send_ballot(peer, message, deadline, descriptor);
  await([&](int peer) {
    if (lost_ != view_) throw MoreAreLost{};
    std::list<Step>& steps = peers_[peer].steps;
    while (!steps.empty() && steps.front().ballot.lost != view_) steps.pop_front();
    return !steps.empty();
  });
  if (lost_ != view_) throw MoreAreLost{};
  std::vector<Frame> frames(mesh_.size());
  frames[mesh_.rank()].bytes = bytes;
  for (const int peer : ranks()) {
    if (peer == mesh_.rank()) continue;
    Step& step = peers_[peer].steps.front();
    frames[peer] = {FrameKind::ballot, std::move(step.ballot.bytes), std::move(step.descriptor)};
    peers_[peer].steps.pop_front();
  }
  return frames;
}

void Survivors::await(const std::function<bool(int)>& has_come) {
  const Deadline short_wait(std::min(mesh_.timeout() / 8, 0.1));
  Deadline deadline(mesh_.timeout());
  for (std::size_t known = lost_.size(); true;) {
    // Before listening, so that a rank which was stopped here blames nobody for that time.
    const auto now = Inquiry::Clock::now();
    const bool overdue = deadline.passed();
    listen();
    if (committed_) throw Committed{};
    std::vector<int> awaited;
    for (const int peer : members_) {
      if (peer != mesh_.rank() && !lost_.contains(peer) && !has_come(peer)) awaited.push_back(peer);
    }
    if (awaited.empty()) return;
    if (lost_.size() == known) give_up_on_late(awaited, now, overdue);
    if (std::exchange(known, lost_.size()) != lost_.size()) {
      deadline = Deadline(mesh_.timeout());
      continue;
    }
    // A peer that has met no error may be waiting for this rank in a kernel.
    if (short_wait.passed() && !std::exchange(announced_, true))
      mesh_.announce({fmt::format("Rank {} is waiting in recover().", mesh_.rank()), start_.culprits});
    mesh_.await_ballots();
    throw_if_interrupted();
  }
}

// One that answers questions may only be waiting for one that does not, so it gets more time if there is such a one.
void Survivors::give_up_on_late(const std::vector<int>& awaited, Inquiry::Clock::time_point now, bool overdue) {
  Inquiry& inquiry = mesh_.inquiry();
  const std::size_t known = lost_.size();
  // All the silent go at once. If a rank that is cut off named them one by one, and its first vote got through as the
  // link came back, the others would lose both it and the one that it named.
  const bool out_of_time = overdue || std::ranges::any_of(awaited, [&](int peer) {
                             return inquiry.silence_of(peer, now) > mesh_.timeout();
                           });
  for (const int peer : awaited) {
    inquiry.note_wait(peer);
    if (peers_[peer].ended || (out_of_time && inquiry.is_silent(peer, now))) lost_.insert(peer);
  }
  if (overdue && lost_.size() == known) lost_.insert(awaited.begin(), awaited.end());
}

// It ends with this rank's vote sent, and with all heard that was sent before that arrived.
void Survivors::listen() {
  do {
    vote();
    std::vector<Mesh::Ballots> all = mesh_.take_ballots();
    for (const int peer : members_) {
      std::deque<Frame>& frames = all[peer].frames;
      while (!frames.empty() && !committed_ && hear(peer, frames.front())) frames.pop_front();
      peers_[peer].ended = all[peer].ended;
      if (all[peer].has_ended_for_sure && frames.empty() && lost_.contains(peer) && !mesh_.is_rival(peer))
        fenced_.insert(peer);
      mesh_.put_back(peer, std::move(frames));
    }
    fenced_.merge(told_);
    told_.clear();
  } while (!committed_ && (own_vote_->lost != lost_ || own_vote_->fenced != fenced_));
}

/// False if it is for a later recovery.
bool Survivors::hear(int peer, Frame& frame) {
  Ballot ballot = Ballot::decode(frame.bytes, mesh_.size());
  const bool is_verdict = ballot.kind == Ballot::Kind::vote && ballot.lost.contains(mesh_.rank());
  if (ballot.kind == Ballot::Kind::recall || (!is_verdict && (ballot.round < round_ || lost_.contains(peer))))
    return true;
  if (!is_verdict && ballot.round > round_) return false;
  if (ballot.kind == Ballot::Kind::vote) {
    hear_vote(peer, std::move(ballot));
  } else if (ballot.kind == Ballot::Kind::step) {
    peers_[peer].steps.push_back({std::move(ballot), std::move(frame.descriptor)});
  } else {
    committed_ = ready_ && ballot.lost == view_;
  }
  return true;
}

void Survivors::hear_vote(int peer, Ballot vote) {
  if (!vote.lost.contains(mesh_.rank())) {
    lost_.insert(vote.lost.begin(), vote.lost.end());
    fenced_.insert(vote.fenced.begin(), vote.fenced.end());
    peers_[peer].vote = std::move(vote);
  } else if (mesh_.delivers_at_once(peer) && peer != start_.newcomer) {
    throw PeerError(fmt::format("recover on rank {0}: rank {1} has given it up, as it did not come in time. Close the "
                                "communicator. A new one can replace rank {0}.",
                                mesh_.rank(), peer),
                    {mesh_.rank()});
  } else {
    lost_.insert(peer);
    mesh_.note_rival(peer);
  }
}

// The lost get it too. One on this host will find it before it can finish a recovery of its own.
void Survivors::vote() {
  if (own_vote_ && own_vote_->lost == lost_ && own_vote_->fenced == fenced_) return;
  own_vote_ = {Ballot::Kind::vote, round_, lost_, fenced_};
  const std::string message = own_vote_->encode();
  for (const int peer : members_) {
    const bool sent = mesh_.send_ballot(peer, message, Deadline(0));
    if (sent && lost_.contains(peer) && mesh_.delivers_at_once(peer)) told_.insert(peer);
  }
}

}  // namespace warpwire::detail
