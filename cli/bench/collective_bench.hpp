// `warpwire bench all-reduce` and its kin: the communicator's calls, replayed from a graph.
#pragma once

#include <string>

#include "bench/setting.hpp"
#include "bench/sweep.hpp"
#include "collectives/arguments.hpp"
#include "warpwire/communicator.hpp"

namespace warpwire::bench {

struct CollectiveRequest {
  /// Those of the sweep, rounded down to whole elements for each rank. Throws InvalidArgument if none is left.
  std::vector<std::size_t> sizes(int ranks) const;

  detail::collectives::Kind kind = detail::collectives::Kind::all_reduce;
  Path path = Path::automatic;
  Sweep sweep{.min_bytes = 1 << 10, .max_bytes = 16 << 20};  ///< Of the larger array.
};

struct CollectiveResult {
  std::size_t bytes;
  double latency_us;
  double window_latency_us;  ///< With the input in a window.
  bool verified;
};

struct CollectiveReport {
  bool verified() const;

  CollectiveRequest request;
  Setting setting;
  std::vector<CollectiveResult> results;
};

/// Collective.
CollectiveReport run_collective_benchmark(Communicator& comm, const CollectiveRequest& request);

std::string as_table(const CollectiveReport& report);
std::string as_json(const CollectiveReport& report);

}  // namespace warpwire::bench
