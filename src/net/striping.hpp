#pragma once

#include "net/transport.hpp"

namespace warpwire::detail {

/// One transport that cuts each large transfer into a piece for each of these. UCX itself does not over TCP, once it
/// handles a peer's failure. Both ends of a connection must have as many.
std::unique_ptr<Transport> stripe_over(std::vector<std::unique_ptr<Transport>> stripes);

}  // namespace warpwire::detail
