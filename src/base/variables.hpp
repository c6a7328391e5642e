// The WARPWIRE_ environment variables. One that is misspelt, or was removed, would otherwise be ignored in silence.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warpwire::detail {

/// Those of the table in docs/guide.md.
std::span<const std::string_view> known_variables();

/// A message for each other WARPWIRE_ variable that is set, with the nearest known name.
std::vector<std::string> describe_unknown_variables();

/// Logs those messages, at the first call in a process.
void warn_of_unknown_variables();

}  // namespace warpwire::detail
