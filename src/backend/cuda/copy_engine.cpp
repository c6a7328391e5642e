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

/// Each call is in a CleanUpScope, as another thread may be capturing a graph in the mode that forbids some of them.
class StreamEngine : public CopyEngine {
 public:
  StreamEngine(const Gpu& gpu, const std::string& destination) : gpu_(gpu) {
    const CleanUpScope scope(gpu_.context());
    stream_ = stream_between(gpu, destination);
    WW_CUDA(cuEventCreate, &end_, CU_EVENT_DISABLE_TIMING);
  }
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  ~StreamEngine() override {
    const CleanUpScope scope(gpu_.context());
    driver().cuEventDestroy(end_);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    const CleanUpScope scope(gpu_.context());
    end_is_recorded_ = false;
    WW_CUDA(cuMemcpyDtoDAsync, device_pointer(to), device_pointer(from), bytes, stream_);
  }

  // By default the driver puts a system-scope fence before the write.
  void store(std::byte* to, std::uint64_t value, std::size_t bytes) override {
    const CleanUpScope scope(gpu_.context());
    end_is_recorded_ = false;
    if (bytes == sizeof value) {
      WW_CUDA(cuStreamWriteValue64, stream_, device_pointer(to), value, CU_STREAM_WRITE_VALUE_DEFAULT);
    } else {
      WW_CUDA(cuStreamWriteValue32, stream_, device_pointer(to), static_cast<std::uint32_t>(value),
              CU_STREAM_WRITE_VALUE_DEFAULT);
    }
  }

  void follow(CopyEngine& other) override {
    order_streams(gpu_, {static_cast<StreamEngine&>(other).stream_}, {stream_});
  }

  bool done() noexcept override {
    const CleanUpScope scope(gpu_.context());
    if (!std::exchange(end_is_recorded_, true)) driver().cuEventRecord(end_, stream_);
    // After any other error nothing runs any more.
    return driver().cuEventQuery(end_) != CUDA_ERROR_NOT_READY;
  }

 private:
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
