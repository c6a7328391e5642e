// What a combine moves: rows, quantised rows, or one value for each slot.
#pragma once

#include "moe/device/combine.hpp"
#include "moe/device/prefetch.hpp"
#include "moe/device/turns.hpp"
#include "warpwire/device/quantize.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

WW_DEVICE const Route* routes_of(const CombineArguments& arguments, int token) {
  const Shape& shape = arguments.site.shape;
  const auto* routes =
      reinterpret_cast<const Route*>(arguments.routing + RoutingOffsets(shape, arguments.tokens).routes);
  return routes + static_cast<std::ptrdiff_t>(token) * shape.fan_out;
}

/// Lives in shared memory: the terms of each warp's sum.
struct SumLists {
  const std::byte* rows[kMaxWarps][kMaxTopK + kMaxBiases];
  float weights[kMaxWarps][kMaxTopK + kMaxBiases];
};

/// Each warp sums pieces of tokens: over their routes in order, and then their biases.
template <class T, RowPath kPath, bool kPacked>
class RowSums {
 public:
  static constexpr const char* kOperation = "combine";
  static constexpr std::uint32_t kTagFlip = 0;
  static constexpr bool kSpans = false;

  WW_DEVICE RowSums(const CombineArguments& arguments, const Workspace& workspace, SumLists& lists)
      : arguments_(arguments),
        workspace_(workspace),
        lists_(lists),
        turns_(arguments.cut, arguments.deal, arguments.tokens) {}

  WW_DEVICE bool stages() const { return kPacked || arguments_.y != workspace_.mine<std::byte>(shown()); }

  WW_DEVICE void stage(const RoutingHeader& header, RowMover<kPath>& mover) const {
    constexpr std::uint32_t kPiece = kWarpSize == 1 ? 1 << 16 : (kPacked ? 2048 : 5120);
    auto* to = workspace_.mine<std::byte>(shown());
    const std::size_t result_bytes = shape().result_bytes;
    if (!kPacked && header.extent == header.count) {
      const bool spares = arguments_.spares_own_rows;
      return copy_by_all(mover, arguments_.y, to, header.count * result_bytes,
                         {spares ? header.own.begin * result_bytes : 0, spares ? header.own.end * result_bytes : 0});
    }
    const RowsInUse in_use(arguments_.routing, header.groups);
    const std::uint32_t pieces = (row_size() + kPiece - 1) / kPiece;
    for_each_by_warps(static_cast<std::size_t>(header.count) * pieces, [&](std::size_t index) {
      const std::size_t row = in_use[static_cast<int>(index / pieces)];
      const auto start = static_cast<std::uint32_t>(index % pieces * kPiece);
      const std::uint32_t size = lesser(row_size() - start, +kPiece);
      const std::byte* from = arguments_.y + row * result_bytes;
      std::byte* place = to + row * shown_bytes();
      if constexpr (kPacked) {
        quantize_row<T>(shape().combine_quantize, from, {shape().hidden, start, size}, &place, 1,
                        [&](int) { return place + shape().packed_scales; });
      } else {
        copy_by_warp(mover, from + start, place + start, size);
      }
    });
  }

  WW_DEVICE void prefetch_first_routes() const {
    if (turns_.has_one()) prefetch(reinterpret_cast<const std::byte*>(routes_of(arguments_, turns_.row())));
  }

  /// The first routes load beside the state, unless they are saved ones, which may not be there until that is checked.
  WW_DEVICE void look_ahead() {
    if (!arguments_.has_saved_routing()) load_next();
  }

  WW_DEVICE void prepare() {
    turns_.begin(workspace_);
    if (arguments_.has_saved_routing()) load_next();
    list_terms();
  }

