#pragma once

#include "warpwire/detail/handles.hpp"
#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

/// A range of a window. A channel's call says on which rank, and checks it.
struct Slice {
  detail::WindowHandle window;
  std::size_t offset;
  std::size_t bytes;
};

/// A window as kernels see it. Pass `window.handle()` for it.
class DeviceWindow {
 public:
  WW_HOST_DEVICE DeviceWindow(const detail::WindowHandle& handle) : handle_(handle) {}

  WW_DEVICE std::size_t nbytes() const { return handle_.nbytes; }
  WW_DEVICE Slice slice(std::size_t offset, std::size_t bytes) const { return {handle_, offset, bytes}; }

  /// Whether `rank` is one of the local team.
  WW_DEVICE bool reaches(int rank) const {
    return rank >= 0 && rank < handle_.ranks &&
           (handle_.starts == nullptr || handle_.starts[rank] != detail::kUnreachable);
  }

  /// A plain pointer, `offset` bytes into the memory of a rank that the window `reaches`. Nothing is checked.
  template <class T = std::byte>
  WW_DEVICE T* peer(int rank, std::size_t offset = 0) const {
    const auto start =
        handle_.starts == nullptr ? rank * static_cast<std::int64_t>(handle_.stride) : handle_.starts[rank];
    return reinterpret_cast<T*>(handle_.base + start + offset);
  }

  template <class T = std::byte>
  WW_DEVICE T* local(std::size_t offset = 0) const {
    return reinterpret_cast<T*>(handle_.own + offset);
  }

 private:
  detail::WindowHandle handle_;
};

}  // namespace WW_TARGET
}  // namespace warpwire
