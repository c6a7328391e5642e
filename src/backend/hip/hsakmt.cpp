#include "backend/hip/hsakmt.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "backend/hip/rocm.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail::hsakmt {
namespace {

void require(Status status, const std::string& call) {
  if (status != kSuccess) throw Unsupported(fmt::format("{} failed with {}.", call, status));
}

struct Thunk {
  Thunk() {
    const SharedLibrary& library = hsakmt_library();
    const auto find = [&]<class Pointer>(Pointer& function, const char* name) {
      function = reinterpret_cast<Pointer>(dlsym(library.handle, name));
      if (function == nullptr) throw Unsupported(fmt::format("{} has no {}.", library.file, name));
    };
#define WW_FIND(function, ...) find(function, #function);
    WW_HSAKMT_FUNCTIONS(WW_FIND)
#undef WW_FIND
    if (const Status status = hsaKmtOpenKFD(); status != kAlreadyOpen) require(status, "hsaKmtOpenKFD");
    require(hsaKmtGetVersion(&interface), "hsaKmtGetVersion");
    require(hsaKmtAcquireSystemProperties(&system), "hsaKmtAcquireSystemProperties");
  }

  bool can_choose_engines() const { return interface.major > 1 || interface.minor >= 17; }

#define WW_DECLARE(function, ...) Status (*function)(__VA_ARGS__) = nullptr;
  WW_HSAKMT_FUNCTIONS(WW_DECLARE)
#undef WW_DECLARE
  Version interface{};
  System system{};
};

const Thunk& thunk() {
  static const Thunk kThunk;
  return kThunk;
}

}  // namespace

SdmaQueue::SdmaQueue(const KfdTopology& topology, const KfdGpu& gpu, int to_node, int index, std::uint64_t ring_bytes)
    : ring_bytes_(ring_bytes) {
  const Thunk& calls = thunk();
  // Else its numbers would name other GPUs.
  if (static_cast<int>(calls.system.nodes) != topology.readable_nodes) {
    throw Unsupported(fmt::format("hsakmt counts {} nodes, but {} can be read in sysfs.", calls.system.nodes,
                                  topology.readable_nodes));
  }
  const auto engine = choose_engine(gpu, to_node, index);
  if (!engine) throw Unsupported(fmt::format("KFD node {} shows no SDMA engine.", gpu.node));
  const QueueType of_any_engine = engine->xgmi ? QueueType::sdma_xgmi : QueueType::sdma;
  try {
    void* ring = nullptr;
    require(calls.hsaKmtAllocMemory(gpu.place, ring_bytes, kRingMemory, &ring), "hsaKmtAllocMemory");
    ring_ = ring;
    require(calls.hsaKmtMapMemoryToGPU(ring, ring_bytes, nullptr), "hsaKmtMapMemoryToGPU");
    is_mapped_ = true;
    Queue queue{};
    const Status status =
        calls.hsaKmtCreateQueueExt(gpu.place, calls.can_choose_engines() ? QueueType::sdma_by_engine : of_any_engine,
                                   100, kNormalPriority, engine->id, ring, ring_bytes, nullptr, &queue);
    if (status != kSuccess) {
      throw Unsupported(
          fmt::format("hsaKmtCreateQueueExt failed with {} for engine {} of KFD node {}. An engine has at most 8 "
                      "queues, for all processes together.",
                      status, engine->id, gpu.node));
    }
    queue_ = queue;
  } catch (const Error&) {
    release();
    throw;
  }
}

EngineRing SdmaQueue::ring() const {
  const Queue& queue = queue_.value();  // NOLINT(bugprone-unchecked-optional-access): the constructor made it.
  return {.words = static_cast<std::uint32_t*>(ring_),
          .bytes = ring_bytes_,
          .write_pointer = queue.write_pointer,
          .read_pointer = queue.read_pointer,
          .doorbell = queue.doorbell,
          .counts = nullptr,
          .posted = nullptr};
}

// NOLINTNEXTLINE(bugprone-exception-escape): hsakmt has loaded.
void SdmaQueue::release() noexcept {
  if (queue_) thunk().hsaKmtDestroyQueue(queue_->id);
  if (is_mapped_) thunk().hsaKmtUnmapMemoryToGPU(ring_);
  if (ring_ != nullptr) thunk().hsaKmtFreeMemory(ring_, ring_bytes_);
}

}  // namespace warpwire::detail::hsakmt
