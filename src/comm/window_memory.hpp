// Makes windows: each rank shares one allocation, and maps those of its node side by side.
#pragma once

#include <functional>
#include <vector>

#include "comm/comm_state.hpp"
#include "comm/shareable.hpp"

namespace warpwire::detail {

/// One rank's hold on a window's memory.
struct WindowMemory {
  WindowMemory() = default;
  WindowMemory(const WindowMemory&) = delete;
  WindowMemory& operator=(const WindowMemory&) = delete;
  ~WindowMemory() {
    if (const auto shared = exposures.lock()) shared->forget(serial);
  }

  /// Null for a rank on another node.
  std::byte* address_of(int rank) const { return starts[rank] == kUnreachable ? nullptr : handle.base + starts[rank]; }
  std::byte* local() const { return address_of(handle.rank); }

  WindowHandle handle{};
  std::uint64_t serial = 0;  ///< The same on every rank, and never 0.
  bool registered = false;
  std::vector<std::int64_t> starts;
  std::shared_ptr<AddressRange> range;
  std::shared_ptr<const Shareable> own;
  std::shared_ptr<std::byte> device_starts;
  std::weak_ptr<Exposures> exposures;
};

struct WindowState {
  std::shared_ptr<CommState> comm;
  std::shared_ptr<const WindowMemory> memory;
};

/// Collective. `initialise` gets this rank's zero-filled memory before any peer can use it.
std::shared_ptr<const WindowMemory> allocate_window(CommState& comm, std::string_view operation, std::size_t nbytes,
                                                    const std::function<void(std::byte*)>& initialise = {});

/// Collective.
std::shared_ptr<const WindowMemory> register_window(CommState& comm, void* data, std::size_t nbytes);

}  // namespace warpwire::detail
