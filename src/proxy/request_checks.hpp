// The proxy trusts no request: a kernel's handles may be stale or damaged, and over TCP nothing else checks a range.
#pragma once

#include "comm/window_memory.hpp"

namespace warpwire::detail {

/// Throws InvalidArgument unless its verb, peer, queue and slots exist.
void check_fields(const CommState& comm, const Request& request);

/// Throws InvalidArgument unless the window is still mapped, and has these bytes.
std::shared_ptr<const WindowMemory> window_holding(CommState& comm, WindowPlace place, std::uint64_t bytes);

}  // namespace warpwire::detail
