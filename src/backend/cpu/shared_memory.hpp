// Host memory that processes share through memfd.
#pragma once

#include "backend/backend.hpp"

namespace warpwire::detail {

/// What this process can still take, by the host's count and by its control group's limit.
std::size_t available_host_bytes();

/// The pages are taken now, so that running short is an error here and not a killed process later.
Allocation allocate_shared_memory(std::size_t bytes);

std::unique_ptr<AddressRange> reserve_host_addresses(std::size_t bytes);

}  // namespace warpwire::detail
