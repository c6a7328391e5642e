#pragma once

#include "moe/device/descriptions.hpp"
#include "moe/device/token_sender.hpp"
#include "moe/device/turns.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Sends a block's share of a batch within a node. It may be made while the counts are still on their way.
template <bool kByExpert, RowPath kPath, bool kQuantizes>
class BatchSender {
 public:
  WW_DEVICE BatchSender(const DispatchArguments& arguments, const Workspace& workspace, SendLists& lists,
                        RowMover<kPath>& mover)
      : arguments_(arguments),
        workspace_(workspace),
        mover_(mover),
        sender_(arguments, workspace, lists, mover),
        turns_(arguments.cut, arguments.deal, arguments.tokens) {}

  WW_DEVICE void send(Planner<kByExpert>& planner, const PeerTerms& peers) {
    mover_.begin();
    int tile_end = 0;
    do {
      tile_end = planner.visit_next(tile_end);
      WW_NO_UNROLL
      for (; turns_.has_one() && turns_.row() < tile_end; turns_.next()) {
        const int route_count = planner.routes_of(turns_.row(), sender_.routes());
        if (sender_.take(turns_.row(), route_count)) send_bytes(turns_.part());
        if (turns_.part() + 1 == arguments_.cut.parts) describe(planner.plan(), peers, route_count);
        Warp{}.sync();
      }
    } while (planner.has_tile_from(tile_end));
    mover_.finish();
  }

 private:
  /// After the pieces of its row, a token has one or two parts for its side bytes and its description.
  WW_DEVICE void send_bytes(int part) {
    if (part == arguments_.cut.pieces) sender_.copy_side_bytes();
    if (part >= arguments_.cut.pieces) return;
    if constexpr (kQuantizes) {
      sender_.quantize_piece(part);
    } else {
      sender_.copy_piece(part);
    }
  }

  WW_DEVICE void describe(const Plan<kByExpert>& plan, const PeerTerms& peers, int route_count) const {
    if constexpr (kByExpert) {
      describe_to_experts(arguments_, plan, turns_.row(), sender_.routes());
    } else {
      describe_to_ranks(arguments_, workspace_, plan, peers, turns_.row(), sender_.routes(), route_count);
      if (arguments_.tallied == 0) tally_experts(arguments_, turns_.row());
    }
    sender_.count_rows();
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  RowMover<kPath>& mover_;
  TokenSender<kByExpert, kPath> sender_;
  Turns turns_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
