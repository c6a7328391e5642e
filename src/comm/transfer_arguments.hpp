// What the host passes to the kernels of its own put, get and wait_signal.
#pragma once

#include "warpwire/detail/handles.hpp"

namespace warpwire::detail {

struct TransferArguments {
  CommHandle comm;
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
  int peer;
  int slot;  ///< To signal afterwards, or kNoSlot. Only a kernel of one block can.
};

struct NetworkArguments {
  CommHandle comm;
  bool gets;
  WindowHandle remote;
  std::size_t remote_offset;
  WindowHandle local;
  std::size_t local_offset;
  std::size_t bytes;
  int peer;
  int slot;
};

struct WaitArguments {
  CommHandle comm;
  int source;
  int slot;
  std::uint64_t at_least;
};

}  // namespace warpwire::detail
