#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

namespace warpwire::detail {

/// Finds the rank at the end of a chain of waits. A rank that has long waited for a peer asks that peer's control
/// thread whom it is waiting for, and gives the answer when it is asked itself. Any thread may call it.
class Inquiry {
 public:
  using Clock = std::chrono::steady_clock;

  Inquiry(int rank, int size, double timeout) : rank_(rank), timeout_(timeout), peers_(size) {}

  /// A wait for the peer is going on.
  void note_wait(int peer);
  /// The peers to ask now. Each has at most one question open, so that a stopped one's socket does not fill.
  std::vector<int> take_due_questions();
  /// The rank that holds this one up, or else this one.
  int answer_to(int asker);
  void hear_answer(int peer, int culprit);
  void forget(int peer);

  /// The peer itself, unless it says that it waits for another.
  int culprit_behind(int peer);
  /// The seconds for which a question has been open at that time.
  double silence_of(int peer, Clock::time_point now);
  /// Whether it is stopped or cut off, and so not just waiting or busy.
  bool is_silent(int peer, Clock::time_point now);

 private:
  struct Peer {
    std::optional<Clock::time_point> awaited;
    Clock::time_point asked;
    bool owes_answer = false;
    int culprit = -1;
  };

  bool is_awaited(const Peer& peer, Clock::time_point now) const;
  bool is_overdue(const Peer& peer, Clock::time_point now) const;
  int culprit_of(int peer, Clock::time_point now) const;

  int rank_;
  double timeout_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
};

}  // namespace warpwire::detail
