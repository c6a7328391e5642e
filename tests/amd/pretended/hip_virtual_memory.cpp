// Memory that processes share. It is a memfd, whose name says which GPU has it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "amd/pretended/address_space.hpp"
#include "amd/pretended/hip_runtime.hpp"

namespace warpwire::pretended {
namespace {

constexpr std::size_t kGpuBytes = std::size_t{8} << 30;
constexpr std::string_view kFileName = "memory of pretended GPU ";

struct Physical {
  detail::Descriptor file;
  std::size_t bytes;
  int gpu;
};

using Memories = Handles<hipMemGenericAllocationHandle_t, Physical>;

/// Sizes by start. The address space's lock guards it.
struct Reservations : std::map<std::uint64_t, std::uint64_t> {};

Reservations& reservations() { return detail::immortal<Reservations>(); }

void require_whole_pages(std::size_t bytes) {
  require(bytes != 0 && bytes % kPageBytes == 0, "{} bytes are no multiple of the granularity", bytes);
}

int gpu_at(const hipMemLocation& location) {
  require(location.type == hipMemLocationTypeDevice, "the location is no device");
  return gpu_of(location.id);
}

int gpu_of_window(const hipMemAllocationProp& properties) {
  require(properties.type == hipMemAllocationTypeUncached, "a GPU would cache what its peers write to this memory");
  require(properties.requestedHandleType == hipMemHandleTypePosixFileDescriptor, "the memory could not be exported");
  return gpu_at(properties.location);
}

void* map_nothing(void* at, std::size_t bytes) {
  return mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0), -1,
              0);
}

Region& whole_mapping(AddressSpace& space, void* start, std::size_t bytes) {
  Region& region = space.exactly(Origin::mem_map, number_of(start));
  require(region.bytes == bytes, "{} bytes of a mapping of {}", bytes, region.bytes);
  return region;
}

/// HIP 7.0 takes a pointer to the descriptor, and later ones the descriptor itself.
int descriptor_in(void* handle) {
  const bool is_pointer = number_of(handle) > INT_MAX;
  require(is_pointer == (hip_minor() == 0), "HIP 7.{} takes a descriptor in the other form", hip_minor());
  return is_pointer ? *static_cast<int*>(handle) : static_cast<int>(number_of(handle));
}

}  // namespace
}  // namespace warpwire::pretended

using namespace warpwire::pretended;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hipError_t hipMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = kGpuBytes;
  return hipSuccess;
}

hipError_t hipMemGetAllocationGranularity(std::size_t* granularity, const hipMemAllocationProp* properties,
                                          hipMemAllocationGranularity_flags /*which*/) {
  return hip_call(__func__, [&] {
    gpu_of_window(*properties);
    *granularity = kPageBytes;
  });
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, std::size_t bytes,
                        const hipMemAllocationProp* properties, unsigned long long /*flags*/) {
  return hip_call(__func__, [&] {
    const int gpu = gpu_of_window(*properties);
    require_whole_pages(bytes);
    if (bytes > kGpuBytes) return hipErrorOutOfMemory;
    warpwire::detail::Descriptor file(memfd_create(fmt::format("{}{}", kFileName, gpu).c_str(), MFD_CLOEXEC));
    // New memory holds whatever it held before.
    const std::string litter(kPageBytes, '\xcd');
    for (const std::size_t at : {std::size_t{0}, bytes - kPageBytes}) {
      if (pwrite(file.get(), litter.data(), litter.size(), static_cast<off_t>(at)) < 0) return hipErrorOutOfMemory;
    }
    *handle = Memories::add(std::make_shared<Physical>(Physical{std::move(file), bytes, gpu}));
    return hipSuccess;
  });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
  return hip_call(__func__, [&] { Memories::remove(handle); });
}

