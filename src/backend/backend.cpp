#include "backend/backend.hpp"

#include <fmt/format.h>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/gpus.hpp"
#include "base/log.hpp"

namespace warpwire::detail {

#if !defined(WW_WITH_CUDA)
RuntimeInfo cuda::describe_runtime() {
  throw Unsupported("This build of warpwire has no CUDA backend. Build it where nvcc is, or use backend \"cpu\".");
}
std::unique_ptr<Backend> cuda::open_backend(const BackendChoice& /*choice*/) { return describe_runtime(), nullptr; }
#endif

#if !defined(WW_WITH_HIP)
RuntimeInfo hip::describe_runtime() {
  throw Unsupported("This build of warpwire has no HIP backend. Build it where ROCm 7 is, or use backend \"cpu\".");
}
std::unique_ptr<Backend> hip::open_backend(const BackendChoice& /*choice*/) { return describe_runtime(), nullptr; }
#endif

std::unique_ptr<Backend> make_backend(const BackendChoice& choice) {
  if (choice.name == "cuda") return cuda::open_backend(choice);
  if (choice.name == "hip") return hip::open_backend(choice);
  if (choice.name == "auto") {
    for (const auto& [name, open] : {std::pair("cuda", &cuda::open_backend), std::pair("hip", &hip::open_backend)}) {
      try {
        return open(choice);
      } catch (const Unsupported& reason) {
        log_info(fmt::format("Not using the {} backend: {}", name, reason.what()));
      }
    }
  } else if (choice.name != "cpu") {
    throw InvalidArgument(fmt::format(R"(backend="{}" is none of "auto", "cpu", "cuda" and "hip".)", choice.name));
  }
  if (choice.device.value_or(0) != 0) {
    throw InvalidArgument(fmt::format("device={}, but the cpu backend has only device 0.", *choice.device));
  }
  return std::make_unique<CpuBackend>();
}

RuntimeInfo runtime_of(const std::string& backend) {
  return backend == "hip" ? hip::describe_runtime() : cuda::describe_runtime();
}

KernelEntry load_required(Backend& backend, const Program& program, const char* kernel) {
  if (const auto entry = backend.load(program, kernel)) return *entry;
  throw Unsupported(
      fmt::format("This build has no kernel {} in {} for {}.", kernel, program.name, backend.device().name));
}

}  // namespace warpwire::detail
