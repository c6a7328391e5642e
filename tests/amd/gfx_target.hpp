// The targets gfx942, gfx950 and gfx1250: the library's HIP backend on the machine in pretended/.
#pragma once

#include <functional>

#include "amd/pretended/machine.hpp"
#include "support/process.hpp"

namespace warpwire::test {

/// Runs the current test again in new processes, since the library keeps its GPUs and rings until a process ends. In
/// those, it makes the machine the target under test, runs `body` with the process's number, and exits.
std::vector<Outcome> try_in_processes(int count, const pretended::Machine& machine,
                                      const std::function<void(int)>& body);
/// The same, and all must pass. Returns all that they printed.
std::string in_processes(int count, const pretended::Machine& machine, const std::function<void(int)>& body);

}  // namespace warpwire::test
