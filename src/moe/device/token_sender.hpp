#pragma once

#include "moe/device/plan.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct SendLists {
  Route routes[kMaxWarps][kMaxRowFanOut];
  std::byte* places[kMaxWarps][kMaxRowFanOut];
  std::int32_t experts[kMaxWarps][kMaxTopK];
  std::uint8_t id_bytes[kMaxLocalRanks];  ///< The width in which each rank wants its ids.
};

/// Writes one received id and its weight.
WW_DEVICE void write_slot(const Workspace& workspace, int rank, int id_bytes, std::size_t slot, int expert,
                          float weight) {
  if (id_bytes == 8) {
    *workspace.at<std::int64_t>(rank, workspace.layout.ids, slot) = expert;
  } else {
    *workspace.at<std::int32_t>(rank, workspace.layout.ids, slot) = expert;
  }
  *workspace.at<float>(rank, workspace.layout.weights, slot) = weight;
}

/// One warp's means of sending tokens along routes that somebody else has worked out.
template <RowPath kPath>
class TokenSender {
 public:
  WW_DEVICE TokenSender(const Workspace& workspace, const DispatchArguments& arguments, SendLists& lists)
      : workspace_(workspace), arguments_(arguments), lists_(lists), mover_(arguments.cut.staging_bytes) {
    mover_.begin();
  }

  /// To be filled before each `send`.
  WW_DEVICE Route* routes() const { return lists_.routes[Warp{}.index()]; }

  /// A token has a part for each piece of its row, one for its scales if it has any, and a last one for the rest.
  WW_DEVICE void send(int token, int part, int route_count) {
    const Shape& shape = workspace_.shape;
    const Cut& cut = arguments_.cut;
    if (part + 1 < cut.parts) {
      const bool of_row = part < cut.pieces;
      const std::uint32_t start = of_row ? part * cut.piece_bytes : 0;
      copy((of_row ? arguments_.x : arguments_.scales) + start,
           (of_row ? workspace_.layout.tokens : workspace_.layout.scales) + start,
           of_row ? shape.token_bytes : shape.scale_bytes,
           of_row ? lesser(cut.piece_bytes, shape.token_bytes - start) : shape.scale_bytes, token, route_count);
    } else {
      send_description(token, route_count);
    }
    Warp{}.sync();
  }

  WW_DEVICE void finish() { mover_.finish(); }

 private:
  WW_DEVICE void copy(const std::byte* rows, std::size_t offset, std::size_t row_bytes, std::uint32_t bytes, int token,
                      int route_count) {
    const Warp warp;
    std::byte** places = lists_.places[warp.index()];
    for_each(warp, route_count, [&](int i) {
      places[i] = workspace_.at<std::byte>(routes()[i].rank, offset, routes()[i].row * row_bytes);
    });
    warp.sync();
    mover_.copy(rows + token * row_bytes, places, route_count, bytes);
  }

  /// Sends the ids, weights and source, keeps the routing, and tallies the token's experts.
  WW_DEVICE void send_description(int token, int route_count) {
    const Warp warp;
    const Shape& shape = workspace_.shape;
    const Layout& layout = workspace_.layout;
    const RoutingOffsets saved(shape, arguments_.tokens);
    std::int32_t* experts = lists_.experts[warp.index()];
    for_each(warp, shape.top_k, [&](int slot) {
      const int index = token * shape.top_k + slot;
      const auto expert = static_cast<int>(Ids{arguments_.ids, arguments_.id_bytes}[index]);
      const float weight = arguments_.weights != nullptr ? arguments_.weights[index] : 0;
      const int owner = expert < 0 ? -1 : workspace_.mine<Placement>(layout.placements, expert)->rank;
      experts[slot] = *workspace_.mine<std::int32_t>(layout.routing + saved.experts, index) = expert;
      *workspace_.mine<std::int32_t>(layout.routing + saved.slot_ranks, index) = owner;
      WW_NO_UNROLL
      for (int i = 0; i < route_count; ++i) {
        const Route route = routes()[i];
        write_slot(workspace_, route.rank, lists_.id_bytes[route.rank],
                   static_cast<std::size_t>(route.row) * shape.top_k + slot, route.rank == owner ? expert : -1,
                   route.rank == owner ? weight : 0);
      }
    });
    for_each(warp, shape.fan_out, [&](int i) {
      const Route route = i < route_count ? routes()[i] : Route{-1, 0};
      *workspace_.mine<Route>(layout.routing + saved.routes, token * shape.fan_out + i) = route;
      // A source has the form of a route: a rank, and a row of its batch.
      if (i < route_count)
        *workspace_.at<Route>(route.rank, layout.source, route.row) = {workspace_.comm.rank(), token};
    });
    warp.sync();
    for_each(warp, shape.top_k, [&](int slot) {
      bool counts = experts[slot] >= 0;
      WW_NO_UNROLL
      for (int earlier = 0; earlier < slot; ++earlier) counts &= experts[earlier] != experts[slot];
      if (counts) device_add(workspace_.mine<std::uint32_t>(layout.expert_tally, experts[slot]), 1);
    });
  }

  const Workspace workspace_;
  const DispatchArguments& arguments_;
  SendLists& lists_;
  RowMover<kPath> mover_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
