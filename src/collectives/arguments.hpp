// The collectives' workspace, and what the host passes to their kernels.
#pragma once

#include "warpwire/detail/handles.hpp"
#include "warpwire/dtype.hpp"

namespace warpwire::detail::collectives {

inline constexpr int kMaxBlocks = 32;
/// For each block and parity of the epoch: the mailboxes that take pushed words, and the bytes shown to peers.
inline constexpr int kWords = 8192;
inline constexpr std::uint32_t kStagingBytes = 256 << 10;
/// Mailboxes compare 32 bits of an epoch, so those that lie unused are stamped anew after so many.
inline constexpr std::uint64_t kEpochsBetweenStamps = std::uint64_t{1} << 30;

enum class Kind { all_reduce, reduce_scatter, all_gather, all_to_all };

WW_HOST_DEVICE constexpr const char* name_of(Kind kind) {
  if (kind == Kind::all_reduce) return "all_reduce";
  if (kind == Kind::reduce_scatter) return "reduce_scatter";
  return kind == Kind::all_gather ? "all_gather" : "all_to_all";
}
WW_HOST_DEVICE constexpr bool sums(Kind kind) { return kind == Kind::all_reduce || kind == Kind::reduce_scatter; }

/// What all ranks of a call must agree on.
struct Terms {
  std::uint64_t bytes;  ///< Of `x`.
  Kind kind;
  Dtype dtype;  ///< u8 where nothing is summed.
  bool by_engine;

  WW_HOST_DEVICE bool same_as(const Terms& other) const {
    return bytes == other.bytes && kind == other.kind && dtype == other.dtype && by_engine == other.by_engine;
  }
};

/// Where one block meets the blocks of its number on the other ranks. The workspace has a desk for each block, and
/// then the staging of each.
struct Desk {
  std::uint64_t epoch;  ///< The meetings so far.
  Terms terms;          ///< Written only when the tags differ.
  alignas(128) std::uint64_t posts[2][kMaxLocalRanks];
  alignas(128) std::uint64_t words[2][kWords];
};

/// Where each rank's `x` lies, if in a window: at `offset + rank * rank_step`.
struct Place {
  bool in_window;
  bool holds_sums;  ///< The call is an all-reduce in place.
  WindowHandle window;
  std::size_t offset;
  std::size_t rank_step;
};

/// The larger of `x` and `out` is cut into a part for each rank. A block handles the same range of every part.
struct Cut {
  std::size_t whole_bytes;
  std::size_t part_bytes;     ///< Only in an all-reduce may the last parts be shorter.
  std::size_t block_bytes;    ///< Of each part.
  std::uint32_t chunk_bytes;  ///< Of each part, in the staging at one time.
};

struct Arguments {
  CommHandle comm;
  WindowHandle workspace;
  std::size_t staging_offset;
  Terms terms;
  std::uint32_t tag;  ///< A hash of the terms and the place.
  const std::byte* x;
  std::byte* out;
  Cut cut;
  Place place;
};

}  // namespace warpwire::detail::collectives
