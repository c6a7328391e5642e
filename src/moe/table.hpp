// The device memory that is an exchange's own, even where it shares its window: the expert table, and what it counts.
#pragma once

#include "moe/layout.hpp"

namespace warpwire::detail::moe {

struct alignas(16) TableHeader {
  std::uint32_t owner;      ///< The exchange's number in its process.
  std::uint32_t placement;  ///< A hash of the experts' ranks.
  std::int32_t local_experts;
  std::int32_t shown_experts;  ///< The most that this rank has had, and so that a captured graph may read of.
  Divisor even;  ///< Gives an expert's rank where all ranks have equal runs in order, which spares a look. Else 0.
};

/// Where an expert lives.
struct alignas(8) Placement {
  std::int32_t rank;
  std::int32_t index;  ///< Among that rank's experts.
};

struct Counters {
  std::uint64_t dispatch_rows;
  std::uint64_t combine_rows;
  std::uint64_t wait_ns;
  std::uint64_t network_transfers;
  std::uint64_t network_bytes;
};

struct TableOffsets {
  explicit constexpr TableOffsets(const Shape& shape, std::size_t buffers) {
    const auto experts = static_cast<std::size_t>(shape.experts);
    Carver carver;
    carver.take(sizeof(TableHeader));
    placements = carver.take(experts * sizeof(Placement));
    rank_starts = carver.take((shape.ranks + 1) * sizeof(std::int32_t));
    experts_by_rank = carver.take(experts * sizeof(std::int32_t));
    totals = carver.take(shape.most_experts * sizeof(std::uint64_t));
    counters = carver.take(shape.ranks * sizeof(Counters));
    tallies = carver.take(shape.by_expert() ? 0 : buffers * experts * sizeof(std::uint32_t));
    bytes = carver.end();
  }

  std::size_t placements = 0;
  std::size_t rank_starts = 0;
  std::size_t experts_by_rank = 0;
  std::size_t totals = 0;
  std::size_t counters = 0;  ///< A new placement replaces all that lies before.
  std::size_t tallies = 0;
  std::size_t bytes = 0;
};

/// As one buffer's kernels see it.
struct Table {
  const TableHeader* header;
  const Placement* placements;
  const std::int32_t* rank_starts;  ///< [ranks + 1], in `experts_by_rank`.
  const std::int32_t* experts_by_rank;
  std::uint64_t* totals;
  Counters* counters;    ///< [ranks], or null.
  std::uint32_t* tally;  ///< [experts]: this rank's tokens for each. It is 0 between dispatches.
  std::uint32_t owner;
  std::uint32_t bytes_read;  ///< From `header` on, by a dispatch.
};

}  // namespace warpwire::detail::moe
