#include "backend/gpu/copy_engine.hpp"

#include "backend/gpu/streams.hpp"

namespace warpwire::detail::WW_VENDOR {
namespace {

/// A process has few hardware queues, and a stream that shares one with a waiting kernel can be held up behind it. So
/// all of the process's ranks use one stream for each pair of devices, of a priority that ordinary streams do not have.
NativeStream stream_between(const Gpu& gpu, const std::string& destination) {
  struct Streams {
    std::mutex mutex;
    std::map<std::pair<std::string, std::string>, NativeStream> by_devices;
  };
  auto& streams = immortal<Streams>();
  const std::lock_guard lock(streams.mutex);
  NativeStream& stream = streams.by_devices[{gpu.info().identity, destination}];
  if (stream == nullptr) {
    int lowest = 0;
    int highest = 0;
    WW_GPU(stream_priorities, &lowest, &highest);
    WW_GPU(create_ranked_stream, &stream, kNonBlocking, highest);
  }
  return stream;
}

/// Each call is in a RelaxedScope, as another thread may be capturing a graph in the mode that forbids some of them.
class StreamEngine : public CopyEngine {
 public:
  StreamEngine(const Gpu& gpu, const std::string& destination) : gpu_(gpu) {
    const RelaxedScope scope(gpu_.context());
    stream_ = stream_between(gpu, destination);
    WW_GPU(create_event, &end_, kUntimed);
  }
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  ~StreamEngine() override {
    const RelaxedScope scope(gpu_.context());
    driver().destroy_event(end_);
  }

  void submit(std::span<const Copy> copies, std::span<const Store> stores) override {
    const RelaxedScope scope(gpu_.context());
    end_is_recorded_ = false;
    if (!queue_copies_at_once(copies, stream_)) {
      for (const Copy& copy : copies) queue_engine_copy(copy, stream_);
    }
    queue_stores(stores, stream_);
  }

  void follow(CopyEngine& other) override {
    order_streams(gpu_, {static_cast<StreamEngine&>(other).stream_}, {stream_});
  }

  bool done() noexcept override {
    const RelaxedScope scope(gpu_.context());
    if (!std::exchange(end_is_recorded_, true)) driver().record_event(end_, stream_);
    // After any other error nothing runs any more.
    return driver().query_event(end_) != kNotReady;
  }

 private:
  const Gpu& gpu_;
  NativeStream stream_ = nullptr;
  Event end_ = nullptr;
  bool end_is_recorded_ = true;
};

}  // namespace

std::unique_ptr<CopyEngine> open_copy_engine(Gpu& gpu, const std::string& destination) {
  return std::make_unique<StreamEngine>(gpu, destination);
}

}  // namespace warpwire::detail::WW_VENDOR
