// The HIP backend's variables, which `warpwire doctor` checks in every build. A bad value throws InvalidArgument.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>

#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {

inline std::string copy_engine_setting() {
  std::string manner = setting("WARPWIRE_COPY_ENGINE").value_or("auto");
  if (manner == "auto" || manner == "sdma" || manner == "proxy") return manner;
  throw InvalidArgument(fmt::format(R"(WARPWIRE_COPY_ENGINE="{}" is none of "auto", "sdma" and "proxy".)", manner));
}

inline std::optional<bool> free_addresses_setting() {
  const auto forced = integer_setting("WARPWIRE_FREE_ADDRESSES");
  if (!forced) return std::nullopt;
  if (*forced == 0 || *forced == 1) return *forced == 1;
  throw InvalidArgument(fmt::format("WARPWIRE_FREE_ADDRESSES={} is neither 0 nor 1.", *forced));
}

}  // namespace warpwire::detail
