#pragma once

#include "bench/device/floor_arguments.hpp"
#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"
#include "bench/workload.hpp"

namespace warpwire::bench {

/// The floor of an exchange between nodes: the rows that must cross the network, in one put for each node and way, with
/// no routing, no forwarding and no synchronisation.
class NetworkFloor {
 public:
  /// Collective. The first round has the most tokens.
  NetworkFloor(Communicator& comm, const Config& config, const std::vector<const Round*>& rounds);

  /// Collective. Checks what the first round writes through `patterns`.
  void verify(Patterns& patterns);
  /// Pass i is a round trip of round i, and so on round the list.
  Trial round_trip() const;

 private:
  std::vector<FloorPut> puts_of(int rank, const Round& round) const;

  Communicator& comm_;
  const Round& first_;
  std::size_t out_bytes_;  ///< Of a row.
  std::size_t back_bytes_;
  std::size_t box_bytes_;  ///< The window has the source, and then a box for each inlet and each node.
  detail::KernelEntry kernel_;
  Window window_;
  std::vector<View> puts_;  ///< For each round.
};

}  // namespace warpwire::bench
