// Works out which row of its bin each token gets. Every block plans the whole batch for itself, which costs less than
// waiting for another block would.
#pragma once

#include "moe/device/turns.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The choices that are made before a kernel is compiled, as each would cost the others registers or time.
struct DispatchKind {
  bool by_expert;
  RowPath path;
  bool quantizes;
  /// Only for calls whose blocks tally the experts, in one tile, and whose receivers arrange nothing. A short kernel
  /// loses time even on code that it jumps over.
  bool lean = false;
};

/// The caller's [tokens, top_k] ids, of either width.
struct Ids {
  const void* data;
  int bytes;

  WW_DEVICE std::int64_t operator[](int slot) const {
    return bytes == 8 ? static_cast<const std::int64_t*>(data)[slot] : static_cast<const std::int32_t*>(data)[slot];
  }

  /// Those at `slot_of(i)`. With the choice of width inside the loop, each load would wait for the one before.
  template <int kCount, class SlotOf>
  WW_DEVICE void load(std::int64_t (&ids)[kCount], SlotOf slot_of) const {
    const auto load_from = [&](const auto* array) {
      WW_UNROLL
      for (int i = 0; i < kCount; ++i) ids[i] = array[slot_of(i)];
    };
    bytes == 8 ? load_from(static_cast<const std::int64_t*>(data)) : load_from(static_cast<const std::int32_t*>(data));
  }
};

WW_DEVICE void refuse_id(const Workspace& workspace, Operation operation, Ids ids, int slot) {
  workspace.comm.fail(operation, "token {} has expert id {}, which is neither -1 nor in [0, {})",
                      slot / workspace.shape.top_k, ids[slot], workspace.shape.experts);
}

/// `even` is the table header's. The bound is for a table that is no longer this exchange's, which is found out later.
WW_DEVICE int rank_of(const Workspace& workspace, Divisor even, int expert) {
  const int rank = even.inverse != 0 ? even.into(expert) : workspace.table.placements[expert].rank;
  return static_cast<int>(lesser<unsigned>(rank, workspace.shape.ranks - 1));
}

/// Lives in shared memory.
template <bool kByExpert>
struct Plan {
  static constexpr int kBins = kByExpert ? kMaxBins : kMaxLocalRanks + kMaxTallied;
  static constexpr int kWords = kByExpert ? kPlanWords : kTallyingPlanWords;

  std::uint32_t marks[kWords];     ///< [word][bin]: a bit for each token of the tile.
  std::uint16_t before[kWords];    ///< Likewise: the marks in the tile's earlier words.
  std::uint32_t first_row[kBins];  ///< Of the tile's tokens.
  union {
    std::uint32_t rows[kBins];  ///< This rank's, until they have been posted.
    std::uint32_t gap[kBins];   ///< After that: the rows not in use before the bin, on its rank.
  };
  std::uint8_t rank[kByExpert ? kBins : 1];
};

/// Where a bundle's tokens go in one bin.
struct BundleRows {
  std::uint32_t marks;  ///< A bit for each that goes there.
  std::uint32_t first;  ///< The row of the first of them.
};

/// In layout "tokens", the block's tallied experts have bins after those of the ranks.
template <DispatchKind kKind>
class Planner {
 public:
  static constexpr bool kByExpert = kKind.by_expert;

  WW_DEVICE Planner(const DispatchArguments& arguments, const Workspace& workspace, Plan<kByExpert>& plan)
      : arguments_(arguments), workspace_(workspace), plan_(plan) {}

  /// A sync must follow.
  WW_DEVICE void prepare() {
    for_each_bin([&](int bin) { plan_.rows[bin] = plan_.first_row[bin] = 0; });
    for_each(Block{}, tile_words(), [&](int word) { plan_.marks[word] = 0; });
  }

  /// Fills `plan.rows` for the whole batch, and starts `plan.first_row` off at the tile of the block's first token.
  /// A sync must follow. False if any thread is not `ok`, or in every block if an id is out of range.
  WW_DEVICE bool count_rows(bool ok) {
    const int first_own_token = is_tiled() ? own_tokens().begin : 0;
    while (true) {
      const int next = tile_start_ + shape().tile_tokens;
      const auto add = [&](int bin, std::uint32_t rows) {
        plan_.rows[bin] += rows;
        if (next <= first_own_token) plan_.first_row[bin] += rows;
      };
      if (!plan_tile(ok, add)) return false;
      if (kKind.lean || next >= arguments_.tokens) return true;
      start_tile(next);
      Block{}.sync();
    }
  }

