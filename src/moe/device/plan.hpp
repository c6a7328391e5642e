// Works out which row on which rank each token gets. Every block plans the whole batch for itself, which costs less
// than waiting for another block would.
#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The caller's [tokens, top_k] ids, of either width.
struct Ids {
  const void* data;
  int bytes;

  WW_DEVICE std::int64_t operator[](int slot) const {
    return bytes == 8 ? static_cast<const std::int64_t*>(data)[slot] : static_cast<const std::int32_t*>(data)[slot];
  }
};

/// Tokens are planned a tile at a time, so that any batch fits in shared memory.
inline constexpr int kTileTokens = 1024;
static_assert(kTileTokens * kMaxTopK * kMaxTopK <= 1 << Shape::kPerSlotBits, "Shape::per_slot would round wrongly");

/// Lives in shared memory.
struct Plan {
  static constexpr int kWords = kTileTokens / 32;

  // The odd length spreads the ranks over the memory banks.
  std::uint32_t bound_for[kMaxLocalRanks][kWords + 1];    ///< A bit for each token of the tile.
  std::uint32_t rows_before[kMaxLocalRanks][kWords + 1];  ///< What `rows` was at each word's first token.
  std::uint32_t rows[kMaxLocalRanks];                     ///< For each rank, from the tokens planned so far.
  std::uint32_t bookmark[kMaxLocalRanks];                 ///< What `rows` was at the block's first tile.
  std::uint32_t first_row[kMaxLocalRanks];                ///< Where this rank's rows start on each rank.
};

class Planner {
 public:
  WW_DEVICE Planner(const Workspace& workspace, Plan& plan, Ids ids, int tokens)
      : workspace_(workspace), plan_(plan), ids_(ids), tokens_(tokens) {}

  /// Fills `plan.rows` for the whole batch. False, in every block, if an id is out of range.
  WW_DEVICE bool count_rows(int first_own_token, Operation operation) {
    for_each_rank([&](int rank) { plan_.rows[rank] = 0; });
    WW_NO_UNROLL
    for (int tile = 0; tile == 0 || tile * kTileTokens < tokens_; ++tile) {
      if (tile == first_own_token / kTileTokens)
        for_each_rank([&](int rank) { plan_.bookmark[rank] = plan_.rows[rank]; });
      if (!plan_tile(tile, operation)) return false;
    }
    return true;
  }

  /// Makes `routes_of` answer for a tile. Tiles are visited in order, from that of the block's first token.
  WW_DEVICE void visit(int tile, bool is_first, Operation operation) {
    if (tokens_ <= kTileTokens) return;
    Block{}.sync();
    if (is_first) for_each_rank([&](int rank) { plan_.rows[rank] = plan_.bookmark[rank]; });
    plan_tile(tile, operation);
  }

  /// A warp lists a token's routes, by rising rank, and returns how many there are.
  WW_DEVICE int routes_of(int token, Route* routes) const {
    const Warp warp;
    const int word = token % kTileTokens / 32;
    const std::uint32_t bit = 1U << token % 32;
    int count = 0;
    WW_NO_UNROLL
    for (int first = 0; first < workspace_.shape.ranks; first += kWarpSize) {
      const int rank = first + warp.rank();
      const std::uint32_t bits = rank < workspace_.shape.ranks ? plan_.bound_for[rank][word] : 0;
      const Warp::Tally tally = warp.tally((bits & bit) != 0);
      if ((bits & bit) != 0) {
        const std::uint32_t row = plan_.first_row[rank] + plan_.rows_before[rank][word] + popcount(bits & (bit - 1));
        routes[count + tally.before] = {rank, static_cast<std::int32_t>(row)};
      }
      count += tally.total;
    }
    warp.sync();
    return count;
  }

 private:
  /// A rank always falls to the same thread, so its entries need no sync between such loops.
  template <class Body>
  WW_DEVICE void for_each_rank(Body body) const {
    for_each(Block{}, workspace_.shape.ranks, body);
  }

  WW_DEVICE bool plan_tile(int tile, Operation operation) {
    const Block block;
    const int tokens = lesser(kTileTokens, tokens_ - tile * kTileTokens);
    const int words = (tokens + 31) / 32;
    for_each_rank([&](int rank) {
      WW_NO_UNROLL
      for (int word = 0; word < words; ++word) plan_.bound_for[rank][word] = 0;
    });
    block.sync();
    if (!block.all(mark_tokens(tile * kTileTokens, tokens, operation))) return false;
    for_each_rank([&](int rank) {
      std::uint32_t rows = plan_.rows[rank];
      WW_NO_UNROLL
      for (int word = 0; word < words; ++word) {
        plan_.rows_before[rank][word] = rows;
        rows += popcount(plan_.bound_for[rank][word]);
      }
      plan_.rows[rank] = rows;
    });
    block.sync();
    return true;
  }

  /// A token with several experts on one rank sets the same bit again, and so goes there once.
  WW_DEVICE bool mark_tokens(int first_token, int tokens, Operation operation) {
    constexpr int kInFlight = kWarpSize == 1 ? 1 : 4;
    const Block block;
    const Shape& shape = workspace_.shape;
    const auto* placements = workspace_.mine<Placement>(workspace_.layout.placements);
    const int slots = tokens * shape.top_k;
    const int first_slot = first_token * shape.top_k;
    int bad_slot = -1;
    WW_NO_UNROLL
    for (int first = block.rank(); first < slots; first += kInFlight * block.size()) {
      std::int64_t experts[kInFlight];
      int ranks[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int slot = first + i * block.size();
        experts[i] = slot < slots ? ids_[first_slot + slot] : -1;
      }
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        ranks[i] = experts[i] >= 0 && experts[i] < shape.experts ? placements[experts[i]].rank : -1;
      }
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int slot = first + i * block.size();
        if (ranks[i] >= 0) {
          const std::uint32_t token = static_cast<std::uint32_t>(slot) * shape.per_slot >> Shape::kPerSlotBits;
          shared_or(&plan_.bound_for[ranks[i]][token / 32], 1U << token % 32);
        } else if (experts[i] != -1) {
          bad_slot = first_slot + slot;
        }
      }
    }
    if (bad_slot < 0) return true;
    workspace_.comm.fail(operation, "token {} has expert id {}, which is neither -1 nor in [0, {})",
                         bad_slot / shape.top_k, ids_[bad_slot], shape.experts);
    return false;
  }

  const Workspace workspace_;
  Plan& plan_;
  Ids ids_;
  int tokens_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
