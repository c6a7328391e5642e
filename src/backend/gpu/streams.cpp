#include "backend/gpu/streams.hpp"

#include <algorithm>

namespace warpwire::detail::WW_VENDOR {

std::shared_ptr<const Stream> create_stream(const Gpu& gpu) {
  const ContextScope scope(gpu.context());
  NativeStream stream = nullptr;
  WW_GPU(create_stream, &stream, kNonBlocking);
  return {new Stream{stream}, [&gpu](const Stream* owned) {
            const RelaxedScope clean_up(gpu.context());
            driver().destroy_stream(native(*owned));
            delete owned;
          }};
}

bool is_capturing(Stream stream) {
  CaptureStatus status = kNotCapturing;
  WW_GPU(capture_status, native(stream), &status);
  return status != kNotCapturing;
}

void order_streams(const Gpu& gpu, Stream earlier, Stream later) {
  const ContextScope scope(gpu.context());
  Event event = nullptr;
  WW_GPU(create_event, &event, kUntimed);
  const std::unique_ptr<std::remove_pointer_t<Event>, decltype(Driver::destroy_event)> owner(event,
                                                                                             driver().destroy_event);
  WW_GPU(record_event, event, native(earlier));
  WW_GPU(wait_for_event, native(later), event, 0);
}

Graph capture_graph(const Gpu& gpu, Stream stream, const std::function<void()>& body) {
  const ContextScope scope(gpu.context());
  WW_GPU(begin_capture, native(stream), kThreadLocal);
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  RecordedGraph graph = nullptr;
  const Result ended = driver().end_capture(native(stream), &graph);
  const std::unique_ptr<std::remove_pointer_t<RecordedGraph>, decltype(Driver::destroy_graph)> recorded(
      graph, driver().destroy_graph);
  if (failure) std::rethrow_exception(failure);
  check(ended, driver().end_capture.name);

  Executable executable = nullptr;
  WW_GPU(instantiate_graph, &executable, graph, 0);
  const std::shared_ptr<std::remove_pointer_t<Executable>> owner(executable, driver().destroy_executable);
  // Otherwise the first replay would do it, and could wait for a peer's kernel that is waiting for this one.
  WW_GPU(upload_graph, executable, native(stream));
  return [&gpu, owner](Stream target) {
    const ContextScope replay_scope(gpu.context());
    WW_GPU(launch_graph, owner.get(), native(target));
  };
}

WorkTracker::~WorkTracker() {
  const RelaxedScope scope(gpu_.context());
  for (std::size_t slot = 0; slot < used_; ++slot) driver().destroy_event(events_[slot]);
}

void WorkTracker::note(Stream stream) {
  if (is_capturing(stream)) return;
  const std::size_t used = used_;
  auto slot = static_cast<std::size_t>(std::find(streams_.begin(), streams_.begin() + used, stream) - streams_.begin());
  if (slot == kSlots) {
    slot = evictions_++ % kSlots;
    WW_GPU(synchronize_event, events_[slot]);
  } else if (slot == used) {
    WW_GPU(create_event, &events_[slot], kUntimed);
    ++used_;
  }
  streams_[slot] = stream;
  WW_GPU(record_event, events_[slot], native(stream));
}

bool WorkTracker::done() const noexcept {
  return std::none_of(events_.begin(), events_.begin() + used_,
                      [](Event event) { return driver().query_event(event) == kNotReady; });
}

}  // namespace warpwire::detail::WW_VENDOR
