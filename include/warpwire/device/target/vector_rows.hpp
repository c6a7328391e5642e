// Row operations for a target with wide warps and no bulk copy unit.
#pragma once

#include "warpwire/device/target/lane_rows.hpp"

namespace warpwire::inline WW_TARGET::target {

template <RowPath>
using Rows = LaneRows;

}  // namespace warpwire::inline WW_TARGET::target
