#include "backend/gpu/vendor.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

namespace warpwire::detail::cuda {

void* open_library() {
  if (void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) return library;
  throw Unsupported(fmt::format(
      "The NVIDIA driver cannot be loaded ({}). Install a current one, or use backend \"cpu\".", dlerror()));
}

const char* error_name(const Driver& calls, Result result) {
  const char* name = nullptr;
  calls.cuGetErrorName(result, &name);
  return name;
}

// The driver keeps none.
void forget_last_error() noexcept {}

std::optional<int> current_ordinal() {
  CUdevice current = 0;
  return driver().current_device(&current) == kSuccess ? std::optional(current) : std::nullopt;
}

OpenedDevice open_device(int ordinal, const std::string& /*sysfs*/) {
  CUdevice device = 0;
  WW_GPU(cuDeviceGet, &device, ordinal);
  const auto attribute = [device](CUdevice_attribute which) {
    int value = 0;
    WW_GPU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  char name[256] = {};
  WW_GPU(cuDeviceGetName, name, sizeof name, device);
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  if (major < 8 || attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
    throw Unsupported(
        fmt::format("GPU {} ({}) is older than sm_80, or cannot share its memory with other processes. "
                    "Choose another device, or use backend \"cpu\".",
                    ordinal, name));
  }
  CUuuid uuid{};
  WW_GPU(cuDeviceGetUuid, &uuid, device);
  Context context = nullptr;
  WW_GPU(cuDevicePrimaryCtxRetain, &context, device);
  MemoryProperties memory{};
  memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory.requestedHandleTypes = kByDescriptor;
  memory.location.type = kOnDevice;
  memory.location.id = device;
  memory.allocFlags.gpuDirectRDMACapable = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  const DeviceInfo info{
      .backend = "cuda",
      .name = name,
      .identity = "GPU-" + to_hex({uuid.bytes, sizeof uuid.bytes}),
      .ordinal = ordinal,
      .compute_units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .unit_pool = {},
      .max_resident_blocks = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .max_warps = 32,
      .warp_size = 32,
      .granularity = 0,
      .max_dynamic_shared = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)),
      .max_concurrent_streams = std::clamp(integer_setting("CUDA_DEVICE_MAX_CONNECTIONS").value_or(8), 1, 32),
      .pci_address =
          fmt::format("{:04x}:{:02x}:{:02x}.0", attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                      attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)),
      .arch = fmt::format("sm_{}{}", major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
      .roomy_threads = kRoomyNvidiaThreads};
  return {.info = info, .context = context, .shareable_memory = memory, .frees_addresses = true};
}

Module load_program(const DeviceInfo& device, const Program& program) {
  Module module = nullptr;
  const Result result = driver().load_module(&module, program.cuda_image);
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    throw Unsupported(
        fmt::format("This build has no kernels for {}. Add {} to WARPWIRE_CUDA_ARCHITECTURES and build again.",
                    device.name, device.arch.substr(device.arch.find('_') + 1)));
  }
  check(result, driver().load_module.name);
  unsigned count = 0;
  WW_GPU(cuModuleGetFunctionCount, &count, module);
  std::vector<Function> functions(count);
  WW_GPU(cuModuleEnumerateFunctions, functions.data(), count, module);
  for (Function function : functions) WW_GPU(cuFuncLoad, function);
  return module;
}

std::unique_lock<std::mutex> lock_mappings() { return {}; }

void* shareable_handle(int& descriptor) { return reinterpret_cast<void*>(std::intptr_t{descriptor}); }

DevicePointer allocate_on_stream(std::size_t bytes, NativeStream stream) {
  DevicePointer address = 0;
  WW_GPU(cuMemAllocAsync, &address, bytes, stream);
  return address;
}

void queue_any_copy(void* to, const void* from, std::size_t bytes, NativeStream stream) {
  WW_GPU(cuMemcpyAsync, device_pointer(to), device_pointer(from), bytes, stream);
}

void queue_engine_copy(CopyEngine::Copy copy, NativeStream stream) {
  WW_GPU(cuMemcpyDtoDAsync, device_pointer(copy.to), device_pointer(copy.from), copy.bytes, stream);
}

bool queue_copies_at_once([[maybe_unused]] std::span<const CopyEngine::Copy> copies,
                          [[maybe_unused]] NativeStream stream) {
#if CUDA_VERSION >= 13000
  if (copies.size() < 2 || driver().cuMemcpyBatchAsync.function == nullptr) return false;
  std::vector<DevicePointer> to;
  std::vector<DevicePointer> from;
  std::vector<std::size_t> bytes;
  for (const CopyEngine::Copy& copy : copies) {
    to.push_back(device_pointer(copy.to));
    from.push_back(device_pointer(copy.from));
    bytes.push_back(copy.bytes);
  }
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  attributes.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
  std::size_t first = 0;
  WW_GPU(cuMemcpyBatchAsync, to.data(), from.data(), bytes.data(), copies.size(), &attributes, &first, 1, stream);
  return true;
#else
  return false;
#endif
}

// By default the driver puts a system-scope fence before each write.
void queue_stores(std::span<const CopyEngine::Store> stores, NativeStream stream) {
  std::array<CUstreamBatchMemOpParams, 128> writes;  // NOLINT(*-member-init)
  while (!stores.empty()) {
    const std::size_t count = std::min(stores.size(), writes.size());
    for (std::size_t i = 0; i < count; ++i) {
      auto& write = writes[i].writeValue = {};
      write.address = device_pointer(stores[i].to);
      if (stores[i].bytes == sizeof(std::uint64_t)) {
        write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
        write.value64 = stores[i].value;
      } else {
        write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        write.value = static_cast<std::uint32_t>(stores[i].value);
      }
    }
    WW_GPU(cuStreamBatchMemOp, stream, count, writes.data(), 0);
    stores = stores.subspan(count);
  }
}

}  // namespace warpwire::detail::cuda
