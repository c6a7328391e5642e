// What real hardware or a real runtime would answer with a hang, a page fault or wrong data.
#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace warpwire::pretended {

struct Violation : std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Values>
void require(bool holds, fmt::format_string<Values...> otherwise, Values&&... values) {
  if (!holds) throw Violation(fmt::format(otherwise, std::forward<Values>(values)...));
}

inline constexpr int kViolationStatus = 70;

/// Ends the process with kViolationStatus. An error code would not do, as clean-up code ignores those.
[[noreturn]] void fail_the_run(const std::string& where, const Violation& violation);

}  // namespace warpwire::pretended
