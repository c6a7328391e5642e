// From a user's options to an exchange's shape.
#pragma once

#include <string>
#include <vector>

#include "moe/layout.hpp"
#include "warpwire/moe.hpp"

namespace warpwire::detail::moe {

/// Throws InvalidArgument for options that are out of range.
Shape shape_of(int ranks, const MoeOptions& options);

Dtype combine_dtype_of(const MoeOptions& options);

/// The options that must be the same on all ranks, as text.
std::string describe(const MoeOptions& options);

/// A multiple of every device's granularity, so it is what the workspace takes on any backend.
std::size_t workspace_bytes(const Layout& layout);

/// Contiguous runs, of which the first `experts % ranks` are one longer.
std::vector<Placement> default_placements(const Shape& shape);

}  // namespace warpwire::detail::moe
