#include "amd/pretended/machine.hpp"

#include <cstdio>

#include "amd/pretended/violation.hpp"
#include "base/system.hpp"

namespace warpwire::pretended {

Machine& machine() { return detail::immortal<Machine>(); }

CallCounts& call_counts() { return detail::immortal<CallCounts>(); }

void fail_the_run(const std::string& where, const Violation& violation) {
  std::fflush(stdout);
  fmt::print(stderr, "Violation in {}: {}.\n", where, violation.what());
  std::_Exit(kViolationStatus);
}

}  // namespace warpwire::pretended
