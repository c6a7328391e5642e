// The runtime's version, its errors, and the GPUs that a process sees.
#include <sstream>

#include "amd/pretended/hip_runtime.hpp"
#include "amd/pretended/machine.hpp"

namespace warpwire::pretended {
namespace {

/// Each block is a thread of the host, and each rank has a GPU to itself.
constexpr int kComputeUnits = 7;

thread_local int current_ordinal = 0;

struct VisibleGpus {
  VisibleGpus() {
    std::vector<int> present;
    for (const int gpu : kHipOrder) {
      if (!machine().hidden_gpus.contains(gpu)) present.push_back(gpu);
    }
    const auto wanted = detail::setting("HIP_VISIBLE_DEVICES");
    if (!wanted) gpus = present;
    // The list ends at the first entry that names no GPU.
    std::istringstream list(wanted.value_or(""));
    for (std::size_t index = 0; list >> index && index < present.size(); list.ignore()) gpus.push_back(present[index]);
  }

  std::vector<int> gpus;
};

/// By ordinal.
const std::vector<int>& visible_gpus() { return detail::immortal<VisibleGpus>().gpus; }

}  // namespace

int gpu_of(int ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(visible_gpus()), "device {} of {}", ordinal, visible_gpus().size());
  return visible_gpus()[ordinal];
}

int current_gpu() { return gpu_of(current_ordinal); }

int hip_minor() { return machine().hip_minor < 0 ? HIP_VERSION_MINOR : machine().hip_minor; }

}  // namespace warpwire::pretended

using namespace warpwire::pretended;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hipError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION + (hip_minor() - HIP_VERSION_MINOR) * 100'000;
  return hipSuccess;
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorName(hipError_t error) {
  switch (error) {
#define WW_NAME(name) \
  case name:          \
    return #name;
    WW_NAME(hipSuccess)
    WW_NAME(hipErrorIllegalState)
    WW_NAME(hipErrorInvalidDeviceFunction)
    WW_NAME(hipErrorInvalidValue)
    WW_NAME(hipErrorNoBinaryForGpu)
    WW_NAME(hipErrorNoDevice)
    WW_NAME(hipErrorNotFound)
    WW_NAME(hipErrorNotReady)
    WW_NAME(hipErrorOutOfMemory)
    WW_NAME(hipErrorStreamCaptureInvalidated)
    WW_NAME(hipErrorStreamCaptureIsolation)
    WW_NAME(hipErrorStreamCaptureUnsupported)
#undef WW_NAME
    default:
      return "hipErrorUnknown";
  }
}

hipError_t hipInit(unsigned flags) {
  return hip_call(__func__, [&] {
    require(flags == 0, "flags {}", flags);
    return visible_gpus().empty() ? hipErrorNoDevice : hipSuccess;
  });
}

hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return hipInit(0);
}

hipError_t hipGetDevice(int* ordinal) {
  *ordinal = current_ordinal;
  return hipInit(0);
}

hipError_t hipSetDevice(int ordinal) {
  return hip_call(__func__, [&] {
    gpu_of(ordinal);
    current_ordinal = ordinal;
  });
}

hipError_t hipDeviceGetPCIBusId(char* text, int bytes, int ordinal) {
  return hip_call(__func__, [&] {
    const int gpu = gpu_of(ordinal);
    const int length = std::snprintf(text, bytes, "%04x:%02x:00.0", pci_domain_of(gpu), pci_bus_of(gpu));
    require(length < bytes, "{} bytes do not hold an address", bytes);
  });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  return hip_call(__func__, [&] {
    gpu_of(ordinal);
    *properties = {};
    fmt::format_to(properties->name, "Pretended {}", machine().arch);
    fmt::format_to(properties->gcnArchName, "{}:sramecc+:xnack-", machine().arch);
    properties->warpSize = machine().wave_size();
    properties->multiProcessorCount = kComputeUnits;
    properties->sharedMemPerBlock = machine().shared_bytes();
    properties->maxThreadsPerBlock = kWavesInBlock * machine().wave_size();
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
  return hip_call(__func__, [&] {
    constexpr int kClockKilohertz = 100'000;
    gpu_of(ordinal);
    const bool is_clock = attribute == hipDeviceAttributeWallClockRate;
    require(is_clock || attribute == hipDeviceAttributeVirtualMemoryManagementSupported,
            "the double does not know attribute {}", static_cast<int>(attribute));
    *value = is_clock ? kClockKilohertz : 1;
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
