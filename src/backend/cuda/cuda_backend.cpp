#include "backend/cuda/cuda_backend.hpp"

#include <fmt/format.h>

#include "backend/cuda/copy_engine.hpp"
#include "backend/cuda/memory.hpp"
#include "backend/cuda/streams.hpp"

namespace warpwire::detail {
namespace cuda {
namespace {

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(Gpu& gpu) : gpu_(gpu), stream_(cuda::create_stream(gpu)), foreign_work_(gpu) {}

  const DeviceInfo& device() const override { return gpu_.info(); }

  std::size_t free_bytes() override {
    const ContextScope scope(gpu_.context());
    std::size_t free = 0;
    std::size_t total = 0;
    WW_CUDA(cuMemGetInfo, &free, &total);
    return free;
  }

  Allocation allocate(std::size_t bytes) override { return allocate_shareable(gpu_, bytes); }

  void clear_new(std::byte* mapped, std::size_t bytes) override {
    const ContextScope scope(gpu_.context());
    WW_CUDA(cuMemsetD8Async, device_pointer(mapped), 0, bytes, native(stream()));
    synchronize(stream());
  }

  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override { return reserve_addresses(gpu_, bytes); }

  std::optional<ForeignAllocation> export_foreign(void* address) override {
    return export_allocation_at(gpu_, address);
  }

  std::shared_ptr<std::byte> allocate_private(std::size_t bytes, Stream stream) override {
    const ContextScope scope(gpu_.context());
    CUdeviceptr address = 0;
    WW_CUDA(cuMemAllocAsync, &address, bytes, native(stream));
    return {host_form(address), [&gpu = gpu_, own = stream_](std::byte* memory) {
              const RelaxedScope clean_up(gpu.context());
              driver().cuMemFreeAsync(device_pointer(memory), native(*own));
            }};
  }

  PinnedPage pinned_page() override { return gpu_.pinned_page(); }

  bool can_reach(const void* address) override {
    const ContextScope scope(gpu_.context());
    CUdeviceptr on_device = 0;
    return driver().cuPointerGetAttribute(&on_device, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, device_pointer(address)) ==
           CUDA_SUCCESS;
  }

  Stream stream() const override { return *stream_; }
  std::shared_ptr<const Stream> create_stream() override { return cuda::create_stream(gpu_); }

  bool is_process_default(Stream stream) const override {
    return stream.native == nullptr || stream.native == CU_STREAM_LEGACY;
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const ContextScope scope(gpu_.context());
    // A copy of pageable memory can hold up other threads' launches while it waits, so it gets an idle stream.
    synchronize(stream);
    WW_CUDA(cuMemcpyAsync, device_pointer(to), device_pointer(from), bytes, native(stream));
    synchronize(stream);
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    const RelaxedScope scope(gpu_.context());
    copy(to, from.data(), from.size(), *(cuda::is_capturing(stream()) ? create_stream() : stream_));
  }

  void queue_copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream stream) override {
    const ContextScope scope(gpu_.context());
    WW_CUDA(cuMemcpyDtoDAsync, device_pointer(to), device_pointer(from), bytes, native(stream));
    if (stream != *stream_) foreign_work_.note(stream);
  }

  std::unique_ptr<CopyEngine> open_copy_engine(const std::string& destination) override {
    return cuda::open_copy_engine(gpu_, destination);
  }

  // Another thread may be capturing a graph, in the mode that forbids this one some calls.
  // NOLINTNEXTLINE(bugprone-exception-escape): the driver has loaded.
  void prepare_thread() noexcept override {
    driver().cuCtxSetCurrent(gpu_.context());
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(gpu_.context());
    WW_CUDA(cuStreamSynchronize, native(stream));
  }

  bool is_done(Stream stream) override {
    const ContextScope scope(gpu_.context());
    return driver().cuStreamQuery(native(stream)) != CUDA_ERROR_NOT_READY;
  }

  void order(Stream earlier, Stream later) override { order_streams(gpu_, earlier, later); }

  bool idle() noexcept override {
    const RelaxedScope scope(gpu_.context());
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    driver().cuStreamIsCapturing(native(stream()), &capture);
    // After any other error nothing runs any more.
    return capture == CU_STREAM_CAPTURE_STATUS_NONE &&
           driver().cuStreamQuery(native(stream())) != CUDA_ERROR_NOT_READY && foreign_work_.done();
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(gpu_.context());
    return cuda::is_capturing(stream);
  }

  Graph capture(Stream stream, const std::function<void()>& body) override { return capture_graph(gpu_, stream, body); }

  std::optional<KernelEntry> load(const Program& program, const char* kernel) override {
    const auto function = gpu_.function(program, kernel);
    if (!function) return std::nullopt;
    const ContextScope scope(gpu_.context());
    int architecture = 0;
    WW_CUDA(cuFuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, *function);
    return KernelEntry{.function = *function, .can_start_early = architecture >= 90};
  }

  void allow_dynamic_shared(KernelEntry kernel) override {
    const ContextScope scope(gpu_.context());
    auto* function = static_cast<CUfunction>(kernel.function);
    int static_bytes = 0;
    WW_CUDA(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    WW_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            static_cast<int>(device().max_dynamic_shared) - static_bytes);
  }

  KernelEntry adopt(KernelEntry kernel) override {
    const ContextScope scope(gpu_.context());
    CUfunction function = nullptr;
    WW_CUDA(cuKernelGetFunction, &function, static_cast<CUkernel>(kernel.function));
    WW_CUDA(cuFuncLoad, function);
    return {function};
  }

  void launch(KernelEntry kernel, LaunchShape shape, std::span<const KernelArgument> arguments,
              Stream stream) override {
    std::array<void*, kMaxKernelArguments> values{};
    for (std::size_t i = 0; i < arguments.size(); ++i) values[i] = arguments[i].value;
    const ContextScope scope(gpu_.context());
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
                                .hStream = native(stream),
                                .attrs = &early,
                                .numAttrs = shape.start_early && kernel.can_start_early ? 1U : 0U};
    WW_CUDA(cuLaunchKernelEx, &config, static_cast<CUfunction>(kernel.function), values.data(), nullptr);
    if (stream != *stream_) foreign_work_.note(stream);
  }

 private:
  Gpu& gpu_;
  std::shared_ptr<const Stream> stream_;
  WorkTracker foreign_work_;
};

int choose_ordinal(const BackendChoice& choice) {
  int count = 0;
  WW_CUDA(cuDeviceGetCount, &count);
  if (count == 0)
    throw Unsupported("This process sees no NVIDIA GPU. Check CUDA_VISIBLE_DEVICES, or use backend \"cpu\".");
  if (choice.device) {
    if (*choice.device >= 0 && *choice.device < count) return *choice.device;
    throw InvalidArgument(fmt::format("device={}, but this process sees GPUs 0 to {}.", *choice.device, count - 1));
  }
  CUdevice current = 0;
  return driver().cuCtxGetDevice(&current) == CUDA_SUCCESS ? current : choice.index_on_host % count;
}

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendChoice& choice) {
  return std::make_unique<cuda::CudaBackend>(cuda::Gpu::open(cuda::choose_ordinal(choice)));
}

}  // namespace warpwire::detail
