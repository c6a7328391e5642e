// Where everything lies in an exchange's memory. The host sizes it by these types, and the kernels find their way by
// them.
#pragma once

#include "moe/control.hpp"
#include "warpwire/moe_options.hpp"

namespace warpwire::detail::moe {

inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxTokens = 1 << 20;
inline constexpr int kMaxExperts = 1 << 20;
inline constexpr int kMaxHidden = 1 << 24;
inline constexpr int kMaxSideBytes = 1 << 24;
inline constexpr int kMaxAlignment = 1 << 16;
inline constexpr int kMaxBiases = 2;
/// Between nodes, a batch travels in up to so many chunks.
inline constexpr int kMaxChunks = 12;

/// Tokens are planned a tile at a time, in a bitmap of so many words, so that any batch fits in shared memory.
inline constexpr int kPlanWords = 2560;
inline constexpr int kMaxTileTokens = 8192;
/// The tokens that share a word of the bitmap are a bundle.
inline constexpr int kBundleTokens = 32;
/// A bundle's side bytes can be gathered if their address and size are multiples of this.
inline constexpr int kGatheredUnitBytes = 16;
/// In layout "tokens", a block's plan may have bins for so many experts beside those for the ranks.
inline constexpr int kMaxTallied = 512;
/// Its bitmap then has the words for 4096 tokens in 24 bins.
inline constexpr int kTallyingPlanWords = 3072;

/// The lean kernels are for at most so many ranks, and keep no counters.
inline constexpr int kMaxLeanRanks = Vitals::kFirstRanks;

/// Divides by multiplying, which a GPU does many times sooner. The dividend times the divisor must be below 2^31.
struct Divisor {
  WW_HOST_DEVICE static constexpr Divisor of(int divisor) { return {((1U << 31) + divisor - 1) / divisor}; }
  WW_HOST_DEVICE constexpr int into(int dividend) const {
    return static_cast<int>(std::uint64_t{inverse} * static_cast<std::uint32_t>(dividend) >> 31);
  }

  std::uint32_t inverse;
};

struct Shape {
  WW_HOST_DEVICE constexpr bool by_expert() const { return layout != Layout::tokens; }
  WW_HOST_DEVICE constexpr bool padded() const { return layout == Layout::experts_padded; }
  WW_HOST_DEVICE constexpr bool spans_nodes() const { return spread.nodes > 1; }
  /// Of `Dispatched::weights`, in a row.
  WW_HOST_DEVICE constexpr int weights_in_row() const { return by_expert() ? 1 : top_k; }
  WW_HOST_DEVICE constexpr int bounds() const { return by_expert() ? most_experts : ranks + 1; }
  WW_HOST_DEVICE constexpr int scale_stride(int rows_of_room) const {
    return column_bytes == 4 ? (rows_of_room + 3) / 4 * 4 : (rows_of_room + 15) / 16 * 16;
  }

