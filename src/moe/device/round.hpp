// What a dispatch leaves in its buffer beside the rows, whether they came from this node alone or from others too.
#pragma once

#include "moe/device/descriptions.hpp"
#include "moe/device/expert_groups.hpp"
#include "moe/device/sharing.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Of the groups. See RoutingHeader.
WW_DEVICE std::uint32_t spacing_of(const DispatchArguments& arguments) {
  return arguments.site.shape.padded() ? arguments.capacity : arguments.site.shape.alignment;
}

/// A combine with the saved routing must find the rows where this dispatch puts them.
WW_DEVICE bool replay_fits(const DispatchArguments& arguments, const TableHeader& table, Operation operation) {
  const RoutingHeader* saved = arguments.replayed;
  if (saved != nullptr && !is_of_these_ranks(arguments.site.comm, operation, *saved)) return false;
  if (saved == nullptr || (saved->placement == table.placement && saved->spacing == spacing_of(arguments))) return true;
  if (Block{}.rank() != 0) return false;
  const char* trouble = arguments.site.shape.padded()
                            ? "this routing was saved with room for {} rows an expert, but this call has {}"
                            : "this routing was saved with alignment={}, but this exchange has {}";
  if (saved->placement != table.placement)
    trouble = "this routing was saved under other expert_ranks than the exchange has now. Dispatch by ids";
  DeviceComm(arguments.site.comm).fail(operation, trouble, saved->spacing, spacing_of(arguments));
  return false;
}

WW_DEVICE bool is_same_replay(const DeviceComm& comm, Operation operation, int source, std::uint32_t their_tag,
                              std::uint32_t own_tag) {
  if (their_tag == own_tag) return true;
  comm.fail(operation, "the ranks disagree: rank {} and this rank did not pass the same saved routing", source);
  return false;
}

template <bool kByExpert>
WW_DEVICE RoutingHeader header_of(const DispatchArguments& arguments, const TableHeader& table, std::uint64_t epoch,
                                  std::uint32_t replayed_tag, int count, int extent) {
  const std::uint32_t new_tag = (static_cast<std::uint32_t>(epoch) + arguments.site.salt) * 2 + 1;
  return {.serial = 0,
          .tag = replayed_tag != 0 ? replayed_tag : new_tag,
          .spacing = spacing_of(arguments),
          .count = count,
          .extent = extent,
          .groups = kByExpert ? table.local_experts : 1,
          .placement = table.placement,
          .generation = 0};
}

WW_DEVICE void blank_ids(const DispatchArguments& arguments, Span rows) {
  const Block block;
  const Workspace workspace(arguments.site);
  const auto top_k = static_cast<std::size_t>(workspace.shape.top_k);
  WW_NO_UNROLL
  for (std::size_t slot = rows.begin * top_k + block.rank(); slot < rows.end * top_k; slot += block.size()) {
    write_slot(workspace, workspace.comm.rank(), arguments.received_id_bytes, slot, -1, 0);
  }
}

/// The rows whose ids may not be -1. Only those that the last dispatch used are, so a small batch does not pay for a
/// large capacity.
WW_DEVICE int rows_with_ids(const DispatchArguments& arguments, const Workspace& workspace) {
  const Contents before = workspace.state().contents;
  return before.id_bytes == arguments.received_id_bytes && is_laid_out(workspace) ? before.rows : workspace.shape.rows;
}

/// All blocks call it.
WW_DEVICE void blank_unused_ids(const DispatchArguments& arguments, int dirty, int used) {
  if (dirty <= used) return;
  const Span rows = Span::share_of(dirty - used);
  blank_ids(arguments, {used + rows.begin, used + rows.end});
}

/// One block calls it after a failure, so that what follows in the stream finds nothing to do.
WW_DEVICE void leave_empty(const DispatchArguments& arguments, bool by_expert) {
  const Block block;
  const Workspace workspace(arguments.site);
  block.sync();
  if (block.rank() == 0) *workspace.mine<RoutingHeader>(workspace.arrays.routing) = {};
  if (!by_expert) blank_ids(arguments, {0, workspace.shape.rows});
  for_each(block, workspace.shape.bounds(),
           [&](int i) { *workspace.mine<std::int32_t>(workspace.arrays.bounds, i) = 0; });
  for_each(block, workspace.shape.most_experts + 1, [&](int i) {
    if (i < workspace.shape.most_experts) *workspace.mine<std::int32_t>(workspace.arrays.expert_counts, i) = 0;
    *workspace.mine<std::int32_t>(workspace.arrays.expert_offsets, i) = 0;
  });
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
