#include <fmt/format.h>

#include "backend/gpu/gpu_backend.hpp"
#include "backend/gpus.hpp"
#include "backend/hip/engine_rings.hpp"
#include "backend/hip/rocm.hpp"
#include "backend/hip/settings.hpp"
#include "base/log.hpp"

namespace warpwire::detail::hip {
namespace {

class HipBackend : public GpuBackend {
 public:
  explicit HipBackend(const BackendChoice& choice) : GpuBackend(choice), choice_(choice) {}

  std::vector<EngineRing> open_engine_rings(std::span<const std::string> destinations) override {
    const std::string manner = copy_engine_setting();
    if (manner == "proxy") return {};
    try {
      return rings_from(*this, choice_, destinations);
    } catch (const Unsupported& reason) {
      const std::string why = fmt::format("{} gets no SDMA queues: {}", device().identity, reason.what());
      if (manner == "sdma") throw Unsupported("WARPWIRE_COPY_ENGINE=sdma, but " + why);
      log_info("The copy-engine path uses the proxy, since " + why);
      return {};
    }
  }

  // Many releases of HIP 7 crash when they are asked for the handle of an ordinary pointer.
  std::optional<ForeignAllocation> export_foreign(void* /*address*/) override { return std::nullopt; }

  std::optional<KernelEntry> load(const Program& program, const char* kernel) override {
    const auto function = gpu().function(program, kernel);
    return function ? std::optional(KernelEntry{*function}) : std::nullopt;
  }

  // A kernel may have all of it without asking.
  void allow_dynamic_shared(KernelEntry /*kernel*/) override {}

  KernelEntry adopt(KernelEntry kernel) override {
    const ContextScope scope(gpu().context());
    Function function = nullptr;
    WW_GPU(hipGetFuncBySymbol, &function, kernel.function);
    return {function};
  }

 protected:
  void start(KernelEntry kernel, LaunchShape shape, void** arguments, NativeStream stream) override {
    WW_GPU(hipModuleLaunchKernel, static_cast<Function>(kernel.function), shape.blocks, 1, 1,
           shape.warps * device().warp_size, 1, 1, shape.dynamic_shared_bytes, stream, arguments, nullptr);
  }

 private:
  BackendChoice choice_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const BackendChoice& choice) { return std::make_unique<HipBackend>(choice); }

RuntimeInfo describe_runtime() {
  const HipRuntime& runtime = hip_runtime();
  return {runtime.file, hip_version_text(runtime.version), Gpu::count()};
}

}  // namespace warpwire::detail::hip