  int ranks;
  int experts;
  int top_k;
  int max_tokens;
  Layout layout;
  int bins;     ///< The experts, or the ranks of a node.
  int fan_out;  ///< The routes of a token: the most ranks that it can reach, or one for each slot.
  int tile_tokens;
  Divisor top_k_divisor;
  Divisor ranks_divisor;
  int alignment;
  int capacity;
  int rows;              ///< Of the arrays.
  int most_experts;      ///< That a rank can be given.
  int most_experts_yet;  ///< That any rank has had, by which the worst case is reckoned.
  Dtype dtype;
  Quantize quantize;
  Quantize combine_quantize;
  std::uint32_t hidden;
  std::uint32_t input_bytes;  ///< Of a row of `x`.
  std::uint32_t token_bytes;  ///< Of a received row.
  std::uint32_t scale_bytes;
  std::uint32_t column_bytes;  ///< Of an element of column-major scales, or 0.
  std::uint32_t extra_bytes;
  std::uint32_t result_bytes;   ///< Of a row of `y`.
  std::uint32_t packed_bytes;   ///< Of such a row once it is quantised, with its scales, or 0.
  std::uint32_t packed_scales;  ///< Where those start, or 0.
  bool local_ids;
  bool zero_unused;
  Spread spread;
  std::size_t staging_bytes;  ///< For what crosses the network. See relay_layout.hpp.
};

static_assert(kMaxTileTokens * kMaxTopK * kMaxTopK < 1U << 31, "Shape::top_k_divisor would round wrongly");

/// Where a token's copy lies. A rank of -1 is no place. Across nodes, `row` counts only its source's rows in its bin.
struct alignas(8) Route {
  std::int32_t row;
  std::int16_t rank;
  std::uint8_t lead;   ///< The token's first route to that rank, which is the one that its row takes.
  std::uint8_t first;  ///< Its first route to that row.
};

/// A row of `Dispatched::source`.
struct alignas(8) Source {
  std::int32_t rank;
  std::int32_t token;
};

/// In the expert layouts, what a sender tells the receiver of each row in use.
struct alignas(16) Note {
  std::int32_t row;
  std::int32_t lead_row;  ///< Where the token landed.
  std::uint32_t source;   ///< rank * kMaxTokens + token
  float weight;
};

/// A run of rows in use. A list of them ends with one that is empty.
struct alignas(8) Group {
  std::int32_t first_row;
  std::int32_t rows_before;  ///< In use, in the groups before it.
};

struct alignas(16) RoutingHeader {
  static constexpr std::uint64_t kSaved = std::uint64_t{1} << 63;

  std::uint64_t serial;   ///< Of a saved copy: kSaved and a hash of what it fits.
  std::uint32_t tag;      ///< The same on all ranks for one routing, and never 0.
  std::uint32_t spacing;  ///< Of the groups: their alignment, or their room.
  std::int32_t count;     ///< The rows in use on this rank.
  std::int32_t extent;    ///< The row after the last of those.
  std::int32_t groups;
  std::uint32_t placement;   ///< TableHeader::placement
  std::uint32_t generation;  ///< Of a saved copy: Vitals::generation.
  struct {
    std::uint32_t begin;
    std::uint32_t end;
  } own{};  ///< In layout "tokens" within a node: the rows that this rank sent itself.
};

/// All that a combine needs to know of a dispatch, in one run of bytes that can be copied elsewhere.
struct RoutingOffsets {
  WW_HOST_DEVICE constexpr RoutingOffsets(const Shape& shape, std::size_t tokens) {
    Carver carver(kGroups);
    carver.take((shape.by_expert() ? shape.experts + 1 : 2) * sizeof(Group));
    routes = carver.take(tokens * shape.fan_out * sizeof(Route));
    experts = carver.take(tokens * shape.top_k * sizeof(std::int32_t));
    slot_ranks = carver.take(shape.by_expert() ? 0 : tokens * shape.top_k * sizeof(std::int32_t));
    if (shape.spans_nodes()) {
      seats = carver.take(tokens * shape.top_k * sizeof(std::int32_t));
      chunk_ends = carver.take(sizeof(std::int32_t) * shape.spread.nodes * kMaxChunks);
      bin_starts = carver.take(sizeof(Group) * shape.bins);
      client_starts = carver.take(sizeof(std::int32_t) * shape.spread.inlets() * shape.bins);
    }
    bytes = carver.end();
  }

  /// `bytes` is at most most_fixed_bytes(shape) + tokens * bytes_per_token(shape).
  static constexpr std::size_t most_fixed_bytes(const Shape& shape) {
    return RoutingOffsets(shape, 0).bytes + (shape.spans_nodes() ? 4 : 3) * Carver::kLineBytes;
  }
  static constexpr std::size_t bytes_per_token(const Shape& shape) {
    const std::size_t words = (shape.by_expert() ? 1 : 2) + (shape.spans_nodes() ? 1 : 0);
    return shape.fan_out * sizeof(Route) + words * sizeof(std::int32_t) * shape.top_k;
  }

