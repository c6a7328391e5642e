// The kernels that each call queues, and their order.
#include <algorithm>

#include "base/arithmetic.hpp"
#include "moe/schedule.hpp"

namespace warpwire::detail::moe {

template <class Arguments>
void Scheduler::run(const Launch& launch, const Arguments& arguments, Stream stream) const {
  backend_->launch_with(launch.kernel, launch.shape, arguments, stream);
}

void Scheduler::queue(DispatchArguments& arguments, Stream stream) const {
  const Launch sending = schedule(arguments);
  if (!shape_.spans_nodes()) return run(sending, arguments, stream);
  if (arguments.halves.send) {
    take_turn(arguments.site, true, stream);
    // A warp reads all ids for each bin and node.
    const auto scans =
        static_cast<std::size_t>(shape_.spread.nodes) + (shape_.by_expert() ? shape_.experts : shape_.ranks);
    const Traffic ids{scans * arguments.tokens * shape_.top_k * arguments.id_bytes};
    const int blocks =
        std::min(blocks_for(ids), static_cast<int>(divide_up(scans, std::min<std::size_t>(warps_, kFewestWarps))));
    run(launch_of(relay_.census, blocks, {}, scans), arguments, stream);
    run(sending, arguments, stream);
  }
  if (!arguments.halves.receive) return;
  run({relay_.survey, {1, warps_, 0, true}}, arguments, stream);
  const Traffic rows = forwarded(arguments.max_tokens, shape_.token_bytes + shape_.scale_bytes + shape_.extra_bytes);
  run(launch_of(relay_.forward, std::max(blocks_for(rows), sending.shape.blocks), rows, 0), arguments, stream);
}

void Scheduler::queue(CombineArguments& arguments, bool stages, Stream stream) const {
  if (arguments.halves.send) take_turn(arguments.site, false, stream);
  run(schedule(arguments, stages), arguments, stream);
}

void Scheduler::queue_slots(const CombineArguments& arguments, Stream stream) const {
  const std::int64_t values = std::int64_t{arguments.tokens} * shape_.top_k +
                              std::min<std::int64_t>(arguments.y_rows, shape_.rows) * shape_.weights_in_row();
  const Traffic traffic{values * sizeof(float)};
  take_turn(arguments.site, false, stream);
  run(launch_of(combine_weights_, blocks_for(traffic), traffic, 0), arguments, stream);
}

void Scheduler::queue(const SaveArguments& arguments, Stream stream) const {
  Traffic traffic{arguments.bytes};
  for (const ArrayCopy& array : std::span(arguments.arrays).first(arguments.array_count))
    traffic.known_bytes += array.rows * array.row_bytes;
  run(launch_of(save_routing_, blocks_for(traffic), traffic, 0), arguments, stream);
}

void Scheduler::take_turn(const Site& site, bool of_dispatch, Stream stream) const {
  if (shape_.spans_nodes() && site.shared)
    run({relay_.turn, {1, 1, 0, true}}, TurnArguments{site, of_dispatch}, stream);
}

}  // namespace warpwire::detail::moe
