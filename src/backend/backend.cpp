#include "backend/backend.hpp"

#include <fmt/format.h>

#include "backend/cpu/cpu_backend.hpp"
#include "base/log.hpp"

#if defined(WW_WITH_CUDA)
#include "backend/cuda/cuda_backend.hpp"
#endif

namespace warpwire::detail {
namespace {

std::unique_ptr<Backend> make_cuda([[maybe_unused]] const BackendChoice& choice) {
#if defined(WW_WITH_CUDA)
  return make_cuda_backend(choice);
#else
  throw Unsupported("This build of warpwire has no CUDA backend. Build it where nvcc is, or use backend \"cpu\".");
#endif
}

std::unique_ptr<Backend> make_cpu(const BackendChoice& choice) {
  if (choice.device.value_or(0) != 0) {
    throw InvalidArgument(fmt::format("device={}, but the cpu backend has only device 0.", *choice.device));
  }
  return std::make_unique<CpuBackend>();
}

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendChoice& choice) {
  if (choice.name == "cpu") return make_cpu(choice);
  if (choice.name == "cuda") return make_cuda(choice);
  if (choice.name == "hip") throw Unsupported(R"(This build of warpwire has no HIP backend. Use "cuda" or "cpu".)");
  if (choice.name != "auto") {
    throw InvalidArgument(fmt::format(R"(backend="{}" is none of "auto", "cpu", "cuda" and "hip".)", choice.name));
  }
  try {
    return make_cuda(choice);
  } catch (const Unsupported& reason) {
    log_info(fmt::format("Using the cpu backend: {}", reason.what()));
    return make_cpu(choice);
  }
}

KernelEntry load_required(Backend& backend, const Program& program, const char* kernel) {
  if (const auto entry = backend.load(program, kernel)) return *entry;
  throw Unsupported(
      fmt::format("This build has no kernel {} in {} for {}.", kernel, program.name, backend.device().name));
}

}  // namespace warpwire::detail