hipError_t hipMemExportToShareableHandle(void* descriptor, hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType type, unsigned long long /*flags*/) {
  return hip_call(__func__, [&] {
    require(type == hipMemHandleTypePosixFileDescriptor, "the handle is to be no descriptor");
    *static_cast<int*>(descriptor) = dup(Memories::get(handle)->file.get());
  });
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* shared,
                                           hipMemAllocationHandleType type) {
  return hip_call(__func__, [&] {
    require(type == hipMemHandleTypePosixFileDescriptor, "the handle is no descriptor");
    warpwire::detail::Descriptor file(fcntl(descriptor_in(shared), F_DUPFD_CLOEXEC, 0));
    require(static_cast<bool>(file), "the descriptor is not open");
    const std::filesystem::path link = fmt::format("/proc/self/fd/{}", file.get());
    const std::string name = std::filesystem::read_symlink(link);
    const std::size_t at = name.find(kFileName);
    require(at != std::string::npos, "{} is no GPU's memory", name);
    const int gpu = std::stoi(name.substr(at + kFileName.size()));
    *handle = Memories::add(std::make_shared<Physical>(Physical{std::move(file), file_size(link), gpu}));
  });
}

hipError_t hipMemAddressReserve(void** start, std::size_t bytes, std::size_t alignment, void* /*hint*/,
                                unsigned long long /*flags*/) {
  return hip_call(__func__, [&] {
    require_whole_pages(bytes);
    require(alignment <= kPageBytes, "the double aligns only to the granularity");
    const auto space = AddressSpace::lock();
    *start = map_nothing(nullptr, bytes);
    if (*start == MAP_FAILED) return hipErrorOutOfMemory;
    reservations()[number_of(*start)] = bytes;
    ++call_counts().address_reservations;
    return hipSuccess;
  });
}

hipError_t hipMemAddressFree(void* start, std::size_t bytes) {
  return hip_call(__func__, [&] {
    auto space = AddressSpace::lock();
    const auto reservation = reservations().extract(number_of(start));
    require(reservation && reservation.mapped() == bytes, "no reservation of {} bytes begins at {}", bytes, start);
    require(space.find(number_of(start), bytes) == nullptr, "memory is still mapped there");
    munmap(start, bytes);
    ++call_counts().address_frees;
  });
}

hipError_t hipMemMap(void* start, std::size_t bytes, std::size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long /*flags*/) {
  return hip_call(__func__, [&] {
    const auto memory = Memories::get(handle);
    require(offset == 0 && bytes == memory->bytes, "{} bytes at offset {} of {}", bytes, offset, memory->bytes);
    auto space = AddressSpace::lock();
    const auto after = reservations().upper_bound(number_of(start));
    require(after != reservations().begin() &&
                number_of(start) + bytes <= std::prev(after)->first + std::prev(after)->second,
            "the {} bytes at {} are not reserved", bytes, start);
    space.add({Origin::mem_map, number_of(start), bytes, memory->gpu, {}, memory});
    ++call_counts().live_mappings;
    // Nothing may touch it before hipMemSetAccess.
    require(mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->file.get(), 0) == start, "mmap failed");
  });
}

hipError_t hipMemSetAccess(void* start, std::size_t bytes, const hipMemAccessDesc* accesses, std::size_t count) {
  return hip_call(__func__, [&] {
    auto space = AddressSpace::lock();
    Region& region = whole_mapping(space, start, bytes);
    for (const hipMemAccessDesc& access : std::span(accesses, count)) {
      require(access.flags == hipMemAccessFlagsProtReadWrite, "the double knows only access to read and write");
      region.reachable_from.set(gpu_at(access.location));
      mprotect(start, bytes, PROT_READ | PROT_WRITE);
    }
  });
}

hipError_t hipMemUnmap(void* start, std::size_t bytes) {
  return hip_call(__func__, [&] {
    auto space = AddressSpace::lock();
    whole_mapping(space, start, bytes);
    space.remove(Origin::mem_map, number_of(start));
    map_nothing(start, bytes);
    --call_counts().live_mappings;
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