  static constexpr std::size_t kGroups = Carver::kLineBytes;
  std::size_t routes = 0;      ///< [tokens][fan_out], by rising rank or by slot.
  std::size_t experts = 0;     ///< [tokens][top_k]
  std::size_t slot_ranks = 0;  ///< [tokens][top_k]
  // Across nodes.
  std::size_t seats = 0;          ///< [tokens][top_k]: the token's place among those that went to the slot's node.
  std::size_t chunk_ends = 0;     ///< [nodes][kMaxChunks], in those places.
  std::size_t bin_starts = 0;     ///< [bins]: a Group for each of this node's.
  std::size_t client_starts = 0;  ///< [inlets][bins]: the rows of lower ranks than this rank's client there.
  std::size_t bytes = 0;
};

/// One buffer's arrays, in the window.
struct BufferOffsets {
  BufferOffsets() = default;
  constexpr BufferOffsets(const Shape& shape, std::size_t start) {
    const auto rows = static_cast<std::size_t>(shape.rows);
    const auto batch = static_cast<std::size_t>(shape.max_tokens);
    const auto experts = static_cast<std::size_t>(shape.most_experts);
    const std::size_t column_rows = (shape.padded() ? experts : 1) * shape.scale_stride(shape.capacity);
    Carver carver(start);
    routing = carver.take(RoutingOffsets(shape, batch).bytes);
    expert_counts = carver.take(experts * sizeof(std::int32_t));
    expert_offsets = carver.take((experts + 1) * sizeof(std::int32_t));
    bounds = carver.take(shape.bounds() * sizeof(std::int32_t));
    tallies = carver.take(shape.by_expert() ? 0 : shape.spread.largest_node * experts * sizeof(std::int32_t));
    ids = carver.take(shape.by_expert() ? 0 : rows * shape.top_k * sizeof(std::int64_t));
    notes = carver.take(shape.by_expert() ? rows * sizeof(Note) : 0);
    weights = carver.take(rows * shape.weights_in_row() * sizeof(float));
    source = carver.take(rows * sizeof(Source));
    extra = carver.take(rows * shape.extra_bytes);
    scales = carver.take(rows * shape.scale_bytes);
    scale_columns = carver.take(shape.column_bytes != 0 ? column_rows * shape.scale_bytes : 0);
    tokens = carver.take(rows * shape.token_bytes);
    kept_weights = carver.take(shape.by_expert() ? batch * shape.top_k * sizeof(float) : 0);
    kept_bias = carver.take(batch * shape.result_bytes);
    weight_results = carver.take(rows * shape.weights_in_row() * sizeof(float));
    results = carver.take(rows * shape.result_bytes);
    packed_results = carver.take(rows * shape.packed_bytes);
    staging = carver.take(shape.staging_bytes);
    end = carver.end();
  }

  // What a dispatch writes.
  std::size_t routing = 0;
  std::size_t expert_counts = 0;
  std::size_t expert_offsets = 0;
  std::size_t bounds = 0;   ///< `Dispatched::expert_ends`, or in layout "tokens" its `source_offsets`.
  std::size_t tallies = 0;  ///< [sender in this node][most_experts]
  std::size_t ids = 0;
  std::size_t notes = 0;
  std::size_t weights = 0;
  std::size_t source = 0;
  std::size_t extra = 0;
  std::size_t scales = 0;
  std::size_t scale_columns = 0;
  std::size_t tokens = 0;
  // A combine's inputs, between its halves.
  std::size_t kept_weights = 0;
  std::size_t kept_bias = 0;
  // What peers read in a combine.
  std::size_t weight_results = 0;
  std::size_t results = 0;
  std::size_t packed_results = 0;
  std::size_t staging = 0;
  std::size_t end = 0;
};

}  // namespace warpwire::detail::moe
