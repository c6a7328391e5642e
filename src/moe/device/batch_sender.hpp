#pragma once

#include "moe/device/bundle_describer.hpp"
#include "moe/device/token_sender.hpp"
#include "moe/device/turns.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Sends a block's share of a batch within a node. It may be made while the counts are still on their way.
template <DispatchKind kKind>
class BatchSender {
 public:
  static constexpr bool kByExpert = kKind.by_expert;
  static constexpr RowPath kPath = kKind.path;
  static constexpr bool kBundles = !kByExpert && kPath == RowPath::bulk;

  WW_DEVICE BatchSender(const DispatchArguments& arguments, const Workspace& workspace, Planner<kKind>& planner,
                        SendLists& lists, RowMover<kPath>& mover)
      : arguments_(arguments),
        workspace_(workspace),
        planner_(planner),
        lists_(lists),
        mover_(mover),
        sender_(arguments, workspace, lists, mover),
        turns_(arguments.cut, arguments.deal, arguments.tokens) {}

  /// Lists the warp's first routes, where those do not depend on the counts.
  WW_DEVICE void look_ahead() {
    if (!kByExpert && !planner_.is_tiled() && turns_.has_one())
      route_count_ = planner_.routes_of(turns_.row(), sender_.routes());
  }

  WW_DEVICE void send(const TableHeader& table, const PeerTerms& peers, const Totals& totals) {
    mover_.begin();
    turns_.begin(workspace_);
    int tile_end = 0;
    do {
      tile_end = planner_.visit_next(tile_end);
      if constexpr (kBundles) {
        BundleDescriber(arguments_, workspace_, table.even, peers, lists_.members[Warp{}.index()])
            .describe_tile(planner_, totals);
      }
      WW_NO_UNROLL
      for (; turns_.has_one() && turns_.row() < tile_end; turns_.next(workspace_)) {
        if (route_count_ < 0) route_count_ = planner_.routes_of(turns_.row(), sender_.routes());
        if (!kByExpert) follow_lower_ranks(totals);
        if (sender_.take(turns_.row(), route_count_)) send_bytes(turns_.part());
        if (turns_.part() + 1 == arguments_.cut.parts) describe(table, peers);
        Warp{}.sync();
        route_count_ = -1;
      }
    } while (planner_.has_tile_from(tile_end));
    mover_.finish();
  }

 private:
  WW_DEVICE void follow_lower_ranks(const Totals& totals) const {
    Route* routes = sender_.routes();
    for_each(Warp{}, route_count_, [&](int i) { routes[i].row += static_cast<int>(totals.before[routes[i].rank]); });
    Warp{}.sync();
  }

  /// After the pieces of its row, a token has up to two parts for its side bytes and its description.
  WW_DEVICE void send_bytes(int part) {
    if (part == arguments_.cut.pieces) sender_.copy_side_bytes();
    if (part >= arguments_.cut.pieces) return;
    if constexpr (kKind.quantizes) {
      sender_.quantize_piece(part);
    } else {
      sender_.copy_piece(part);
    }
  }

  WW_DEVICE void describe(const TableHeader& table, const PeerTerms& peers) const {
    if constexpr (kByExpert) {
      describe_to_experts(arguments_, planner_.plan(), turns_.row(), sender_.routes());
    } else if constexpr (kBundles) {
      keep_routes(workspace_, RoutingOffsets(workspace_.shape, arguments_.tokens), turns_.row(), sender_.routes(),
                  route_count_, [](Route) {});
    } else {
      describe_to_ranks(arguments_, workspace_, table.even, peers, turns_.row(), sender_.routes(), route_count_);
    }
    if (!kByExpert && !kKind.lean && arguments_.tallied == 0) tally_experts(arguments_, turns_.row());
    sender_.count_rows();
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  Planner<kKind>& planner_;
  SendLists& lists_;
  RowMover<kPath>& mover_;
  TokenSender<kByExpert, kPath> sender_;
  Turns<kPath == RowPath::bulk> turns_;
  int route_count_ = -1;  ///< Of the current turn, once they are listed.
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
