#include "backend/cuda/gpu.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace warpwire::detail::cuda {

Gpu& Gpu::open(int ordinal) {
  struct Opened {
    std::mutex mutex;
    std::map<int, std::unique_ptr<Gpu>> by_ordinal;
  };
  auto& opened = immortal<Opened>();
  const std::lock_guard lock(opened.mutex);
  auto& gpu = opened.by_ordinal[ordinal];
  if (!gpu) gpu.reset(new Gpu(ordinal));
  return *gpu;
}

Gpu::Gpu(int ordinal) {
  WW_CUDA(cuDeviceGet, &device_, ordinal);
  char name[256] = {};
  WW_CUDA(cuDeviceGetName, name, sizeof name, device_);
  if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 8 ||
      attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
    throw Unsupported(
        fmt::format("GPU {} ({}) is older than sm_80, or cannot share its memory with other processes. "
                    "Choose another device, or use backend \"cpu\".",
                    ordinal, name));
  }
  CUuuid uuid{};
  WW_CUDA(cuDeviceGetUuid, &uuid, device_);
  WW_CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
  const CUmemAllocationProp properties = allocation_properties();
  std::size_t granularity = 0;
  WW_CUDA(cuMemGetAllocationGranularity, &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  info_ = {
      .backend = "cuda",
      .name = name,
      .identity = "GPU-" + to_hex({uuid.bytes, sizeof uuid.bytes}),
      .ordinal = ordinal,
      .compute_units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .unit_pool = {},
      .max_resident_blocks = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .max_warps = 32,
      .warp_size = 32,
      .granularity = granularity,
      .max_dynamic_shared = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)),
      .max_concurrent_streams = std::clamp(integer_setting("CUDA_DEVICE_MAX_CONNECTIONS").value_or(8), 1, 32),
      .pci_address =
          fmt::format("{:04x}:{:02x}:{:02x}.0", attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                      attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID))};
}

int Gpu::attribute(CUdevice_attribute which) const {
  int value = 0;
  WW_CUDA(cuDeviceGetAttribute, &value, which, device_);
  return value;
}

CUmemAllocationProp Gpu::allocation_properties() const {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_;
  properties.allocFlags.gpuDirectRDMACapable = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  return properties;
}

CUmodule Gpu::load_module(const Program& program) const {
  CUmodule module = nullptr;
  const CUresult result = driver().cuModuleLoadData(&module, program.cuda_image);
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    throw Unsupported(
        fmt::format("This build has no kernels for {}. Add {}{} to WARPWIRE_CUDA_ARCHITECTURES and build again.",
                    info_.name, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)));
  }
  check(result, "cuModuleLoadData");
  unsigned count = 0;
  WW_CUDA(cuModuleGetFunctionCount, &count, module);
  std::vector<CUfunction> functions(count);
  WW_CUDA(cuModuleEnumerateFunctions, functions.data(), count, module);
  for (CUfunction function : functions) WW_CUDA(cuFuncLoad, function);
  return module;
}

std::optional<CUfunction> Gpu::function(const Program& program, const char* kernel) {
  const RelaxedScope scope(context_);
  const std::lock_guard lock(mutex_);
  CUmodule& module = modules_[program.cuda_image];
  if (module == nullptr) module = load_module(program);
  CUfunction function = nullptr;
  const CUresult result = driver().cuModuleGetFunction(&function, module, kernel);
  if (result == CUDA_ERROR_NOT_FOUND) return std::nullopt;
  check(result, "cuModuleGetFunction");
  return function;
}

PinnedPage Gpu::pinned_page() {
  // A whole number of pages on hosts whose pages are 64 KiB.
  constexpr std::size_t kSlabBytes = 16 * PinnedPage::kBytes;
  const ContextScope scope(context_);
  const std::lock_guard lock(mutex_);
  if (spare_pages_.empty()) {
    // The driver frees its own pinned memory at exit, when a control thread may still be reading it.
    std::unique_ptr<void, void (*)(void*)> slab(std::aligned_alloc(kSlabBytes, kSlabBytes), std::free);
    WW_CUDA(cuMemHostRegister, slab.get(), kSlabBytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    auto* pages = static_cast<std::byte*>(slab.release());
    for (std::size_t at = 0; at < kSlabBytes; at += PinnedPage::kBytes) spare_pages_.push_back(pages + at);
  }
  std::byte* page = spare_pages_.back();
  CUdeviceptr on_device = 0;
  WW_CUDA(cuMemHostGetDevicePointer, &on_device, page, 0);
  spare_pages_.pop_back();
  std::memset(page, 0, PinnedPage::kBytes);
  const auto give_back = [this](std::byte* spare) {
    const std::lock_guard relock(mutex_);
    spare_pages_.push_back(spare);
  };
  return {{page, give_back}, host_form(on_device)};
}

}  // namespace warpwire::detail::cuda
