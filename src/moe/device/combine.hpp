// The combine kernels. Each rank shows its results in its workspace, and the tokens' own ranks fetch and sum them.
#pragma once

#include "moe/device/routing.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct CombineShared {
  const std::byte* places[kMaxWarps][kMaxRowFanOut];
};

/// Where on each rank the rows of one kind of combine lie.
struct Results {
  const char* operation;
  std::size_t offset;
  std::uint32_t row_bytes;
  std::uint32_t tag_flip;  ///< Makes the kinds' tags differ.
};

/// The handshakes of a combine, round whatever reads the peers' rows.
template <RowPath kPath>
class Combine {
 public:
  WW_DEVICE Combine(const CombineArguments& arguments, Results results)
      : arguments_(arguments),
        results_(results),
        workspace_(arguments.site),
        header_(*reinterpret_cast<const RoutingHeader*>(arguments.routing)),
        epoch_(workspace_.state().combine_epoch + 1),
        mover_(arguments.cut.staging_bytes) {}

  /// `gather(workspace, mover)` runs once every rank's results may be read.
  template <class Gather>
  WW_DEVICE void run(Gather gather) {
    if (block_.all(!workspace_.comm.failed() && check_routing()) && show_results() && await_results()) {
      mover_.begin();
      gather(workspace_, mover_);
      mover_.finish();
    }
    State& state = workspace_.state();
    if (!block_.depart(&state.blocks_finished).last) return;
    workspace_.post_to_all(control().results_read, epoch_);
    if (block_.rank() == 0) state.combine_epoch = epoch_;
  }

 private:
  WW_DEVICE const ControlOffsets& control() const { return workspace_.layout.control; }
  WW_DEVICE Operation operation() const { return {results_.operation, epoch_}; }
  WW_DEVICE std::uint32_t tag() const { return header_.tag ^ results_.tag_flip; }

  WW_DEVICE bool check_routing() const {
    if (!is_current(workspace_.comm, operation(), header_.serial, arguments_.serial)) return false;
    if (header_.count <= lesser<std::int64_t>(arguments_.y_rows, workspace_.shape.capacity)) return true;
    if (block_.rank() == 0) {
      workspace_.comm.fail(operation(), "{} rows were received, but {} were passed, and the capacity is {}",
                           header_.count, arguments_.y_rows, workspace_.shape.capacity);
    }
    return false;
  }

  WW_DEVICE bool show_results() {
    std::byte* shown = workspace_.mine<std::byte>(results_.offset);
    bool posts = block_.index() == 0;
    if (arguments_.y != shown) {
      const bool free = workspace_.await_all(control().results_read, epoch_ - 1, operation());
      if (free) copy_by_all(mover_, arguments_.y, shown, static_cast<std::size_t>(header_.count) * results_.row_bytes);
      const Block::Departure departure = block_.depart(&workspace_.state().blocks_staged, free);
      if (!free) return false;
      posts = departure.last && departure.all_ok;
    }
    if (posts) workspace_.post_to_all(control().results_ready, epoch_, tag());
    return true;
  }

  WW_DEVICE bool await_results() const {
    return workspace_.await_all(control().results_ready, epoch_, operation(), [&](int source, Post post) {
      // A rank that has gone on to its next combine has compared the tags itself.
      if (post.overtaken || post.message == tag()) return true;
      workspace_.comm.fail(
          operation(),
          "the ranks disagree: rank {} passed the routing of another dispatch, or made the other kind of "
          "combine",
          source);
      return false;
    });
  }

  const CombineArguments& arguments_;
  const Results results_;
  const Block block_{};
  const Workspace workspace_;
  const RoutingHeader header_;
  const std::uint64_t epoch_;
  RowMover<kPath> mover_;
};

WW_DEVICE const Route* routes_of(const CombineArguments& arguments, int token) {
  const Shape& shape = arguments.site.shape;
  const auto* routes =
      reinterpret_cast<const Route*>(arguments.routing + RoutingOffsets(shape, arguments.tokens).routes);
  return routes + static_cast<std::ptrdiff_t>(token) * shape.fan_out;
}

