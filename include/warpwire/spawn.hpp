#pragma once

#include <functional>
#include <string>

#include "warpwire/communicator.hpp"

namespace warpwire {

struct SpawnOptions {
  std::string backend = "auto";
  /// Deals the ranks, in equal runs, into this many pretended nodes.
  int nodes = 1;
  double timeout = 60.0;
  NetworkOptions network{};
};

/// Runs `fn` on each of `ranks` threads, each with a communicator and a stream of its own, and waits for their
/// work. If ranks throw, it throws what the first to fail threw. An error that a rank has caught is not thrown
/// again. For ranks as processes, see `warpwire run`.
void spawn(const std::function<void(Communicator&)>& fn, int ranks, const SpawnOptions& options = {});

}  // namespace warpwire
