// Private and pinned memory, and what streams do to memory.
#include <cstring>

#include "amd/pretended/address_space.hpp"
#include "amd/pretended/hip_streams.hpp"

namespace warpwire::pretended {
namespace {

void touch_from(int gpu, const void* start, std::size_t bytes) {
  if (bytes != 0) AddressSpace::lock().touch(gpu, number_of(start), bytes);
}

hipError_t enqueue_copy(void* to, const void* from, std::size_t bytes, hipStream_t stream, bool may_be_pageable) {
  enqueue(stream, [=, gpu = current_gpu()](auto&) {
    for (const void* end : {static_cast<const void*>(to), from}) {
      if (!may_be_pageable || AddressSpace::lock().find(number_of(end)) != nullptr) touch_from(gpu, end, bytes);
    }
    std::memmove(to, from, bytes);
  });
  return hipSuccess;
}

template <class Word>
void enqueue_write(hipStream_t stream, void* to, Word value) {
  require(number_of(to) % sizeof value == 0, "{} is not aligned to {} bytes", to, sizeof value);
  ++call_counts().stream_writes;
  enqueue(stream, [=, gpu = current_gpu()](auto&) {
    touch_from(gpu, to, sizeof value);
    // Release: pairs with the acquire of a kernel's wait.
    std::atomic_ref(*static_cast<Word*>(to)).store(value, std::memory_order_release);
  });
}

}  // namespace
}  // namespace warpwire::pretended

using namespace warpwire::pretended;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hipError_t hipMallocAsync(void** memory, std::size_t bytes, hipStream_t stream) {
  return hip_call(__func__, [&] {
    constexpr std::size_t kAlignment = 256;
    require(!is_capturing(stream), "the memory would belong to the graph that is being captured");
    *memory = nullptr;
    if (bytes == 0) return hipSuccess;
    if (posix_memalign(memory, kAlignment, bytes) != 0) return hipErrorOutOfMemory;
    std::memset(*memory, 0xcd, std::min(bytes, kPageBytes));
    AddressSpace::lock().add({Origin::malloc_async, number_of(*memory), bytes, current_gpu(), 1U << current_gpu(),
                              std::shared_ptr<void>(*memory, std::free)});
    return hipSuccess;
  });
}

hipError_t hipFreeAsync(void* memory, hipStream_t stream) {
  return hip_call(__func__, [&] {
    require(!is_capturing(stream), "each replay of the graph that is being captured would free the memory");
    if (memory != nullptr) AddressSpace::lock().remove(Origin::malloc_async, number_of(memory));
  });
}

hipError_t hipHostRegister(void* memory, std::size_t bytes, unsigned flags) {
  return hip_call(__func__, [&] {
    require((flags & hipHostRegisterMapped) != 0, "kernels could not reach the memory");
    if (capture_forbids_waiting()) return hipErrorStreamCaptureUnsupported;
    AddressSpace::lock().add({Origin::host_register, number_of(memory), bytes, kHost, std::bitset<kGpus>().set()});
    return hipSuccess;
  });
}

hipError_t hipHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  return hip_call(__func__, [&] {
    const bool is_pinned = AddressSpace::lock().touch(current_gpu(), number_of(on_host), 1).owner == kHost;
    require(is_pinned, "{} is no host memory", on_host);
    *on_device = on_host;
  });
}

hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute attribute, hipDeviceptr_t address) {
  return hip_call(__func__, [&] {
    require(attribute == HIP_POINTER_ATTRIBUTE_DEVICE_POINTER, "the double does not know attribute {}",
            static_cast<int>(attribute));
    if (AddressSpace::lock().find(number_of(address)) == nullptr) return hipErrorInvalidValue;
    *static_cast<void**>(value) = address;
    return hipSuccess;
  });
}

hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return hip_call(__func__, [&] {
    require(kind == hipMemcpyDefault || kind == hipMemcpyDeviceToDeviceNoCU, "the double does not know this kind");
    return enqueue_copy(to, from, bytes, stream, kind == hipMemcpyDefault);
  });
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, std::size_t bytes, hipStream_t stream) {
  return hip_call(__func__, [&] {
    enqueue(stream, [=, gpu = current_gpu()](auto&) {
      touch_from(gpu, to, bytes);
      std::memset(to, value, bytes);
    });
  });
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void* to, std::uint32_t value, unsigned /*flags*/) {
  return hip_call(__func__, [&] { enqueue_write(stream, to, value); });
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void* to, std::uint64_t value, unsigned /*flags*/) {
  return hip_call(__func__, [&] { enqueue_write(stream, to, value); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