/// Each warp sums pieces of tokens, over their routes in order.
template <class T>
class RowSummer {
 public:
  /// The first piece's routes load while the kernel waits for the peers.
  WW_DEVICE RowSummer(const CombineArguments& arguments, CombineShared& shared)
      : arguments_(arguments),
        places_(shared.places[Warp{}.index()]),
        pieces_(Span::share_of(arguments.tokens * arguments.cut.pieces)),
        piece_(pieces_.begin + Warp{}.index()),
        route_(route_of_piece(Warp{}.rank())) {}

  template <RowPath kPath>
  WW_DEVICE void operator()(const Workspace& workspace, RowMover<kPath>& mover) {
    const Warp warp;
    const Shape& shape = workspace.shape;
    const Cut& cut = arguments_.cut;
    WW_NO_UNROLL
    while (piece_ < pieces_.end) {
      const int token = piece_ / cut.pieces;
      const std::uint32_t start = (piece_ - token * cut.pieces) * cut.piece_bytes;
      int count = 0;
      WW_NO_UNROLL
      for (int i = warp.rank(); i - warp.rank() < shape.fan_out; i += kWarpSize) {
        const Route route = i < kWarpSize ? route_ : route_of_piece(i);
        if (route.rank >= 0) {
          places_[i] = workspace.at<std::byte>(route.rank, workspace.layout.results + start,
                                               static_cast<std::size_t>(route.row) * shape.result_bytes);
        }
        count += warp.tally(route.rank >= 0).total;
      }
      piece_ += warp.count();
      route_ = route_of_piece(warp.rank());
      warp.sync();
      mover.template sum<T>(places_, count,
                            arguments_.out + static_cast<std::size_t>(token) * shape.result_bytes + start,
                            lesser(cut.piece_bytes, shape.result_bytes - start));
      warp.sync();
    }
  }

 private:
  WW_DEVICE Route route_of_piece(int index) const {
    if (piece_ >= pieces_.end || index >= arguments_.site.shape.fan_out) return {-1, 0};
    return routes_of(arguments_, piece_ / arguments_.cut.pieces)[index];
  }

  const CombineArguments& arguments_;
  const std::byte** places_;
  const Span pieces_;
  int piece_;
  Route route_;
};

template <class T, RowPath kPath>
WW_DEVICE void combine_rows(const CombineArguments& arguments) {
  WW_SHARED CombineShared shared;
  const Results results{"combine", arguments.site.layout.results, arguments.site.shape.result_bytes, 0};
  Combine<kPath>(arguments, results).run(RowSummer<T>(arguments, shared));
}

/// Each slot fetches its one value from its expert's rank.
WW_DEVICE void combine_slots(const CombineArguments& arguments) {
  const Shape& shape = arguments.site.shape;
  const Results results{"combine_weights", arguments.site.layout.weight_results,
                        static_cast<std::uint32_t>(shape.top_k * sizeof(float)), ~0U};
  Combine<RowPath::vector>(arguments, results).run([&](const Workspace& workspace, RowMover<>&) {
    const Block block;
    const auto* owners =
        reinterpret_cast<const std::int32_t*>(arguments.routing + RoutingOffsets(shape, arguments.tokens).slot_ranks);
    const Span slots = Span::share_of(arguments.tokens * shape.top_k);
    for (int slot = slots.begin + block.rank(); slot < slots.end; slot += block.size()) {
      float value = 0;
      if (const int owner = owners[slot]; owner >= 0) {
        const Route* route = routes_of(arguments, slot / shape.top_k);
        while (route->rank != owner) ++route;
        value = *workspace.at<float>(owner, results.offset,
                                     static_cast<std::size_t>(route->row) * shape.top_k + slot % shape.top_k);
      }
      reinterpret_cast<float*>(arguments.out)[slot] = value;
    }
  });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
