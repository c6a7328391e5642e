// What a warp sends of a token beside its row, and what it keeps of its routing for the combine.
#pragma once

#include "moe/device/plan.hpp"
#include "moe/device/terms.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Writes one received id and its weight.
WW_DEVICE void write_slot(const Workspace& workspace, int rank, int id_bytes, std::size_t slot, int expert,
                          float weight) {
  if (id_bytes == 8) {
    *workspace.at<std::int64_t>(rank, workspace.arrays.ids, slot) = expert;
  } else {
    *workspace.at<std::int32_t>(rank, workspace.arrays.ids, slot) = expert;
  }
  *workspace.at<float>(rank, workspace.arrays.weights, slot) = weight;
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
  const Warp warp;
  const Shape& shape = workspace.shape;
  const std::size_t record = workspace.arrays.routing;
  const RoutingOffsets kept(shape, arguments.tokens);
  // Several lanes have each slot, and share its routes out.
  const int copies = kWarpSize < shape.top_k ? 1 : shape.top_k_divisor.into(kWarpSize);
  for_each(warp, copies * shape.top_k, [&](int lane) {
    const int copy = shape.top_k_divisor.into(lane);
    const int slot = lane - copy * shape.top_k;
    const int index = token * shape.top_k + slot;
    const auto expert = static_cast<int>(Ids{arguments.ids, arguments.id_bytes}[index]);
    const float weight = arguments.weights != nullptr ? arguments.weights[index] : 0;
    const int rank = expert >= 0 ? rank_of(workspace, even, expert) : -1;
    const int shown = shape.local_ids && expert >= 0 ? workspace.table.placements[expert].index : expert;
    WW_NO_UNROLL
    for (int i = copy; i < route_count; i += copies) {
      const Route route = routes[i];
      write_slot(workspace, route.rank, peers.id_bytes[route.rank],
                 static_cast<std::size_t>(route.row) * shape.top_k + slot, route.rank == rank ? shown : -1,
                 route.rank == rank ? weight : 0);
    }
    if (copy != 0) return;
    *workspace.mine<std::int32_t>(record + kept.experts, index) = expert;
    *workspace.mine<std::int32_t>(record + kept.slot_ranks, index) =
        rank >= 0 && workspace.takes_part(rank) ? rank : -1;
  });
  for_each(warp, shape.fan_out, [&](int i) {
    const Route route = i < route_count ? routes[i] : Route{0, -1, 0, 0};
    *workspace.mine<Route>(record + kept.routes, token * shape.fan_out + i) = route;
    if (i < route_count)
      *workspace.at<Source>(route.rank, workspace.arrays.source, route.row) = {workspace.comm.rank(), token};
  });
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
