#include "comm/kernel_arguments.hpp"
#include "comm/user_kernel.hpp"
#include "jit/jit.hpp"

namespace warpwire {

Kernel::Kernel(const Communicator& comm, std::string_view source, std::string_view name, const KernelOptions& options) {
  detail::Backend& backend = detail::state_of(comm)->backend();
  const detail::KernelSource wanted{backend.device().backend, backend.device().arch, source, std::string(name),
                                    options.options};
  const detail::UserProgram& made = detail::user_program(wanted);
  const auto entry = backend.load(made.program, made.binary.symbol.c_str());
  if (!entry) throw InvalidArgument("Kernel: \"" + std::string(name) + "\" is not a WW_KERNEL function.");
  state_ = std::make_shared<detail::UserKernel>(
      detail::UserKernel{detail::state_of(comm), std::string(name), made.signature, *entry});
}

const detail::UserKernel& detail::state_of(const Kernel& kernel) {
  if (!kernel.state_) throw InvalidArgument("This kernel has been moved from.");
  return *kernel.state_;
}

void detail::launch_checked(const UserKernel& kernel, const LaunchOptions& options,
                            std::span<const TypedArgument> arguments) {
  CommState& comm = *kernel.comm;
  comm.run_or_tell_peers([&] {
    // Memory that a graph allocates is unknown to the driver until the graph runs.
    Backend* device = comm.backend().is_capturing(comm.stream_for(options.stream)) ? nullptr : &comm.backend();
    launch_kernel(comm, kernel.entry, options,
                  CheckedArguments(kernel.name, kernel.signature, arguments, device).all());
  });
}

}  // namespace warpwire
