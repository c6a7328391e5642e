#pragma once

#include <string>

#include "bench/ranks.hpp"

namespace warpwire::bench {

/// Where the figures were taken.
struct Setting {
  static Setting of(const Communicator& comm) {
    return {comm.backend(), backend_of(comm).device().name, comm.size(),
            detail::state_of(comm)->membership().crowding.on_device};
  }

  bool shares_gpu() const { return backend != "cpu" && ranks_on_device > 1; }
  std::string sharing_note() const {
    return std::to_string(ranks_on_device) +
           " ranks share one GPU, so these figures show software overhead and not a link's speed.\n";
  }
  /// For the foot of a table.
  std::string caveat() const { return shares_gpu() ? "\n" + sharing_note() : ""; }

  std::string backend;
  std::string device;
  int ranks;
  int ranks_on_device;
};

}  // namespace warpwire::bench
