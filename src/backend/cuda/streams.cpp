#include "backend/cuda/streams.hpp"

#include <algorithm>

namespace warpwire::detail::cuda {

std::shared_ptr<const Stream> create_stream(const Gpu& gpu) {
  const ContextScope scope(gpu.context());
  CUstream stream = nullptr;
  WW_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return {new Stream{stream}, [&gpu](const Stream* owned) {
            const RelaxedScope clean_up(gpu.context());
            driver().cuStreamDestroy(native(*owned));
            delete owned;
          }};
}

bool is_capturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  WW_CUDA(cuStreamIsCapturing, native(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void order_streams(const Gpu& gpu, Stream earlier, Stream later) {
  const ContextScope scope(gpu.context());
  CUevent event = nullptr;
  WW_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  const std::unique_ptr<CUevent_st, CUresult (*)(CUevent)> owner(event, driver().cuEventDestroy);
  WW_CUDA(cuEventRecord, event, native(earlier));
  WW_CUDA(cuStreamWaitEvent, native(later), event, 0);
}

Graph capture_graph(const Gpu& gpu, Stream stream, const std::function<void()>& body) {
  const ContextScope scope(gpu.context());
  WW_CUDA(cuStreamBeginCapture, native(stream), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult ended = driver().cuStreamEndCapture(native(stream), &graph);
  const std::unique_ptr<CUgraph_st, CUresult (*)(CUgraph)> recorded(graph, driver().cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(ended, "cuStreamEndCapture");

  CUgraphExec executable = nullptr;
  WW_CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
  const std::shared_ptr<CUgraphExec_st> owner(executable, driver().cuGraphExecDestroy);
  // Otherwise the first replay would do it, and could wait for a peer's kernel that is waiting for this one.
  WW_CUDA(cuGraphUpload, executable, native(stream));
  return [&gpu, owner](Stream target) {
    const ContextScope replay_scope(gpu.context());
    WW_CUDA(cuGraphLaunch, owner.get(), native(target));
  };
}

WorkTracker::~WorkTracker() {
  const RelaxedScope scope(gpu_.context());
  for (std::size_t slot = 0; slot < used_; ++slot) driver().cuEventDestroy(events_[slot]);
}

void WorkTracker::note(Stream stream) {
  if (is_capturing(stream)) return;
  const std::size_t used = used_;
  auto slot = static_cast<std::size_t>(std::find(streams_.begin(), streams_.begin() + used, stream) - streams_.begin());
  if (slot == kSlots) {
    slot = evictions_++ % kSlots;
    WW_CUDA(cuEventSynchronize, events_[slot]);
  } else if (slot == used) {
    WW_CUDA(cuEventCreate, &events_[slot], CU_EVENT_DISABLE_TIMING);
    ++used_;
  }
  streams_[slot] = stream;
  WW_CUDA(cuEventRecord, events_[slot], native(stream));
}

bool WorkTracker::done() const noexcept {
  return std::none_of(events_.begin(), events_.begin() + used_,
                      [](CUevent event) { return driver().cuEventQuery(event) == CUDA_ERROR_NOT_READY; });
}

}  // namespace warpwire::detail::cuda
