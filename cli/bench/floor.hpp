#pragma once

#include "bench/device/floor_arguments.hpp"
#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"
#include "bench/workload.hpp"

namespace warpwire::bench {

/// Moves the bytes that some rounds must move, with their routing worked out beforehand and no synchronisation.
/// It is the best of several kernels, not a proven bound. Ranks that share a GPU are served by one launch.
class Floor {
 public:
  /// Collective. The first round has the most tokens.
  Floor(Communicator& comm, const Config& config, std::vector<const Round*> rounds, int blocks_per_rank);

  /// Collective. Finds the fastest pair of kernels, and checks what it writes through `patterns`.
  void choose(Stopwatch& stopwatch, Patterns& patterns, int passes);

  /// Pass i is a round trip of round i, and so on round the list.
  Trial round_trip() const { return trial({best_dispatch_, best_combine_}); }

 private:
  /// The arrays of a dispatch or a combine.
  struct Phase {
    std::size_t row_bytes = 0;
    std::size_t stride = 0;
    std::vector<std::size_t> shared_offsets;  ///< Of each rank's rows that peers write or read, from `shared_base_`.
    std::size_t rows_offset = 0;              ///< Of the tokens' own rows, in `own_`.
    std::size_t places_offset = 0;            ///< Of [round][most tokens][fan-out], in `own_`.
  };

  struct Variant {
    const char* name;
    int warps;
    std::uint32_t piece_bytes;  ///< 0 for whole rows.
    std::uint32_t staging_bytes = 0;
    int fewer_blocks = 1;  ///< A divisor. A small grid starts sooner.
    detail::KernelEntry kernel{};
    const Phase* phase = nullptr;
  };

  void upload_places(const Phase& phase);
  RowArray shared_rows(const Phase& phase, int rank) const;
  std::vector<Variant> fastest(std::vector<Variant> variants, const Phase& phase, Stopwatch& stopwatch,
                               int passes) const;
  Trial trial(const std::vector<Variant>& sequence) const;
  void launch(const Variant& variant, std::size_t round) const;
  void verify(Patterns& patterns);
  std::size_t tokens_served(const Round& round) const;

  Communicator& comm_;
  std::vector<const Round*> rounds_;
  int top_k_;
  std::size_t fan_out_;
  std::vector<int> served_;  ///< The ranks whose tokens this rank moves.
  int blocks_;
  Phase dispatch_;
  Phase combine_;
  std::optional<Window> window_;  ///< Unless one rank serves all.
  View own_;
  std::byte* shared_base_ = nullptr;
  Variant best_dispatch_{};
  Variant best_combine_{};
};

}  // namespace warpwire::bench
