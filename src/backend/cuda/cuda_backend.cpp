#include <fmt/format.h>

#include "backend/gpu/gpu_backend.hpp"
#include "backend/gpu/memory.hpp"
#include "backend/gpus.hpp"
#include "base/libraries.hpp"

namespace warpwire::detail::cuda {
namespace {

class CudaBackend : public GpuBackend {
 public:
  explicit CudaBackend(const BackendChoice& choice) : GpuBackend(choice) {}

  std::optional<ForeignAllocation> export_foreign(void* address) override {
    const ContextScope scope(gpu().context());
    PhysicalMemory memory;
    if (driver().cuMemRetainAllocationHandle(&memory.value, address) != kSuccess) return std::nullopt;
    MemoryProperties properties{};
    WW_GPU(cuMemGetAllocationPropertiesFromHandle, &properties, memory.value);
    if ((properties.requestedHandleTypes & kByDescriptor) == 0 || properties.location.type != kOnDevice ||
        properties.location.id != gpu().shareable_memory().location.id) {
      return std::nullopt;
    }
    DevicePointer base{};
    std::size_t bytes = 0;
    WW_GPU(cuMemGetAddressRange, &base, &bytes, device_pointer(address));
    return ForeignAllocation{{memory.exported(), bytes}, host_form(base)};
  }

  std::optional<KernelEntry> load(const Program& program, const char* kernel) override {
    const auto function = gpu().function(program, kernel);
    if (!function) return std::nullopt;
    const ContextScope scope(gpu().context());
    int architecture = 0;
    WW_GPU(cuFuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, *function);
    return KernelEntry{.function = *function, .can_start_early = architecture >= 90};
  }

  void allow_dynamic_shared(KernelEntry kernel) override {
    const ContextScope scope(gpu().context());
    auto* function = static_cast<Function>(kernel.function);
    int static_bytes = 0;
    WW_GPU(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    WW_GPU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           static_cast<int>(device().max_dynamic_shared) - static_bytes);
  }

  KernelEntry adopt(KernelEntry kernel) override {
    const ContextScope scope(gpu().context());
    Function function = nullptr;
    WW_GPU(cuKernelGetFunction, &function, static_cast<CUkernel>(kernel.function));
    WW_GPU(cuFuncLoad, function);
    return {function};
  }

 protected:
  void start(KernelEntry kernel, LaunchShape shape, void** arguments, NativeStream stream) override {
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = static_cast<unsigned>(shape.warps * device().warp_size),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = static_cast<unsigned>(shape.dynamic_shared_bytes),
                                .hStream = stream,
                                .attrs = &early,
                                .numAttrs = shape.start_early && kernel.can_start_early ? 1U : 0U};
    WW_GPU(cuLaunchKernelEx, &config, static_cast<Function>(kernel.function), arguments, nullptr);
  }
};

}  // namespace

std::unique_ptr<Backend> open_backend(const BackendChoice& choice) { return std::make_unique<CudaBackend>(choice); }

RuntimeInfo describe_runtime() {
  int version = 0;
  WW_GPU(cuDriverGetVersion, &version);
  return {file_of(reinterpret_cast<const void*>(driver().init.function)),
          fmt::format("{}.{}", version / 1000, version % 1000 / 10), Gpu::count()};
}

}  // namespace warpwire::detail::cuda
