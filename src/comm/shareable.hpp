// Memory that the library allocated and can hand to peers.
#pragma once

#include "backend/backend.hpp"

namespace warpwire::detail {

/// Throws what a driver's failure to get `bytes` really means. It is OutOfMemory only if they are not free.
[[noreturn]] void explain_memory_failure(const DriverError& error, Backend& backend, std::size_t bytes);

/// Rounds up to the device's granularity.
Allocation allocate_explained(Backend& backend, std::size_t bytes);

/// An allocation and where this process has it mapped. While one lives, `find` knows its addresses.
class Shareable {
 public:
  static std::shared_ptr<const Shareable> enrol(Allocation allocation, std::string device,
                                                std::shared_ptr<AddressRange> range, std::byte* base,
                                                std::size_t nbytes);
  /// Mapped for this rank alone, and zero-filled.
  static std::shared_ptr<const Shareable> allocate(Backend& backend, std::size_t bytes);
  /// The allocation on the backend's device that holds `address`, whoever made it; null if none that is shareable.
  static std::shared_ptr<const Shareable> find(Backend& backend, void* address);

  Allocation allocation;
  std::string device;
  std::shared_ptr<AddressRange> range;  ///< Null where the caller has mapped it.
  std::byte* base;
  std::size_t nbytes;  ///< What was asked for, before rounding up.
};

}  // namespace warpwire::detail