  /// Makes `routes_of` answer for the next tile in which the block has tokens, and returns the token after that. It
  /// takes its last answer, or at first 0.
  WW_DEVICE int visit_next(int last_end) {
    const Block block;
    if (!is_tiled()) return arguments_.tokens;
    block.sync();
    if (last_end != 0) {
      for_each_bin([&](int bin) {
        const int last = (shape().tile_tokens / kBundleTokens - 1) * bins() + bin;
        plan_.first_row[bin] += plan_.before[last] + popcount(plan_.marks[last]);
      });
    }
    start_tile(last_end != 0 ? last_end : own_tokens().begin / shape().tile_tokens * shape().tile_tokens);
    block.sync();
    plan_tile(true, [](int, std::uint32_t) {});
    block.sync();
    return tile_start_ + tile_size();
  }

  WW_DEVICE bool is_tiled() const { return !kKind.lean && arguments_.tokens > shape().tile_tokens; }
  WW_DEVICE bool has_tile_from(int token) const { return is_tiled() && token < own_tokens().end; }

  WW_DEVICE const Plan<kByExpert>& plan() const { return plan_; }

  /// A warp lists a token's routes, by rising rank or by slot, and returns how many there are. In layout
  /// "tokens" their rows count only this rank's own, so they can be listed before the counts have come.
  WW_DEVICE int routes_of(int token, Route* routes) const {
    const int count = kByExpert ? route_slots(token, routes) : route_ranks(token, routes);
    Warp{}.sync();
    return count;
  }

  /// Those of the tile.
  WW_DEVICE Span bundles() const {
    return {tile_start_ / kBundleTokens, (tile_start_ + tile_size() + kBundleTokens - 1) / kBundleTokens};
  }

  WW_DEVICE BundleRows rows_of(int bundle, int bin) const {
    return rows_at((bundle - bundles().begin) * bins() + bin, bin);
  }

 private:
  /// The bulk kernels are for long batches, in which more loads at once pay for their code.
  static constexpr bool kLong = kKind.path == RowPath::bulk;

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE Ids ids() const { return {arguments_.ids, arguments_.id_bytes}; }
  WW_DEVICE Span own_tokens() const { return rows_of_block(arguments_.cut, arguments_.deal, arguments_.tokens); }
  WW_DEVICE int bins() const { return shape().bins + (kByExpert ? 0 : arguments_.tallied); }
  WW_DEVICE int tile_size() const { return lesser(shape().tile_tokens, arguments_.tokens - tile_start_); }
  WW_DEVICE int tile_words() const { return (tile_size() + kBundleTokens - 1) / kBundleTokens * bins(); }

  /// A bin always falls to the same thread, so its entries need no sync between such loops.
  template <class Body>
  WW_DEVICE void for_each_bin(Body body) const {
    for_each(Block{}, bins(), body);
  }

  WW_DEVICE BundleRows rows_at(int word, int bin) const {
    return {plan_.marks[word], plan_.first_row[bin] + plan_.before[word]};
  }

  /// -1 if the token does not go there.
  WW_DEVICE int row_in(int bin, int token) const {
    const auto place = static_cast<unsigned>(token - tile_start_);
    const std::uint32_t bit = 1U << place % kBundleTokens;
    const BundleRows rows = rows_at(static_cast<int>(place / kBundleTokens) * bins() + bin, bin);
    const auto row = static_cast<int>(rows.first + popcount(rows.marks & (bit - 1)));
    return (rows.marks & bit) != 0 ? row : -1;
  }

  WW_DEVICE int route_ranks(int token, Route* routes) const {
    const Warp warp;
    int count = 0;
    WW_NO_UNROLL
    for (int first = 0; first < shape().ranks; first += kWarpSize) {
      const int rank = first + warp.rank();
      const int row = rank < shape().ranks && workspace_.takes_part(rank) ? row_in(rank, token) : -1;
      const Warp::Tally tally = warp.tally(row >= 0);
      const auto index = static_cast<std::uint8_t>(count + tally.before);
      if (row >= 0) routes[index] = {row, static_cast<std::int16_t>(rank), index, index};
      count += tally.total;
    }
    return count;
  }

