// From a user's options to an exchange's shape.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "moe/table.hpp"

namespace warpwire::detail::moe {

/// Throws InvalidArgument for options that are out of range or do not go together.
Shape shape_of(std::span<const int> node_sizes, const MoeOptions& options);

Dtype combine_dtype_of(const MoeOptions& options);

/// The rows of room that no batch of `max_tokens` on each rank can overflow.
std::int64_t worst_case(const Shape& shape, int max_tokens);

/// The options that must be the same on all ranks, but for `expert_ranks`, as text.
std::string describe(const MoeOptions& options);

/// Of the control block and all buffers.
std::size_t shared_bytes(const Shape& shape, int buffers);
/// With the table too. It is a multiple of every device's granularity, so it is what a window takes on any backend.
std::size_t window_bytes(const Shape& shape, int buffers);

/// `expert_ranks`, or the default if that is empty.
std::vector<int> ranks_of_experts(int ranks, const MoeOptions& options);
/// Throws InvalidArgument unless it has a rank for each expert. Returns the most experts on one rank.
int check_expert_ranks(std::string_view operation, const std::vector<int>& expert_ranks, int experts, int ranks);

}  // namespace warpwire::detail::moe
