#pragma once

#include "warpwire/network_options.hpp"

namespace warpwire::detail {

inline constexpr int kMaxProxyThreads = 16;

/// Fills in from the environment what is not set. Throws InvalidArgument for a value that is out of range.
NetworkOptions with_environment(NetworkOptions options);

/// Throws InvalidArgument, which lists the names.
Connections parse_connections(std::string_view name);

}  // namespace warpwire::detail
