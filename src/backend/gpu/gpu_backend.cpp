#include "backend/gpu/gpu_backend.hpp"

#include "backend/gpu/copy_engine.hpp"
#include "backend/gpu/host_copier.hpp"
#include "backend/gpu/memory.hpp"

namespace warpwire::detail::WW_VENDOR {

std::size_t GpuBackend::free_bytes() {
  const ContextScope scope(gpu_.context());
  std::size_t free = 0;
  std::size_t total = 0;
  WW_GPU(memory_totals, &free, &total);
  return free;
}

Allocation GpuBackend::allocate(std::size_t bytes) { return allocate_shareable(gpu_, bytes); }

void GpuBackend::zero(std::byte* memory, std::size_t bytes) {
  const ContextScope scope(gpu_.context());
  WW_GPU(fill, device_pointer(memory), 0, bytes, native(stream()));
  synchronize(stream());
}

std::unique_ptr<AddressRange> GpuBackend::reserve(std::size_t bytes) { return reserve_addresses(gpu_, bytes); }

std::shared_ptr<std::byte> GpuBackend::allocate_private(std::size_t bytes, Stream stream) {
  const ContextScope scope(gpu_.context());
  return {host_form(allocate_on_stream(bytes, native(stream))), [&gpu = gpu_, own = stream_](std::byte* memory) {
            const RelaxedScope clean_up(gpu.context());
            driver().free_on_stream(device_pointer(memory), native(*own));
          }};
}

bool GpuBackend::can_reach(const void* address) {
  const ContextScope scope(gpu_.context());
  DevicePointer on_device{};
  return driver().pointer_attribute(static_cast<void*>(&on_device), kDeviceAddress, device_pointer(address)) ==
         kSuccess;
}

bool GpuBackend::is_process_default(Stream stream) const {
  return stream.native == nullptr || stream.native == WW_PICK(CU_STREAM_LEGACY, hipStreamLegacy);
}

void GpuBackend::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  const ContextScope scope(gpu_.context());
  // A copy of pageable memory can hold up other threads' launches while it waits, so it gets an idle stream.
  synchronize(stream);
  queue_any_copy(to, from, bytes, native(stream));
  synchronize(stream);
}

void GpuBackend::upload(std::byte* to, std::span<const std::byte> from) {
  const RelaxedScope scope(gpu_.context());
  copy(to, from.data(), from.size(), *(WW_VENDOR::is_capturing(stream()) ? create_stream() : stream_));
}

void GpuBackend::queue_copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream stream) {
  const ContextScope scope(gpu_.context());
  queue_engine_copy({to, from, bytes}, native(stream));
  if (stream != *stream_) foreign_work_.note(stream);
}

std::unique_ptr<CopyEngine> GpuBackend::open_copy_engine(const std::string& destination) {
  return WW_VENDOR::open_copy_engine(gpu_, destination);
}

std::unique_ptr<HostCopier> GpuBackend::open_host_copier() { return WW_VENDOR::open_host_copier(gpu_); }

// Another thread may be capturing a graph, in the mode that forbids this one some calls.
// NOLINTNEXTLINE(bugprone-exception-escape): the driver has loaded.
void GpuBackend::prepare_thread() noexcept {
  driver().set_context(gpu_.context());
  CaptureMode mode = kRelaxed;
  driver().exchange_capture_mode(&mode);
}

void GpuBackend::synchronize(Stream stream) {
  const ContextScope scope(gpu_.context());
  WW_GPU(synchronize_stream, native(stream));
}

void GpuBackend::synchronize_device() {
  const ContextScope scope(gpu_.context());
  WW_GPU(synchronize_device);
}

bool GpuBackend::is_done(Stream stream) {
  const ContextScope scope(gpu_.context());
  return driver().query_stream(native(stream)) != kNotReady;
}

bool GpuBackend::idle() noexcept {
  const RelaxedScope scope(gpu_.context());
  CaptureStatus capture = kNotCapturing;
  driver().capture_status(native(stream()), &capture);
  // After any other error nothing runs any more.
  return capture == kNotCapturing && driver().query_stream(native(stream())) != kNotReady && foreign_work_.done();
}

bool GpuBackend::is_capturing(Stream stream) {
  const ContextScope scope(gpu_.context());
  return WW_VENDOR::is_capturing(stream);
}

void GpuBackend::launch(KernelEntry kernel, LaunchShape shape, std::span<const KernelArgument> arguments,
                        Stream stream) {
  std::array<void*, kMaxKernelArguments> values{};
  for (std::size_t i = 0; i < arguments.size(); ++i) values[i] = arguments[i].value;
  const ContextScope scope(gpu_.context());
  start(kernel, shape, values.data(), native(stream));
  if (stream != *stream_) foreign_work_.note(stream);
}

}  // namespace warpwire::detail::WW_VENDOR
