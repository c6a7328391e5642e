// What each vendor does in its own way, in vendor.cpp of its own folder.
#pragma once

#include <mutex>

#include "backend/backend.hpp"
#include "backend/gpu/driver.hpp"

namespace warpwire::detail::WW_VENDOR {

struct OpenedDevice {
  DeviceInfo info;
  Context context;
  MemoryProperties shareable_memory;
  bool frees_addresses;  ///< If not, a range's addresses stay reserved until the process ends.
};

/// For dlsym. Throws Unsupported if there is none.
void* open_library();
const char* error_name(const Driver& calls, Result result);

/// The one that the caller has chosen with the vendor's own calls, if that can be told.
std::optional<int> current_ordinal();
/// Throws Unsupported for a GPU that will not do.
OpenedDevice open_device(int ordinal, const std::string& sysfs);

// The device's context is current for the rest.

/// With all its kernels ready to launch. Throws Unsupported if it has none for the device.
Module load_program(const DeviceInfo& device, const Program& program);

/// Held while shareable memory is made, imported or mapped.
std::unique_lock<std::mutex> lock_mappings();
/// What `import_memory` takes for a descriptor.
void* shareable_handle(int& descriptor);
DevicePointer allocate_on_stream(std::size_t bytes, NativeStream stream);

/// Either end may be the host's or a device's.
void queue_any_copy(void* to, const void* from, std::size_t bytes, NativeStream stream);
/// Between ranges of device memory, on a copy engine.
void queue_engine_copy(CopyEngine::Copy copy, NativeStream stream);
/// Queues them in one call, or returns false.
bool queue_copies_at_once(std::span<const CopyEngine::Copy> copies, NativeStream stream);
void queue_stores(std::span<const CopyEngine::Store> stores, NativeStream stream);

}  // namespace warpwire::detail::WW_VENDOR
