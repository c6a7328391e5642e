#pragma once

#include "warpwire/detail/handles.hpp"
#include "warpwire/path.hpp"

namespace warpwire::bench {

enum class Primitive { put, get, barrier };
enum class Callers { thread, warp, block };

/// What the flags say of how transfers are made.
struct Manner {
  Primitive primitive = Primitive::put;
  Path path = Path::automatic;
  Callers callers = Callers::block;
  bool by_signal = false;  ///< Whether a signal tells that a transfer is complete. If not, a flush does.
  bool one_commit = false;
  int parts = 1;  ///< Operations in a transfer.
};

struct Span {
  std::uint64_t start_ns;
  std::uint64_t end_ns;
};

struct ChannelArguments {
  detail::CommHandle comm;
  detail::WindowHandle source;
  detail::WindowHandle destination;
  Manner manner;
  std::size_t bytes;
  std::size_t piece_bytes;  ///< Of one operation: all blocks' parts share the bytes out in whole vectors.
  int batch;                ///< Transfers in a round, which is completed once.
  int warm_up_rounds;
  int rounds;
  int first_slot;                ///< Each block has its own.
  std::uint64_t signals_so_far;  ///< In each of those slots.
  Span* spans;                   ///< For each block: when its timed rounds ran.
};

}  // namespace warpwire::bench
