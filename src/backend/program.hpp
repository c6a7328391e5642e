// For a source file of kernels that `warpwire_add_program` in cmake/Programs.cmake compiles for every target.
//
//   WW_PROGRAM_KERNEL void work(Arguments arguments) { ... }
//   WW_PROGRAM(WW_ENTRY(work))
#pragma once

#include "warpwire/device/target.hpp"

#if defined(WW_HOST_TARGET)

#define WW_PROGRAM_KERNEL static
#define WW_ROOMY_KERNEL static
#define WW_IN_PLACE
#define WW_ENTRY(kernel) \
  ::warpwire::detail::NamedKernel { #kernel, ::warpwire::target::entry_of(kernel) }
// It stands outside any namespace. The build chooses the function's name.
#define WW_PROGRAM(...)                                                      \
  ::warpwire::detail::KernelTable WW_KERNEL_TABLE() {                        \
    static const ::warpwire::detail::NamedKernel kKernels[] = {__VA_ARGS__}; \
    return kKernels;                                                         \
  }

#else

// WW_IN_PLACE is for a parameter that is passed on by reference, which would otherwise be copied to local memory.
// A WW_ROOMY_KERNEL needs many registers, so its blocks have at most DeviceInfo::roomy_threads.
#if defined(__HIP__)
#define WW_MOST_THREADS(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define WW_IN_PLACE const
#define WW_ROOMY_KERNEL extern "C" WW_KERNEL WW_MOST_THREADS(::warpwire::detail::kRoomyAmdThreads)
#else
#define WW_MOST_THREADS(threads) __launch_bounds__(threads, 1)
#define WW_IN_PLACE const __grid_constant__
#define WW_ROOMY_KERNEL extern "C" WW_KERNEL WW_MOST_THREADS(::warpwire::detail::kRoomyNvidiaThreads)
#endif

// A GPU's driver finds kernels by name.
#define WW_PROGRAM_KERNEL_OF(warps) extern "C" WW_KERNEL WW_MOST_THREADS((warps) * ::warpwire::target::kWarpSize)
#define WW_PROGRAM_KERNEL WW_PROGRAM_KERNEL_OF(::warpwire::target::kMaxWarps)
#define WW_PROGRAM(...)

#endif
