// What the host passes to the exchange's kernels.
#pragma once

#include "moe/layout.hpp"

namespace warpwire::detail::moe {

/// The same for every call of an exchange.
struct Site {
  CommHandle comm;
  WindowHandle workspace;
  Shape shape;
  Layout layout;
};

/// How rows are cut into pieces for warps. It changes the speed, and never the result.
struct Cut {
  int pieces;  ///< In a row.
  int parts;   ///< Of a token: those pieces, and in a dispatch whatever else travels with it.
  std::uint32_t piece_bytes;
  std::uint32_t staging_bytes;  ///< For each warp.
};

struct DispatchArguments {
  Site site;
  Cut cut;
  int tokens;
  const std::byte* x;
  const std::byte* scales;
  const float* weights;
  const void* ids;
  int id_bytes;           ///< Of `ids`.
  int received_id_bytes;  ///< Of the ids that this rank receives.
  std::uint64_t serial;
  std::uint32_t exchange_number;
  const RoutingHeader* replayed;  ///< The routing that `ids` come from, if any.
};

struct CombineArguments {
  Site site;
  Cut cut;
  int tokens;
  const std::byte* y;
  std::int64_t y_rows;
  std::byte* out;
  const std::byte* routing;
  std::uint64_t serial;  ///< What the routing's header must hold.
};

/// One array of a Dispatched, and where its copy goes.
struct ArrayCopy {
  const std::byte* from;
  std::byte* to;
  std::size_t rows;
  std::size_t row_bytes;
  bool zero_unused;  ///< Rows past the count are not read, and become zeros.
};

inline constexpr int kMaxArrayCopies = 8;

struct SaveArguments {
  CommHandle comm;
  const std::byte* from;
  std::byte* to;  ///< Null if only arrays are wanted.
  std::size_t bytes;
  std::uint64_t serial;        ///< What the routing's header must hold.
  std::uint64_t saved_serial;  ///< What the copy's gets.
  int array_count;
  ArrayCopy arrays[kMaxArrayCopies];
};

}  // namespace warpwire::detail::moe
