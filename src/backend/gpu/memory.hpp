// Shareable GPU memory, through the driver's virtual-memory calls.
#pragma once

#include "backend/gpu/gpu.hpp"

namespace warpwire::detail::WW_VENDOR {

/// One reference to it. Descriptors and mappings hold their own.
struct PhysicalMemory {
  PhysicalMemory() = default;
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory();

  Descriptor exported() const;

  MemoryHandle value{};
};

Allocation allocate_shareable(const Gpu& gpu, std::size_t bytes);
std::unique_ptr<AddressRange> reserve_addresses(const Gpu& gpu, std::size_t bytes);

}  // namespace warpwire::detail::WW_VENDOR