  WW_DEVICE int route_slots(int token, Route* routes) const {
    const Warp warp;
    for_each(warp, shape().top_k, [&](int slot) {
      const auto expert = static_cast<int>(ids()[token * shape().top_k + slot]);
      const bool goes = expert >= 0 && workspace_.takes_part(plan_.rank[expert]);
      routes[slot] = goes ? Route{row_in(expert, token), plan_.rank[expert], 0, 0} : Route{0, -1, 0, 0};
    });
    warp.sync();
    for_each(warp, shape().top_k, [&](int slot) {
      const int rank = routes[slot].rank;
      const int row = routes[slot].row;
      int lead = slot;
      int first = slot;
      for (int earlier = slot - 1; earlier >= 0; --earlier) {
        const bool same_rank = routes[earlier].rank == rank;
        const bool same_row = routes[earlier].row == row;
        lead = same_rank ? earlier : lead;
        first = same_rank && same_row ? earlier : first;
      }
      routes[slot].lead = static_cast<std::uint8_t>(lead);
      routes[slot].first = static_cast<std::uint8_t>(first);
    });
    return shape().top_k;
  }

  WW_DEVICE void start_tile(int first_token) {
    tile_start_ = first_token;
    for_each_bin([&](int bin) {
      WW_NO_UNROLL
      for (int word = bin; word < tile_words(); word += bins()) plan_.marks[word] = 0;
    });
  }

  /// `counted(bin, rows)` gets the tile's rows for each bin.
  template <class Counted>
  WW_DEVICE bool plan_tile(bool ok, Counted counted) {
    if (!Block{}.all(mark_tokens() && ok)) return false;
    for_each_bin([&](int bin) {
      std::uint32_t rows = 0;
      int word = bin;
      if constexpr (kLong) word = count_words<8>(word, rows);
      count_words<1>(word, rows);
      counted(bin, rows);
    });
    return true;
  }

  /// Goes down a bin's words while it has kInFlight more, and returns where it stopped.
  template <int kInFlight>
  WW_DEVICE int count_words(int word, std::uint32_t& rows) {
    WW_NO_UNROLL
    for (; word + (kInFlight - 1) * bins() < tile_words(); word += kInFlight * bins()) {
      std::uint32_t marks[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) marks[i] = plan_.marks[word + i * bins()];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        plan_.before[word + i * bins()] = static_cast<std::uint16_t>(rows);
        rows += popcount(marks[i]);
      }
    }
    return word;
  }

  /// The first warp is left free to read the state meanwhile.
  WW_DEVICE bool mark_tokens() {
    constexpr int kInFlight = kWarpSize == 1 ? 1 : (kLong ? 8 : 4);
    const int spared = Warp{}.count() > 1 ? kWarpSize : 0;
    const int threads = Block{}.size() - spared;
    const int slots = Block{}.rank() < spared ? -spared : tile_size() * shape().top_k;
    const int first_slot = tile_start_ * shape().top_k;
    const Divisor even = workspace_.table.header->even;
    int bad_slot = -1;
    WW_NO_UNROLL
    for (int first = Block{}.rank() - spared; first < slots; first += kInFlight * threads) {
      std::int64_t experts[kInFlight];
      ids().load(experts, [&](int i) { return first_slot + lesser(first + i * threads, slots - 1); });
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int slot = first + i * threads;
        if (slot >= slots) break;
        if (static_cast<std::uint64_t>(experts[i]) < static_cast<std::uint64_t>(shape().experts)) {
          mark(shape().top_k_divisor.into(slot), static_cast<int>(experts[i]), even);
        } else if (experts[i] != -1) {
          bad_slot = first_slot + slot;
        }
      }
    }
    if (bad_slot < 0) return true;
    refuse_id(workspace_, {"dispatch", workspace_.state().dispatch_epoch + 1}, ids(), bad_slot);
    return false;
  }

  /// A token with several slots in one bin sets the same bit again, and so counts once.
  WW_DEVICE void mark(unsigned token, int expert, Divisor even) {
    std::uint32_t* words = plan_.marks + token / kBundleTokens * bins();
    const std::uint32_t bit = 1U << token % kBundleTokens;
    shared_or(words + (kByExpert ? expert : rank_of(workspace_, even, expert)), bit);
    const auto among_tallied = static_cast<unsigned>(expert - Block{}.index() * arguments_.tallied);
    if (!kByExpert && among_tallied < static_cast<unsigned>(arguments_.tallied))
      shared_or(words + shape().bins + among_tallied, bit);
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  Plan<kByExpert>& plan_;
  int tile_start_ = 0;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
