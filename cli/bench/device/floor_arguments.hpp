#pragma once

#include <cstddef>
#include <cstdint>

#include "warpwire/detail/handles.hpp"

namespace warpwire::bench {

inline constexpr std::size_t kLineBytes = 128;
inline constexpr std::uint32_t kNoPlace = ~0U;

/// One phase of the floor: each token's row is copied to, or summed from, the places that a table lists.
struct FloorArguments {
  std::byte* window;
  const std::uint32_t* places;   ///< [tokens][fan_out]: lines from `window`, then kNoPlace.
  std::byte* rows;               ///< [tokens][row_stride]
  const std::uint32_t* sources;  ///< If not null, [tokens]: the rows lie at these lines instead.
  std::uint32_t row_stride;
  std::uint32_t row_bytes;  ///< A multiple of 16.
  std::uint32_t fan_out;
  std::uint32_t items;  ///< Pieces of all tokens.
  std::uint32_t pieces;
  std::uint32_t piece_bytes;
  std::uint32_t staging_bytes;
  std::uint64_t per_piece;  ///< 2^40 / pieces, rounded up, to divide by multiplying.
};

struct FloorPut {
  int peer;
  std::size_t to;
  std::size_t bytes;
};

/// The floor between nodes: all puts are posted, from the window's start, and then all flushed.
struct NetworkFloorArguments {
  detail::CommHandle comm;
  detail::WindowHandle window;
  const FloorPut* puts;
  int count;
};

}  // namespace warpwire::bench
