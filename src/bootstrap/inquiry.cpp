#include "bootstrap/inquiry.hpp"

#include <algorithm>

namespace warpwire::detail {
namespace {

// A wait that has not shown itself for so long has ended.
constexpr double kWaitShowsWithin = 0.25;

double seconds_between(Inquiry::Clock::time_point then, Inquiry::Clock::time_point now) {
  return std::chrono::duration<double>(now - then).count();
}

}  // namespace

void Inquiry::note_wait(int peer) {
  const std::lock_guard lock(mutex_);
  if (peer != rank_) peers_[peer].awaited = Clock::now();
}

bool Inquiry::is_awaited(const Peer& peer, Clock::time_point now) const {
  return peer.awaited && seconds_between(*peer.awaited, now) < kWaitShowsWithin;
}

bool Inquiry::is_overdue(const Peer& peer, Clock::time_point now) const {
  return peer.owes_answer && seconds_between(peer.asked, now) > timeout_ / 4;
}

std::vector<int> Inquiry::take_due_questions() {
  const auto now = Clock::now();
  const std::lock_guard lock(mutex_);
  std::vector<int> due;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (!is_awaited(peer, now)) {
      peer.culprit = -1;
    } else if (!peer.owes_answer && seconds_between(peer.asked, now) > std::min(timeout_ / 16, kWaitShowsWithin)) {
      peer.asked = now;
      peer.owes_answer = true;
      due.push_back(rank);
    }
  }
  return due;
}

int Inquiry::culprit_of(int peer, Clock::time_point now) const {
  const Peer& known = peers_[peer];
  return is_overdue(known, now) || known.culprit < 0 || known.culprit == rank_ ? peer : known.culprit;
}

int Inquiry::answer_to(int asker) {
  const auto now = Clock::now();
  const std::lock_guard lock(mutex_);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != asker && is_awaited(peers_[peer], now) && culprit_of(peer, now) != asker) return culprit_of(peer, now);
  }
  return rank_;
}

void Inquiry::hear_answer(int peer, int culprit) {
  const std::lock_guard lock(mutex_);
  peers_[peer].owes_answer = false;
  peers_[peer].culprit = culprit < std::ssize(peers_) ? culprit : -1;
}

void Inquiry::forget(int peer) {
  const std::lock_guard lock(mutex_);
  peers_[peer] = {};
}

int Inquiry::culprit_behind(int peer) {
  const std::lock_guard lock(mutex_);
  return culprit_of(peer, Clock::now());
}

double Inquiry::silence_of(int peer, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  return peers_[peer].owes_answer ? seconds_between(peers_[peer].asked, now) : 0;
}

bool Inquiry::is_silent(int peer, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  return is_overdue(peers_[peer], now);
}

}  // namespace warpwire::detail
