#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace warpwire::detail::cuda {

/// What all ranks of this process share on one GPU. It lasts until the process ends, because unloading a module or
/// unpinning a page waits for every running kernel, and another rank's may be waiting for this thread.
class Gpu {
 public:
  static Gpu& open(int ordinal);

  const DeviceInfo& info() const { return info_; }
  CUdevice device() const { return device_; }
  CUcontext context() const { return context_; }
  /// Of shareable memory on this GPU.
  CUmemAllocationProp allocation_properties() const;

  /// The first call for a program loads all its kernels, so that no launch has to.
  std::optional<CUfunction> function(const Program& program, const char* kernel);
  PinnedPage pinned_page();

 private:
  explicit Gpu(int ordinal);
  int attribute(CUdevice_attribute which) const;
  CUmodule load_module(const Program& program) const;

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  DeviceInfo info_;
  std::mutex mutex_;
  std::map<const void*, CUmodule> modules_;
  std::vector<std::byte*> spare_pages_;
};

}  // namespace warpwire::detail::cuda
