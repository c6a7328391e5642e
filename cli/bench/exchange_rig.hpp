#pragma once

#include "bench/patterns.hpp"
#include "bench/workload.hpp"

namespace warpwire::bench {

/// An exchange and the arrays that one rank passes to it, used through the public API alone.
class ExchangeRig {
 public:
  /// Collective.
  ExchangeRig(Communicator& comm, const Config& config, int tokens_per_rank);

  /// Collective. Uploads this rank's ids and weights of all rounds, which must outlive the rig.
  void load(const std::vector<Round>& rounds);

  Dispatched dispatch(std::size_t round);
  /// Of whatever lies in the exchange's `output`.
  void combine(const Routing& routing);

  /// Collective. Runs a round on new data, into poisoned buffers. The rows are checked through `patterns`, and the
  /// result tells whether all else that came is right.
  bool run_checked(std::size_t round, Patterns& patterns);

 private:
  bool describes_rows(const Round& round, const Dispatched& got);

  Communicator& comm_;
  const Config& config_;
  MoeExchange exchange_;
  std::size_t round_slots_;
  const std::vector<Round>* rounds_ = nullptr;
  View x_;
  View scales_;
  View out_;
  View ids_;
  View weights_;
  Dispatched last_;
};

}  // namespace warpwire::bench