  WW_DEVICE void gather(RowMover<kPath>& mover) {
    const Warp warp;
    WW_NO_UNROLL
    while (turns_.has_one()) {
      const auto [token, start] = place();
      const std::uint32_t size = lesser(arguments_.cut.piece_size, row_size() - start);
      turns_.next(workspace_);
      load_next();
      const float* factors = arguments_.weights != nullptr ? weights() : nullptr;
      const int count = routes_ + arguments_.bias_count;
      std::byte* out = arguments_.out + offset_of(token, start);
      if constexpr (kPacked) {
        sum_fp8_rows<T>({rows(), factors, routes_, count, shape().packed_scales}, {shape().hidden, start, size}, out);
      } else {
        mover.template sum<T, Reuse::unlikely>(rows(), count, out, size, factors);
      }
      warp.sync();
      list_terms();
    }
  }

  // Where peers read the results, the bytes of a row there, and what a row's pieces are counted in.
  WW_DEVICE std::size_t shown() const { return kPacked ? workspace_.arrays.packed_results : workspace_.arrays.results; }
  WW_DEVICE std::size_t shown_bytes() const { return kPacked ? shape().packed_bytes : shape().result_bytes; }
  WW_DEVICE std::uint32_t row_size() const { return kPacked ? shape().hidden : shape().result_bytes; }

 private:
  struct Weighted {
    std::uint64_t route;  ///< As a word, since taking it apart would wait for its load.
    float weight;
  };

  struct Place {
    int token;
    std::uint32_t start;
  };

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const std::byte** rows() const { return lists_.rows[Warp{}.index()]; }
  WW_DEVICE float* weights() const { return lists_.weights[Warp{}.index()]; }

  WW_DEVICE Place place() const { return {turns_.row(), turns_.part() * arguments_.cut.piece_size}; }
  WW_DEVICE std::size_t offset_of(int token, std::uint32_t start) const {
    return static_cast<std::size_t>(token) * shape().result_bytes + (kPacked ? 0 : start);
  }

  WW_DEVICE Weighted load_slot(int i) const {
    if (!turns_.has_one() || i >= shape().fan_out) return {~std::uint64_t{0}, 1};
    std::uint64_t word = 0;
    __builtin_memcpy(&word, __builtin_assume_aligned(routes_of(arguments_, turns_.row()) + i, sizeof word),
                     sizeof word);
    return {word, arguments_.weights != nullptr ? arguments_.weights[turns_.row() * shape().top_k + i] : 1};
  }
  WW_DEVICE void load_next() { next_ = load_slot(Warp{}.rank()); }

  /// A row that several slots share counts once in a plain sum, and once for each in a weighted one.
  WW_DEVICE void list_terms() {
    if (!turns_.has_one()) return;
    const Warp warp;
    const Place piece = place();
    const bool weighted = arguments_.weights != nullptr;
    routes_ = 0;
    WW_NO_UNROLL
    for (int i = warp.rank(); i - warp.rank() < shape().fan_out; i += kWarpSize) {
      const auto [word, weight] = i < kWarpSize ? next_ : load_slot(i);
      const auto route = __builtin_bit_cast(Route, word);
      const bool wanted = route.rank >= 0 && (route.first == i || weighted);
      const Warp::Tally tally = warp.tally(wanted);
      if (wanted) {
        const bool spared = arguments_.spares_own_rows && route.rank == workspace_.comm.rank();
        rows()[routes_ + tally.before] = (spared ? arguments_.y : workspace_.at<std::byte>(route.rank, shown())) +
                                         route.row * shown_bytes() + (kPacked ? 0 : piece.start);
        weights()[routes_ + tally.before] = weight;
        Counters* counters = workspace_.counters();
        if (counters != nullptr && piece.start == 0) device_add(&counters[route.rank].combine_rows, std::uint64_t{1});
      }
      routes_ += tally.total;
    }
    for_each(warp, arguments_.bias_count, [&](int i) {
      rows()[routes_ + i] =
          (i == 0 ? arguments_.biases[0] : arguments_.biases[1]) + offset_of(piece.token, piece.start);
      weights()[routes_ + i] = 1;
    });
    warp.sync();
  }

