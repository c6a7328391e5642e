// How a kernel and its arguments reach a backend.
#pragma once

#include <cstddef>
#include <span>

#include "warpwire/detail/signature.hpp"

namespace warpwire::detail {

/// In a block of so many threads, each may have 256 registers on an AMD GPU. With 1024 it has 128.
inline constexpr int kRoomyAmdThreads = 512;
/// Likewise 80 on an NVIDIA GPU, and not 64.
inline constexpr int kRoomyNvidiaThreads = 768;

struct BlockPlace {
  int index;
  int blocks;
  int warps;
};

struct KernelEntry {
  /// A host function, or the GPU driver's handle of a kernel.
  void* function = nullptr;
  /// Host targets only: runs one block of `function` on the calling thread.
  void (*run_block)(void* function, void* const* arguments, BlockPlace place) = nullptr;
  /// Whether `await_previous_kernel` does anything in the code that was loaded.
  bool can_start_early = false;
};

struct KernelArgument {
  void* value;
  std::size_t bytes;
};

struct NamedKernel {
  const char* name;
  KernelEntry entry;
};

using KernelTable = std::span<const NamedKernel>;

}  // namespace warpwire::detail
