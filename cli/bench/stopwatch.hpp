#pragma once

#include <functional>
#include <vector>

#include "bench/ranks.hpp"

namespace warpwire::bench {

double median(std::vector<double> values);

/// Work to time. `queue(pass)` queues one pass of it on the communicator's stream.
struct Trial {
  std::function<void(int pass)> queue;
  /// Whether the ranks meet on the device first. If not, a rank may have nothing to do.
  bool gated = true;
  bool takes_part = true;
};

/// Times graphs of many passes by the device's clock, from the first rank's start to the last rank's end.
class Stopwatch {
 public:
  explicit Stopwatch(Communicator& comm);

  /// Collective. The median microseconds of a pass, for each trial. The trials take turns, so that a change in the
  /// machine's speed touches all alike.
  std::vector<double> measure(const std::vector<Trial>& trials, int passes, int replays);

  /// Collective. The microseconds of at least `samples` passes, each on its slowest rank. The clock is read after each.
  std::vector<double> time_each(const Trial& trial, int passes, int samples);

 private:
  /// How often a graph is replayed in a row, of which the last counts.
  int runs_for(int passes) const;
  /// Of the last of `runs` replays in a row.
  double replay_us(const detail::Graph& graph, bool takes_part, int runs);

  Communicator& comm_;
  detail::KernelEntry gate_;
  detail::KernelEntry stamp_;
  View stamps_;
};

}  // namespace warpwire::bench