  const CombineArguments& arguments_;
  const Workspace workspace_;
  SumLists& lists_;
  Turns<kPath == RowPath::bulk> turns_;
  Weighted next_{};  ///< This lane's first, of the turn whose terms are listed next.
  int routes_ = 0;   ///< Among the listed terms.
};

/// Each slot fetches its one value from its expert's rank.
class SlotValues {
 public:
  static constexpr const char* kOperation = "combine_weights";
  static constexpr std::uint32_t kTagFlip = ~0U;
  static constexpr bool kSpans = false;

  WW_DEVICE explicit SlotValues(const CombineArguments& arguments)
      : arguments_(arguments), workspace_(arguments.site) {}

  WW_DEVICE static bool stages() { return true; }

  WW_DEVICE void stage(const RoutingHeader& header, RowMover<>& mover) const {
    copy_by_all(mover, arguments_.y, workspace_.mine<std::byte>(workspace_.arrays.weight_results),
                sizeof(float) * header.extent * workspace_.shape.weights_in_row());
  }

  WW_DEVICE static void prepare() {}

  WW_DEVICE void gather(RowMover<>& /*mover*/) const {
    const Block block;
    const Span slots = Span::share_of(arguments_.tokens * workspace_.shape.top_k);
    for (int slot = slots.begin + block.rank(); slot < slots.end; slot += block.size()) {
      reinterpret_cast<float*>(arguments_.out)[slot] = value_of(slot);
    }
  }

 private:
  WW_DEVICE float value_of(int slot) const {
    const Shape& shape = workspace_.shape;
    const std::size_t shown = workspace_.arrays.weight_results;
    const Route* route = routes_of(arguments_, slot / shape.top_k);
    if (shape.by_expert()) {
      route += slot % shape.top_k;
      return route->rank >= 0 ? *workspace_.at<float>(route->rank, shown, route->row) : 0;
    }
    const std::byte* owners = arguments_.routing + RoutingOffsets(shape, arguments_.tokens).slot_ranks;
    const int owner = reinterpret_cast<const std::int32_t*>(owners)[slot];
    if (owner < 0) return 0;
    while (route->rank != owner) ++route;
    return *workspace_.at<float>(owner, shown, static_cast<std::size_t>(route->row) * shape.top_k + slot % shape.top_k);
  }

  const CombineArguments& arguments_;
  const Workspace workspace_;
};

template <class T, RowPath kPath, bool kPacked, bool kLean = false>
WW_DEVICE void combine_rows(const CombineArguments& arguments) {
  WW_SHARED SumLists lists;
  const Shape& shape = arguments.site.shape;
  prefetch_states(arguments.site);
  prefetch_start(arguments.routing, sizeof(RoutingHeader));
  prefetch_start(routes_of(arguments, 0), sizeof(Route) * arguments.tokens * shape.fan_out);
  if (arguments.weights != nullptr) prefetch_start(arguments.weights, sizeof(float) * arguments.tokens * shape.top_k);
  if (arguments.kept_count != 0) prefetch_start(arguments.kept[0].from, arguments.kept[0].bytes);
  const Workspace workspace(arguments.site, kLean);
  RowSums<T, kPath, kPacked> sums(arguments, workspace, lists);
  sums.prefetch_first_routes();
  // A send half that waits for no reader cannot be held up by the next kernel's blocks.
  if (!arguments.halves.receive && !sums.stages() && (arguments.kept_count == 0 || !arguments.site.shared))
    let_next_kernel_start();
  await_previous_kernel();
  if (arguments.halves.receive) sums.look_ahead();
  Combine<RowSums<T, kPath, kPacked>, kPath>(arguments, workspace, sums).run();
}

WW_DEVICE void combine_slots(const CombineArguments& arguments) {
  await_previous_kernel();
  Combine<SlotValues, RowPath::vector>(arguments, Workspace(arguments.site), SlotValues(arguments)).run();
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
