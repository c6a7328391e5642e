#pragma once

#include "bench/device/floor_arguments.hpp"
#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"
#include "bench/workload.hpp"

namespace warpwire::bench {

/// Moves the bytes that some rounds must move, with their routing worked out beforehand and no synchronisation.
/// In an expert layout a token is copied to each of its ranks once, and from there to its other experts.
/// It is the best of several kernels, not a proven bound. Ranks that share a GPU are served by one launch.
class Floor {
 public:
  /// Collective. The first round has the most tokens.
  Floor(Communicator& comm, const Config& config, std::vector<const Round*> rounds, int blocks_per_rank);

  /// Collective. Finds the fastest set of kernels, and checks what it writes through `patterns`.
  void choose(Stopwatch& stopwatch, Patterns& patterns, int passes);

  /// Pass i is a round trip of round i, and so on round the list.
  Trial round_trip() const { return trial(best_); }

 private:
  /// The arrays of a dispatch, its local fan-out, or a combine.
  struct Phase {
    std::size_t row_bytes = 0;
    std::size_t stride = 0;
    std::vector<std::size_t> shared_offsets;  ///< Of each rank's rows that peers write or read, from `shared_base_`.
    std::size_t fan_out = 0;
    std::vector<std::size_t> counts;  ///< The rows that this rank moves in each round.
    std::size_t rows_offset = 0;      ///< Of the tokens' own rows, in `own_`.
    std::size_t places_offset = 0;    ///< Of [round][most rows][fan_out], in `own_`.
    std::size_t sources_offset = 0;   ///< Of [round][most rows], in the fan-out.
    std::size_t most = 0;             ///< Of `counts`.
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

  /// Where one row goes to or comes from.
  struct Move {
    Place source;  ///< In the fan-out.
    std::vector<Place> places;
  };

  std::vector<Move> moves_of(const Phase& phase, const Round& round) const;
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
  std::vector<int> served_;  ///< The ranks whose tokens this rank moves.
  int blocks_;
  Phase dispatch_;
  Phase fan_out_;
  Phase combine_;
  std::vector<Phase*> phases_;
  std::optional<Window> window_;  ///< Unless one rank serves all.
  View own_;
  std::byte* shared_base_ = nullptr;
  std::vector<Variant> best_;  ///< For each phase.
};

}  // namespace warpwire::bench
