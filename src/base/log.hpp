#pragma once

#include <string_view>

namespace warpwire::detail {

/// Goes to standard error if WARPWIRE_LOG is "info" or more talkative.
void log_info(std::string_view message);
void log_warning(std::string_view message);

}  // namespace warpwire::detail
