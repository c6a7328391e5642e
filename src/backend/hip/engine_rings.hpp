#pragma once

#include <vector>

#include "backend/backend.hpp"

namespace warpwire::detail::hip {

/// `Backend::open_engine_rings`, but it throws Unsupported where it cannot, and then holds no more queues than before.
///
/// An engine has few queues, so a process makes those between two KFD nodes once, and keeps them until it ends.
std::vector<EngineRing> rings_from(Backend& backend, const BackendChoice& choice,
                                   std::span<const std::string> destinations);

}  // namespace warpwire::detail::hip
