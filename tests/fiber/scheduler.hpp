// Runs a block's lanes as fibers of one thread, in an order that keeps changing, so that a missing sync shows.
#pragma once

#include <cstdint>
#include <functional>

namespace warpwire::fiber {

/// Ends the program if the lanes deadlock, as they do when only some reach a sync.
void run_block(int warps, int warp_size, const std::function<void()>& body);

int lane_in_block();

/// Syncs the warp, and returns what each of its lanes passed.
const std::uint32_t* exchange_in_warp(std::uint32_t value);
/// Syncs the block, and tells whether all passed true.
bool vote_in_block(bool value);
/// Lets the other lanes run. Returns whether they all were polling too.
bool yield_from_poll();

}  // namespace warpwire::fiber
