#include "backend/cuda/memory.hpp"

#include <fcntl.h>

namespace warpwire::detail::cuda {
namespace {

/// One reference to physical memory. Descriptors and mappings hold their own.
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (value != 0) driver().cuMemRelease(value);
  }

  Descriptor exported() const {
    int fd = -1;
    WW_CUDA(cuMemExportToShareableHandle, &fd, value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Descriptor(fd);
  }

  CUmemGenericAllocationHandle value = 0;
};

class GpuRange : public AddressRange {
 public:
  GpuRange(const Gpu& gpu, std::size_t bytes) : gpu_(gpu), bytes_(bytes) {
    const ContextScope scope(gpu_.context());
    WW_CUDA(cuMemAddressReserve, &base_, bytes, gpu.info().granularity, 0, 0);
  }
  GpuRange(const GpuRange&) = delete;
  GpuRange& operator=(const GpuRange&) = delete;
  ~GpuRange() override {
    const RelaxedScope scope(gpu_.context());
    for (const auto& [offset, bytes] : mapped_) driver().cuMemUnmap(base_ + offset, bytes);
    driver().cuMemAddressFree(base_, bytes_);
  }

  std::byte* base() const override { return host_form(base_); }

  void map(std::size_t offset, int handle, std::size_t bytes) override {
    const ContextScope scope(gpu_.context());
    Handle memory;
    WW_CUDA(cuMemImportFromShareableHandle, &memory.value, reinterpret_cast<void*>(std::intptr_t{handle}),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    WW_CUDA(cuMemMap, base_ + offset, bytes, 0, memory.value, 0);
    mapped_.emplace_back(offset, bytes);
    // This is the call that fails when the memory's GPU has no link to ours.
    const CUmemAccessDesc access{gpu_.allocation_properties().location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    WW_CUDA(cuMemSetAccess, base_ + offset, bytes, &access, 1);
  }

 private:
  const Gpu& gpu_;
  std::size_t bytes_;
  CUdeviceptr base_ = 0;
  std::vector<std::pair<std::size_t, std::size_t>> mapped_;
};

}  // namespace

Allocation allocate_shareable(const Gpu& gpu, std::size_t bytes) {
  const ContextScope scope(gpu.context());
  const CUmemAllocationProp properties = gpu.allocation_properties();
  Handle memory;
  WW_CUDA(cuMemCreate, &memory.value, bytes, &properties, 0);
  return {memory.exported(), bytes};
}

std::unique_ptr<AddressRange> reserve_addresses(const Gpu& gpu, std::size_t bytes) {
  return std::make_unique<GpuRange>(gpu, bytes);
}

std::optional<ForeignAllocation> export_allocation_at(const Gpu& gpu, void* address) {
  const ContextScope scope(gpu.context());
  Handle memory;
  if (driver().cuMemRetainAllocationHandle(&memory.value, address) != CUDA_SUCCESS) return std::nullopt;
  CUmemAllocationProp properties{};
  WW_CUDA(cuMemGetAllocationPropertiesFromHandle, &properties, memory.value);
  if ((properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0 ||
      properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE || properties.location.id != gpu.device()) {
    return std::nullopt;
  }
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  WW_CUDA(cuMemGetAddressRange, &base, &bytes, device_pointer(address));
  return ForeignAllocation{{memory.exported(), bytes}, host_form(base)};
}

}  // namespace warpwire::detail::cuda
