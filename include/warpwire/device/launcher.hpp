#pragma once

#include <array>
#include <memory>
#include <type_traits>

#include "warpwire/communicator.hpp"
#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

/// The backend that runs the kernels of this source file: "cuda" under nvcc, "hip" under hipcc, else "cpu".
inline constexpr const char* kTargetBackend = target::kBackend;

/// Launches a WW_KERNEL function on a communicator's device.
///
/// Making one loads the kernel, which on a GPU can wait for running kernels. So make all launchers before the first
/// launch of a kernel that waits for a peer.
template <class... Parameters>
class Launcher {
 public:
  static_assert(sizeof...(Parameters) <= detail::kMaxKernelArguments);
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's arguments are copied as bytes");

  Launcher(const Communicator& comm, void (*kernel)(Parameters...))
      : comm_(detail::state_of(comm)),
        kernel_(detail::adopt_kernel(*comm_, kTargetBackend, target::entry_of(kernel))) {}

  void operator()(const LaunchOptions& options, Parameters... values) const {
    const std::array<detail::KernelArgument, sizeof...(Parameters)> arguments{{{&values, sizeof(Parameters)}...}};
    detail::launch_kernel(*comm_, kernel_, options, arguments);
  }

 private:
  std::shared_ptr<detail::CommState> comm_;
  detail::KernelEntry kernel_;
};

}  // namespace WW_TARGET
}  // namespace warpwire
