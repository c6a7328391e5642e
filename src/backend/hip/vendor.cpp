#include "backend/gpu/vendor.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/hip/identity.hpp"
#include "backend/hip/rocm.hpp"
#include "backend/hip/settings.hpp"
#include "base/log.hpp"

namespace warpwire::detail::hip {
namespace {

static_assert(HIP_VERSION_MAJOR == kHipMajor, "the runtime's structs change between major versions");

int attribute_of(int ordinal, hipDeviceAttribute_t which) {
  int value = 0;
  WW_GPU(hipDeviceGetAttribute, &value, which, ordinal);
  return value;
}

/// On gfx1250, freeing addresses can hang while peers still map the memory that was there.
bool frees_addresses_on(const std::string& arch) { return free_addresses_setting().value_or(arch != "gfx1250"); }

void check_clock(const DeviceInfo& device) {
  constexpr int kAssumedKilohertz = 100'000;
  const int kilohertz = attribute_of(device.ordinal, hipDeviceAttributeWallClockRate);
  if (kilohertz == kAssumedKilohertz) return;
  log_warning(
      fmt::format("The clock of {} runs at {} kHz, but kernels take it for {}. Their timeouts are off by as much.",
                  device.name, kilohertz, kAssumedKilohertz));
}

}  // namespace

void* open_library() { return hip_runtime().handle; }

const char* error_name(const Driver& calls, Result result) { return calls.hipGetErrorName(result); }

// NOLINTNEXTLINE(bugprone-exception-escape): a call has failed, so the runtime has loaded.
void forget_last_error() noexcept { static_cast<void>(driver().hipGetLastError.function()); }

// A thread that has chosen none has device 0.
std::optional<int> current_ordinal() {
  int current = 0;
  WW_GPU(current_device, &current);
  return current != 0 ? std::optional(current) : std::nullopt;
}

OpenedDevice open_device(int ordinal, const std::string& sysfs) {
  hipDeviceProp_t facts{};
  WW_GPU(hipGetDeviceProperties, &facts, ordinal);
  const std::string target = facts.gcnArchName;  // "gfx942:sramecc+:xnack-"
  const std::string arch = target.substr(0, target.find(':'));
  if (std::string_view(" " WW_HIP_ARCHITECTURES " ").find(" " + arch + " ") == std::string_view::npos) {
    throw Unsupported(
        fmt::format("This build has no kernels for {} ({}), but only for {}. WARPWIRE_HIP_ARCHITECTURES can name "
                    "gfx942, gfx950 and gfx1250.",
                    facts.name, arch, WW_HIP_ARCHITECTURES));
  }
  if (attribute_of(ordinal, hipDeviceAttributeVirtualMemoryManagementSupported) == 0) {
    throw Unsupported(fmt::format(
        "GPU {} ({}) cannot share its memory with other processes. Update the amdgpu driver, or use backend \"cpu\".",
        ordinal, facts.name));
  }
  char pci_address[32] = {};
  WW_GPU(hipDeviceGetPCIBusId, pci_address, sizeof pci_address, ordinal);
  const KfdTopology topology = KfdTopology::read(sysfs);
  const KfdGpu* node = topology.at(pci_address);
  if (node == nullptr) {
    throw Unsupported(
        fmt::format("GPU {} ({}) is at {}, but none of the {} GPUs in {}/class/kfd is. See `warpwire doctor`.", ordinal,
                    facts.name, pci_address, topology.gpus.size(), sysfs));
  }
  MemoryProperties memory{};
  // A peer's stores do not reach this GPU's cache.
  memory.type = hipMemAllocationTypeUncached;
  memory.requestedHandleTypes = kByDescriptor;
  memory.location = {kOnDevice, ordinal};
  if (std::size_t bytes = 0; driver().granularity(&bytes, &memory, kGranularity) != kSuccess) {
    throw Unsupported(fmt::format("{} refuses uncached memory. It takes HIP 7.0.2 or later.", hip_runtime().file));
  }
  // The null stream takes a queue.
  const int streams = std::max(integer_setting("GPU_MAX_HW_QUEUES").value_or(4) - 1, 1);
  const DeviceInfo info{.backend = "hip",
                        .name = facts.name,
                        .identity = identity_of(*node),
                        .ordinal = ordinal,
                        .compute_units = facts.multiProcessorCount,
                        .unit_pool = {},
                        .max_resident_blocks = facts.multiProcessorCount,
                        .max_warps = facts.maxThreadsPerBlock / facts.warpSize,
                        .warp_size = facts.warpSize,
                        .granularity = 0,
                        .max_dynamic_shared = facts.sharedMemPerBlock,
                        .max_concurrent_streams = streams,
                        // A partition's number stands in the place of the PCI function.
                        .pci_address = node->pci_address.substr(0, node->pci_address.rfind('.')) + ".0",
                        .arch = arch,
                        .fp8 = arch == "gfx942" ? Dtype::fp8_e4m3fnuz : Dtype::fp8_e4m3,
                        .roomy_threads = kRoomyAmdThreads};
  check_clock(info);
  return {.info = info, .context = ordinal, .shareable_memory = memory, .frees_addresses = frees_addresses_on(arch)};
}

Module load_program(const DeviceInfo& device, const Program& program) {
  // A device opens only if the build has its architecture.
  const auto image = std::ranges::find(program.hip_images, device.arch, &HipImage::arch);
  Module module = nullptr;
  WW_GPU(load_module, &module, image->code);
  return module;
}

// ROCr races when one thread imports memory while another maps some.
std::unique_lock<std::mutex> lock_mappings() {
  struct Mappings {
    std::mutex mutex;
  };
  return std::unique_lock(immortal<Mappings>().mutex);
}

void* shareable_handle(int& descriptor) {
  constexpr int kTakesItByValue = 70'100'000;
  return hip_runtime().version < kTakesItByValue ? &descriptor : reinterpret_cast<void*>(std::intptr_t{descriptor});
}

DevicePointer allocate_on_stream(std::size_t bytes, NativeStream stream) {
  void* address = nullptr;
  WW_GPU(hipMallocAsync, &address, bytes, stream);
  return address;
}

void queue_any_copy(void* to, const void* from, std::size_t bytes, NativeStream stream) {
  WW_GPU(hipMemcpyAsync, to, from, bytes, hipMemcpyDefault, stream);
}

// HIP takes mapped memory for this GPU's own, and by default copies that with a kernel.
void queue_engine_copy(CopyEngine::Copy copy, NativeStream stream) {
  WW_GPU(hipMemcpyAsync, copy.to, copy.from, copy.bytes, hipMemcpyDeviceToDeviceNoCU, stream);
}

bool queue_copies_at_once(std::span<const CopyEngine::Copy> /*copies*/, NativeStream /*stream*/) { return false; }

void queue_stores(std::span<const CopyEngine::Store> stores, NativeStream stream) {
  for (const auto& [to, value, bytes] : stores) {
    bytes == sizeof value ? WW_GPU(hipStreamWriteValue64, stream, to, value, 0)
                          : WW_GPU(hipStreamWriteValue32, stream, to, static_cast<std::uint32_t>(value), 0);
  }
}

}  // namespace warpwire::detail::hip
