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

/// The most nodes whose parts a rank can sum.
inline constexpr int kMaxSummedNodes = 128;

/// What stands for a Desk and its staging where the ranks span nodes. Each array of mailboxes and each area is there
/// twice, for the two parities of the epoch.
struct Station {
  WW_HOST_DEVICE constexpr Station(std::size_t ranks, Spread spread)
      : slots(static_cast<std::size_t>(spread.inlets()) * spread.largest_node),
        area_bytes(slots * kLeastSlotBytes > kStagingBytes ? slots * kLeastSlotBytes : kStagingBytes),
        row_bytes((ranks * sizeof(std::uint64_t) + 127) / 128 * 128),
        their_terms(kPosts + 2 * kMeetings * row_bytes),
        areas(their_terms + sizeof(Terms) / sizeof(std::uint64_t) * row_bytes),
        bytes(areas + 2 * kAreas * area_bytes) {}

  enum Meeting : std::uint8_t { kShown, kCrossed, kLanded, kMeetings };
  enum Area : std::uint8_t { kShownParts, kOutbox, kInbox, kAreas };

  WW_HOST_DEVICE constexpr std::size_t post(Meeting meeting, std::uint64_t epoch, int source) const {
    return kPosts + (2 * static_cast<std::size_t>(meeting) + epoch % 2) * row_bytes + source * sizeof(std::uint64_t);
  }
  WW_HOST_DEVICE constexpr std::size_t area(Area which, std::uint64_t epoch) const {
    return areas + (2 * static_cast<std::size_t>(which) + epoch % 2) * area_bytes;
  }

  static constexpr std::size_t kEpoch = 0;
  static constexpr std::size_t kOwnTerms = 8;
  static constexpr std::size_t kPosts = 128;
  static constexpr std::size_t kLeastSlotBytes = 4096;

  std::size_t slots;  ///< The most chunks in an area: one for each client and rank of a node.
  std::size_t area_bytes;
  std::size_t row_bytes;
  std::size_t their_terms;  ///< [ranks], written only when the tags differ.
  std::size_t areas;
  std::size_t bytes;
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
