#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "backend/gpu/vendor.hpp"

namespace warpwire::detail::WW_VENDOR {

/// What all ranks of this process share on one GPU. It lasts until the process ends, because unloading a module or
/// unpinning a page waits for every running kernel, and another rank's may be waiting for this thread.
class Gpu {
 public:
  /// Throws Unsupported if there is no driver or no usable GPU.
  static Gpu& open(const BackendChoice& choice);
  static int count();

  const DeviceInfo& info() const { return device_.info; }
  Context context() const { return device_.context; }
  const MemoryProperties& shareable_memory() const { return device_.shareable_memory; }
  bool frees_addresses() const { return device_.frees_addresses; }

  /// The first call for a program loads all its kernels, so that no launch has to.
  std::optional<Function> function(const Program& program, const char* kernel);
  PinnedPage pinned_page();

 private:
  explicit Gpu(OpenedDevice device);

  OpenedDevice device_;
  std::mutex mutex_;
  std::map<const Program*, Module> modules_;
  std::vector<std::byte*> spare_pages_;
};

}  // namespace warpwire::detail::WW_VENDOR
