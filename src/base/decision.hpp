#pragma once

#include <optional>
#include <string>

#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {

/// What `choose` returns, or the InvalidArgument or else Unsupported that it throws. It runs once in a process.
template <auto choose>
const auto& decided() {
  struct Decision {
    Decision() {
      try {
        value = choose();
      } catch (const Error& error) {
        trouble = error.what();
        is_invalid = dynamic_cast<const InvalidArgument*>(&error) != nullptr;
      }
    }

    std::optional<decltype(choose())> value;
    std::string trouble;
    bool is_invalid = false;
  };
  const Decision& decision = immortal<Decision>();
  if (decision.value) return *decision.value;
  if (decision.is_invalid) throw InvalidArgument(decision.trouble);
  throw Unsupported(decision.trouble);
}

}  // namespace warpwire::detail
