#include "backend/cuda/copy_engine.hpp"

#include "backend/cuda/streams.hpp"

namespace warpwire::detail::cuda {
namespace {

/// A process has few hardware queues, and a stream that shares one with a waiting kernel can be held up behind it. So
/// all of the process's ranks use one stream for each pair of devices, of a priority that ordinary streams do not have.
CUstream stream_between(const Gpu& gpu, const std::string& destination) {
  struct Streams {
    std::mutex mutex;
    std::map<std::pair<std::string, std::string>, CUstream> by_devices;
  };
  auto& streams = immortal<Streams>();
  const std::lock_guard lock(streams.mutex);
  CUstream& stream = streams.by_devices[{gpu.info().identity, destination}];
  if (stream == nullptr) {
    int lowest = 0;
    int highest = 0;
    WW_CUDA(cuCtxGetStreamPriorityRange, &lowest, &highest);
    WW_CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest);
  }
  return stream;
}

/// Each call is in a RelaxedScope, as another thread may be capturing a graph in the mode that forbids some of them.
class StreamEngine : public CopyEngine {
 public:
  StreamEngine(const Gpu& gpu, const std::string& destination) : gpu_(gpu) {
    const RelaxedScope scope(gpu_.context());
    stream_ = stream_between(gpu, destination);
    WW_CUDA(cuEventCreate, &end_, CU_EVENT_DISABLE_TIMING);
  }
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  ~StreamEngine() override {
    const RelaxedScope scope(gpu_.context());
    driver().cuEventDestroy(end_);
  }

  void submit(std::span<const Copy> copies, std::span<const Store> stores) override {
    const RelaxedScope scope(gpu_.context());
    end_is_recorded_ = false;
    if (!copy_in_one_call(copies)) {
      for (const auto& [to, from, bytes] : copies)
        WW_CUDA(cuMemcpyDtoDAsync, device_pointer(to), device_pointer(from), bytes, stream_);
    }
    for (std::size_t at = 0; at < stores.size(); at += kMostStoresInCall)
      store_in_one_call(stores.subspan(at, std::min(kMostStoresInCall, stores.size() - at)));
  }

  void follow(CopyEngine& other) override {
    order_streams(gpu_, {static_cast<StreamEngine&>(other).stream_}, {stream_});
  }

  bool done() noexcept override {
    const RelaxedScope scope(gpu_.context());
    if (!std::exchange(end_is_recorded_, true)) driver().cuEventRecord(end_, stream_);
    // After any other error nothing runs any more.
    return driver().cuEventQuery(end_) != CUDA_ERROR_NOT_READY;
  }

 private:
  static constexpr std::size_t kMostStoresInCall = 128;

  bool copy_in_one_call([[maybe_unused]] std::span<const Copy> copies) {
#if CUDA_VERSION >= 13000
    if (copies.size() < 2 || driver().cuMemcpyBatchAsync == nullptr) return false;
    std::vector<CUdeviceptr> to;
    std::vector<CUdeviceptr> from;
    std::vector<std::size_t> bytes;
    for (const Copy& copy : copies) {
      to.push_back(device_pointer(copy.to));
      from.push_back(device_pointer(copy.from));
      bytes.push_back(copy.bytes);
    }
    CUmemcpyAttributes attributes{};
    attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    attributes.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
    std::size_t first = 0;
    WW_CUDA(cuMemcpyBatchAsync, to.data(), from.data(), bytes.data(), copies.size(), &attributes, &first, 1, stream_);
    return true;
#else
    return false;
#endif
  }

  // By default the driver puts a system-scope fence before each write.
  void store_in_one_call(std::span<const Store> stores) {
    std::array<CUstreamBatchMemOpParams, kMostStoresInCall> writes;  // NOLINT(*-member-init)
    for (std::size_t i = 0; i < stores.size(); ++i) {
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
    WW_CUDA(cuStreamBatchMemOp, stream_, stores.size(), writes.data(), 0);
  }

  const Gpu& gpu_;
  CUstream stream_ = nullptr;
  CUevent end_ = nullptr;
  bool end_is_recorded_ = true;
};

}  // namespace

std::unique_ptr<CopyEngine> open_copy_engine(Gpu& gpu, const std::string& destination) {
  return std::make_unique<StreamEngine>(gpu, destination);
}

}  // namespace warpwire::detail::cuda
