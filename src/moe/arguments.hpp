// What the host passes to the exchange's kernels.
#pragma once

#include "moe/table.hpp"

namespace warpwire::detail::moe {

/// The same for every call on one buffer of an exchange.
struct Site {
  CommHandle comm;
  WindowHandle window;
  Shape shape;
  ControlOffsets control;
  BufferOffsets arrays;
  Table table;
  int buffer;
  std::uint32_t options;  ///< A hash of those that ranks must agree on.
  std::uint32_t salt;     ///< For tags. It is the same on all ranks, and differs between buffers and windows.
  bool shared;            ///< Whether other exchanges may use the window.
};

/// How rows are cut into pieces for warps. It changes the speed, and never the result.
struct Cut {
  int pieces;                ///< In a row.
  int parts;                 ///< Of a row: those pieces, and whatever goes with it and not with its bundle.
  std::uint32_t piece_size;  ///< In bytes, or in values where the row is being quantised or summed from that.
};

/// How the parts of all rows, counted through, fall to warps. Block b starts at part b * spacing, and its first `warps`
/// take one each. They then go on in steps, while they are within `reach` of that start.
struct Deal {
  int spacing;
  int warps;
  int step_rows;
  int step_parts;
  int reach;
  bool drawn;  ///< Whether a warp instead draws each part after its first. Only the bulk kernels can.
};

/// Which halves of a call a kernel runs.
struct Halves {
  bool send;
  bool receive;
};

struct DispatchArguments {
  Site site;
  Halves halves;
  Cut cut;
  Deal deal;
  /// If not 0, each block counts the tokens of so many experts as it plans, and announces its own rows.
  int tallied;
  /// Whether the last block posts the counts, and not the first. Once they have come, all of a peer's blocks then have
  /// their SMs, so the next kernel cannot take one that a peer on the same GPU needs. With the first, blocks that wait
  /// for no rows may run in waves beside other kernels.
  bool posts_last;
  Cut local_cut;                ///< For the receiver's own copies.
  std::uint32_t staging_bytes;  ///< For each warp.
  int tokens;
  int max_tokens;
  int capacity;
  int room;  ///< `capacity`, or the rows of `out` if those are fewer.
  const std::byte* x;
  const std::byte* scales;
  const std::byte* extra;
  const float* weights;
  const void* ids;
  int id_bytes;           ///< Of `ids`.
  int received_id_bytes;  ///< Of the ids that this rank receives.
  bool ids_are_written;   ///< Whether the caller may change those.
  bool arranges;          ///< Whether the receiver has work to do on its rows.
  std::byte* out;
  std::int64_t out_rows;
  std::uint64_t serial;
  const RoutingHeader* replayed;  ///< The routing that `ids` come from, if any.

  WW_HOST_DEVICE Contents contents_with(int rows) const {
    return {serial, rows, ids_are_written ? 0 : received_id_bytes};
  }
};

/// Before a call across nodes in a shared window.
struct TurnArguments {
  Site site;
  bool of_dispatch;
};

struct ByteCopy {
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;
};

struct CombineArguments {
  WW_HOST_DEVICE bool has_saved_routing() const { return (routing_serial & RoutingHeader::kSaved) != 0; }

  Site site;
  Halves halves;
  Cut cut;
  Deal deal;
  std::uint32_t staging_bytes;
  int tokens;
  const std::byte* y;
  std::int64_t y_rows;
  bool spares_own_rows;  ///< Those that this rank sent itself are read from `y`, and not brought into the buffer.
  const float* weights;
  const std::byte* biases[kMaxBiases];
  int bias_count;
  int kept_count;
  ByteCopy kept[1 + kMaxBiases];  ///< Inputs that the send half keeps for the other.
  std::byte* out;
  const std::byte* routing;
  std::uint64_t routing_serial;
  std::uint64_t serial;
};

/// One array of a Dispatched, and where its copy goes.
struct ArrayCopy {
  const std::byte* from;
  std::byte* to;
  std::size_t rows;
  std::size_t row_bytes;
  bool zero_unused;  ///< Rows not in use are not read, and become zeros.
};

inline constexpr int kMaxArrayCopies = 10;

struct SaveArguments {
  CommHandle comm;
  const std::byte* from;
  std::byte* to;  ///< Null if only arrays are wanted.
  std::size_t bytes;
  const State* state;
  std::uint64_t serial;        ///< Of the dispatch.
  std::uint64_t saved_serial;  ///< What the copy's gets.
  int array_count;
  ArrayCopy arrays[kMaxArrayCopies];
};

}  // namespace warpwire::detail::moe
