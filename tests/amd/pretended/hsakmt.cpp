// libhsakmt.so.1 of the pretended machine. Its types and numbers follow ROCm's hsakmttypes.h, and not the library's own
// declarations, which it thereby checks.
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "amd/pretended/address_space.hpp"
#include "amd/pretended/engines.hpp"
#include "amd/pretended/violation.hpp"

namespace warpwire::pretended {
namespace {

enum KmtStatus { kKmtSuccess = 0, kKmtError = 1, kKmtAlreadyOpened = 22 };
enum KmtQueueType { kSdma = 2, kSdmaXgmi = 5, kSdmaByEngine = 6 };
enum KmtMemoryFlag { kHostAccess = 1 << 6, kExecuteAccess = 1 << 12 };

struct KmtQueueResource {
  std::uint64_t id;
  std::uint64_t* doorbell;
  std::uint64_t* write_pointer;
  std::uint64_t* read_pointer;
  std::int64_t* error_reason;
};

/// Each call needs the stage before its own.
enum class Stage { closed, opened, nodes_known };

std::mutex kmt_mutex;
Stage kmt_stage = Stage::closed;

template <class Body>
int kmt_call(const char* name, Stage needed, const Body& body) {
  const std::lock_guard lock(kmt_mutex);
  try {
    require(kmt_stage >= needed, "hsaKmtOpenKFD and hsaKmtAcquireSystemProperties must come first");
    return body();
  } catch (const Violation& violation) {
    fail_the_run(name, violation);
  }
}

/// The GPU, or kHost, of each node. hsakmt numbers only those that it can read.
std::vector<int> readable_nodes() {
  std::vector<int> owners(kCpuNodes, kHost);
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if (!machine().hidden_gpus.contains(gpu)) owners.push_back(gpu);
  }
  return owners;
}

int owner_of_node(std::uint32_t node) {
  const std::vector<int> owners = readable_nodes();
  require(node < owners.size(), "node {} of {}", node, owners.size());
  return owners[node];
}

void require_ring(int gpu, void* ring, std::uint64_t bytes) {
  require(std::has_single_bit(bytes), "a ring of {} bytes, which is no power of two", bytes);
  require(!is_ring_of_a_queue(ring), "another queue has this ring");
  auto space = AddressSpace::lock();
  const Region& region = space.exactly(Origin::hsakmt, number_of(ring));
  require(region.bytes == bytes, "a ring of {} bytes in a mapping of {}", bytes, region.bytes);
  require(region.reachable_from[gpu], "the ring is not mapped to the GPU");
}

/// The one with the fewest queues among `count` from `first` on, unless all are full.
std::optional<int> engine_with_room(int gpu, int first, int count) {
  std::array<int, kGeneralEngines + kXgmiEngines> queues{};
  for (const QueueReport& queue : report_queues()) queues[queue.engine] += queue.gpu == gpu ? 1 : 0;
  const auto* emptiest = std::min_element(queues.data() + first, queues.data() + first + count);
  return *emptiest < kQueuesPerEngine ? std::optional<int>(emptiest - queues.data()) : std::nullopt;
}

std::optional<int> engine_for(int gpu, int type, std::uint32_t named) {
  if (type == kSdma) return engine_with_room(gpu, 0, kGeneralEngines);
  if (type == kSdmaXgmi) return engine_with_room(gpu, kGeneralEngines, kXgmiEngines);
  require(type == kSdmaByEngine, "{} is no type of SDMA queue", type);
  if (machine().kfd_minor < 17 || named >= kGeneralEngines + kXgmiEngines) return std::nullopt;
  return engine_with_room(gpu, static_cast<int>(named), 1);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int hsaKmtOpenKFD() {
  return kmt_call(__func__, Stage::closed, [] {
    if (kmt_stage != Stage::closed) return kKmtAlreadyOpened;
    kmt_stage = Stage::opened;
    return kKmtSuccess;
  });
}

int hsaKmtGetVersion(std::array<std::uint32_t, 2>* version) {
  return kmt_call(__func__, Stage::opened, [&] {
    *version = {1, static_cast<std::uint32_t>(machine().kfd_minor)};
    return kKmtSuccess;
  });
}

int hsaKmtAcquireSystemProperties(std::array<std::uint32_t, 4>* properties) {
  return kmt_call(__func__, Stage::opened, [&] {
    *properties = {static_cast<std::uint32_t>(readable_nodes().size()), 0, 0, 0};
    kmt_stage = Stage::nodes_known;
    return kKmtSuccess;
  });
}

int hsaKmtAllocMemory(std::uint32_t node, std::uint64_t bytes, std::uint32_t flags, void** memory) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    require(bytes != 0 && bytes % kPageBytes == 0, "{} bytes are no whole number of pages", bytes);
    require((flags & kHostAccess) != 0 && (flags & kExecuteAccess) != 0, "a ring needs executable host memory");
    owner_of_node(node);
    *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*memory == MAP_FAILED) return kKmtError;
    AddressSpace::lock().add({Origin::hsakmt, number_of(*memory), bytes, kHost, {}});
    return kKmtSuccess;
  });
}

