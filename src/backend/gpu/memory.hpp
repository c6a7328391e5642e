// Shareable GPU memory, through the driver's virtual-memory calls.
#pragma once

#include "backend/gpu/gpu.hpp"

namespace warpwire::detail::WW_VENDOR {

Allocation allocate_shareable(const Gpu& gpu, std::size_t bytes);
std::unique_ptr<AddressRange> reserve_addresses(const Gpu& gpu, std::size_t bytes);
std::optional<ForeignAllocation> export_allocation_at(const Gpu& gpu, void* address);

}  // namespace warpwire::detail::WW_VENDOR
