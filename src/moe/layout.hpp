// Where everything lies in an exchange's workspace. The host sizes the workspace by these types, and the kernels
// find their way by them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warpwire/detail/handles.hpp"

namespace warpwire::detail::moe {

inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxTokens = 1 << 20;
inline constexpr int kMaxExperts = 1 << 20;
inline constexpr int kMaxHidden = 1 << 24;
inline constexpr int kMaxScaleBytes = 1 << 24;

/// Hands out offsets one after another, each on a cache line of its own.
class Carver {
 public:
  static constexpr std::size_t kLineBytes = 128;

  WW_HOST_DEVICE constexpr std::size_t take(std::size_t bytes) {
    const std::size_t start = used_;
    used_ += (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
    return start;
  }
  WW_HOST_DEVICE constexpr std::size_t used() const { return used_; }

 private:
  std::size_t used_ = 0;
};

struct Shape {
  int ranks;
  int experts;
  int top_k;
  int fan_out;  ///< The most ranks that one token can reach.
  /// slot * per_slot >> kPerSlotBits is slot / top_k, for the slots of up to 1,024 tokens.
  std::uint32_t per_slot;
  static constexpr int kPerSlotBits = 21;
  int capacity;
  int max_local_experts;
  std::uint32_t token_bytes;
  std::uint32_t scale_bytes;
  std::uint32_t result_bytes;  ///< Of a row in combine.
};

/// Where an expert lives.
struct alignas(8) Placement {
  std::int32_t rank;
  std::int32_t index;  ///< Among that rank's experts.
};

/// Where a token's copy lies. A rank of -1 is no place.
struct alignas(8) Route {
  std::int32_t rank;
  std::int32_t row;
};

struct alignas(16) LastDispatch {
  std::uint64_t epoch;
  // Received ids of this width are -1 from this row on.
  std::int32_t rows;
  std::int32_t id_bytes;
};

/// A rank's own memory of the protocol. It is on the device, so graphs and eager calls mix freely.
struct State {
  LastDispatch last_dispatch;
  std::int32_t local_experts;
  std::uint64_t combine_epoch;
  std::uint64_t blocks_staged;
  std::uint64_t blocks_finished;
};

/// The control block, which depends on nothing but the number of ranks. All but `state` are arrays of mailboxes with
/// a row for each source.
struct ControlOffsets {
  std::size_t state;
  std::size_t counts;         ///< [source][destination]: how many rows; also the source's credit to write to it.
  std::size_t rows_sent;      ///< The source's rows of this dispatch have all arrived.
  std::size_t results_ready;  ///< The source's results may be read.
  std::size_t results_read;   ///< The source has finished reading this rank's results.
};

struct RoutingHeader {
  static constexpr std::uint64_t kSaved = std::uint64_t{1} << 63;

  /// Of the host call that queued the dispatch. A saved copy has kSaved and a hash of what it fits instead.
  std::uint64_t serial;
  std::uint32_t tag;   ///< The same on all ranks for one routing, and never 0.
  std::int32_t count;  ///< The rows that this rank received.
};

/// All that a combine needs to know of a dispatch, in one run of bytes that can be copied elsewhere.
struct RoutingOffsets {
  WW_HOST_DEVICE constexpr RoutingOffsets(const Shape& shape, std::size_t tokens) {
    Carver carver;
    carver.take(sizeof(RoutingHeader));
    routes = carver.take(tokens * shape.fan_out * sizeof(Route));
    experts = carver.take(tokens * shape.top_k * sizeof(std::int32_t));
    slot_ranks = carver.take(tokens * shape.top_k * sizeof(std::int32_t));
    bytes = carver.used();
  }

  /// `bytes` is at most kMostFixedBytes + tokens * bytes_per_token(shape).
  static constexpr std::size_t kMostFixedBytes = 4 * Carver::kLineBytes;
  static constexpr std::size_t bytes_per_token(const Shape& shape) {
    return shape.fan_out * sizeof(Route) + 2 * sizeof(std::int32_t) * shape.top_k;
  }

  std::size_t routes = 0;      ///< [tokens][fan_out], by rising rank.
  std::size_t experts = 0;     ///< [tokens][top_k]
  std::size_t slot_ranks = 0;  ///< [tokens][top_k]
  std::size_t bytes = 0;
};

struct Layout {
  Layout() = default;
  explicit constexpr Layout(const Shape& shape) {
    const auto ranks = static_cast<std::size_t>(shape.ranks);
    const auto rows = static_cast<std::size_t>(shape.capacity);
    const std::size_t slots = rows * shape.top_k;
    Carver carver;
    control = {.state = carver.take(sizeof(State)),
               .counts = carver.take(ranks * ranks * sizeof(std::uint64_t)),
               .rows_sent = carver.take(ranks * sizeof(std::uint64_t)),
               .results_ready = carver.take(ranks * sizeof(std::uint64_t)),
               .results_read = carver.take(ranks * sizeof(std::uint64_t))};
    placements = carver.take(shape.experts * sizeof(Placement));
    routing = carver.take(RoutingOffsets(shape, rows / ranks).bytes);
    expert_tally = carver.take(shape.experts * sizeof(std::int32_t));
    expert_rows = carver.take(ranks * shape.max_local_experts * sizeof(std::int32_t));
    expert_counts = carver.take(shape.max_local_experts * sizeof(std::int32_t));
    expert_offsets = carver.take((shape.max_local_experts + 1) * sizeof(std::int32_t));
    ids = carver.take(slots * sizeof(std::int64_t));
    weights = carver.take(slots * sizeof(float));
    source = carver.take(rows * 2 * sizeof(std::int32_t));
    scales = carver.take(rows * shape.scale_bytes);
    tokens = carver.take(rows * shape.token_bytes);
    weight_results = carver.take(slots * sizeof(float));
    results = carver.take(rows * shape.result_bytes);
    bytes = carver.used();
  }

  ControlOffsets control{};
  std::size_t placements = 0;
  std::size_t routing = 0;       ///< Of the last dispatch.
  std::size_t expert_tally = 0;  ///< [experts]: this rank's tokens for each.
  std::size_t expert_rows = 0;   ///< [source][max_local_experts]
  // What `Dispatched` shows.
  std::size_t expert_counts = 0;
  std::size_t expert_offsets = 0;
  std::size_t ids = 0;
  std::size_t weights = 0;
  std::size_t source = 0;
  std::size_t scales = 0;
  std::size_t tokens = 0;
  // What peers read in a combine.
  std::size_t weight_results = 0;
  std::size_t results = 0;
  std::size_t bytes = 0;
};

}  // namespace warpwire::detail::moe