int hsaKmtFreeMemory(void* memory, std::uint64_t bytes) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    auto space = AddressSpace::lock();
    const Region& region = space.exactly(Origin::hsakmt, number_of(memory));
    require(region.bytes == bytes, "{} bytes of an allocation of {}", bytes, region.bytes);
    require(region.reachable_from.none(), "the memory is still mapped to the GPUs");
    space.remove(Origin::hsakmt, number_of(memory));
    munmap(memory, bytes);
    return kKmtSuccess;
  });
}

int hsaKmtMapMemoryToGPU(void* memory, std::uint64_t bytes, std::uint64_t* gpu_address) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    auto space = AddressSpace::lock();
    Region& region = space.exactly(Origin::hsakmt, number_of(memory));
    require(region.bytes == bytes, "{} bytes of an allocation of {}", bytes, region.bytes);
    region.reachable_from.set();
    if (gpu_address != nullptr) *gpu_address = region.start;
    return kKmtSuccess;
  });
}

int hsaKmtUnmapMemoryToGPU(void* memory) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    require(!is_ring_of_a_queue(memory), "a queue still has this ring");
    AddressSpace::lock().exactly(Origin::hsakmt, number_of(memory)).reachable_from.reset();
    return kKmtSuccess;
  });
}

int hsaKmtCreateQueueExt(std::uint32_t node, int type, std::uint32_t percentage, int priority, std::uint32_t engine,
                         void* ring, std::uint64_t ring_bytes, void* /*event*/, KmtQueueResource* resource) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    const int gpu = owner_of_node(node);
    require(gpu != kHost, "node {} is a CPU", node);
    require(percentage >= 1 && percentage <= 100 && std::abs(priority) <= 3, "percentage {} and priority {}",
            percentage, priority);
    require_ring(gpu, ring, ring_bytes);
    const std::optional<int> chosen = engine_for(gpu, type, engine);
    // hsakmt has this one error for all that the driver refuses.
    if (!chosen || std::ssize(report_queues()) >= machine().most_queues) return kKmtError;
    QueuePointers& pointers =
        add_queue({gpu, *chosen, type == kSdmaByEngine}, {static_cast<std::uint32_t*>(ring), ring_bytes / 4});
    *resource = {number_of(&pointers), &pointers.doorbell, &pointers.write, &pointers.read, nullptr};
    return kKmtSuccess;
  });
}

int hsaKmtDestroyQueue(std::uint64_t id) {
  return kmt_call(__func__, Stage::nodes_known, [&] {
    remove_queue(pointer_to<QueuePointers>(id));
    return kKmtSuccess;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace warpwire::pretended
