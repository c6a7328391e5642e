// What a warp sends of a token beside its row, and what it keeps of its routing for the combine.
#pragma once

#include "moe/device/plan.hpp"
#include "moe/device/terms.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Writes one received id and its weight.
WW_DEVICE void write_slot(const Workspace& workspace, int rank, int id_bytes, std::size_t slot, int expert,
                          float weight) {
  if (id_bytes == 8) {
    store_streaming(workspace.at<std::int64_t>(rank, workspace.arrays.ids, slot), std::int64_t{expert});
  } else {
    store_streaming(workspace.at<std::int32_t>(rank, workspace.arrays.ids, slot), expert);
  }
  store_streaming(workspace.at<float>(rank, workspace.arrays.weights, slot), weight);
}

/// What the caller gave for one slot of the batch, in layout "tokens".
class SentSlot {
 public:
  WW_DEVICE SentSlot(const DispatchArguments& arguments, const Workspace& workspace, Divisor even, int index)
      : index_(index),
        expert_(static_cast<int>(Ids{arguments.ids, arguments.id_bytes}[index])),
        weight_(arguments.weights != nullptr ? arguments.weights[index] : 0),
        rank_(expert_ >= 0 ? rank_of(workspace, even, expert_) : -1),
        shown_(workspace.shape.local_ids && expert_ >= 0 ? workspace.table.placements[expert_].index : expert_) {}

  /// Into one of a receiver's slots. That is left empty if the expert lies elsewhere.
  WW_DEVICE void show(const Workspace& workspace, const PeerTerms& peers, int rank, std::size_t slot) const {
    write_slot(workspace, rank, peers.id_bytes[rank], slot, rank == rank_ ? shown_ : -1, rank == rank_ ? weight_ : 0);
  }

  WW_DEVICE void keep(const Workspace& workspace, const RoutingOffsets& kept) const {
    const std::size_t record = workspace.arrays.routing;
    store_streaming(workspace.mine<std::int32_t>(record + kept.experts, index_), expert_);
    store_streaming(workspace.mine<std::int32_t>(record + kept.slot_ranks, index_),
                    rank_ >= 0 && workspace.takes_part(rank_) ? rank_ : -1);
  }

 private:
  int index_;
  int expert_;
  float weight_;
  int rank_;
  int shown_;
};

WW_DEVICE void show_source(const Workspace& workspace, int rank, std::size_t row, int token) {
  store_streaming(workspace.at<Source>(rank, workspace.arrays.source, row), Source{workspace.comm.rank(), token});
}

/// Layout "tokens". `with_each(route)` is called for those in use.
template <class WithEach>
WW_DEVICE void keep_routes(const Workspace& workspace, const RoutingOffsets& kept, int token, const Route* routes,
                           int route_count, WithEach with_each) {
  const int fan_out = workspace.shape.fan_out;
  for_each(Warp{}, fan_out, [&](int i) {
    const Route route = i < route_count ? routes[i] : Route{0, -1, 0, 0};
    store_streaming(workspace.mine<Route>(workspace.arrays.routing + kept.routes, token * fan_out + i), route);
    if (i < route_count) with_each(route);
  });
}

/// Adds a token to the table's tally, once for each of its experts.
WW_DEVICE void tally_experts(const DispatchArguments& arguments, int token) {
  const Ids ids{arguments.ids, arguments.id_bytes};
  const int first = token * arguments.site.shape.top_k;
  for_each(Warp{}, arguments.site.shape.top_k, [&](int slot) {
    const std::int64_t expert = ids[first + slot];
    bool counts = expert >= 0;
    for (int earlier = 0; earlier < slot; ++earlier) counts &= ids[first + earlier] != expert;
    if (counts) device_add(arguments.site.table.tally + expert, 1U);
  });
}

/// Layout "tokens": the ids, weights and source go straight into the receivers' arrays.
WW_DEVICE void describe_to_ranks(const DispatchArguments& arguments, const Workspace& workspace, Divisor even,
                                 const PeerTerms& peers, int token, const Route* routes, int route_count) {
  const Shape& shape = workspace.shape;
  const RoutingOffsets kept(shape, arguments.tokens);
  // Several lanes have each slot, and share its routes out.
  const int copies = kWarpSize < shape.top_k ? 1 : shape.top_k_divisor.into(kWarpSize);
  for_each(Warp{}, copies * shape.top_k, [&](int lane) {
    const int copy = shape.top_k_divisor.into(lane);
    const int slot = lane - copy * shape.top_k;
    const SentSlot sent(arguments, workspace, even, token * shape.top_k + slot);
    WW_NO_UNROLL
    for (int i = copy; i < route_count; i += copies) {
      const Route route = routes[i];
      sent.show(workspace, peers, route.rank, static_cast<std::size_t>(route.row) * shape.top_k + slot);
    }
    if (copy == 0) sent.keep(workspace, kept);
  });
  keep_routes(workspace, kept, token, routes, route_count,
              [&](Route route) { show_source(workspace, route.rank, route.row, token); });
}

/// The expert layouts: one note for each of the token's rows.
WW_DEVICE void describe_to_experts(const DispatchArguments& arguments, const Plan<true>& plan, int token,
                                   const Route* routes) {
  const Workspace workspace(arguments.site);
  const int top_k = workspace.shape.top_k;
  const std::size_t record = workspace.arrays.routing;
  const RoutingOffsets kept(workspace.shape, arguments.tokens);
  for_each(Warp{}, top_k, [&](int slot) {
    const int index = token * top_k + slot;
    const auto expert = static_cast<int>(Ids{arguments.ids, arguments.id_bytes}[index]);
    float weight = arguments.weights != nullptr ? arguments.weights[index] : 0;
    const Route route = routes[slot];
    *workspace.mine<std::int32_t>(record + kept.experts, index) = expert;
    *workspace.mine<Route>(record + kept.routes, index) = route;
    if (route.rank < 0 || route.first != slot) return;
    WW_NO_UNROLL
    for (int later = slot + 1; arguments.weights != nullptr && later < top_k; ++later) {
      if (routes[later].first == slot) weight += arguments.weights[index - slot + later];
    }
    const auto source = static_cast<std::uint32_t>(workspace.comm.rank() * kMaxTokens + token);
    *workspace.at<Note>(route.rank, workspace.arrays.notes, route.row - plan.gap[expert]) = {
        route.row, routes[route.lead].row, source, weight};
  });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
