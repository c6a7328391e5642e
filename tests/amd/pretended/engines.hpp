// The SDMA engines of all pretended GPUs. One thread serves the queues that this process has made.
#pragma once

#include <optional>
#include <vector>

#include "amd/pretended/sdma_queue.hpp"

namespace warpwire::pretended {

struct QueuePlace {
  int gpu;
  int engine;
  bool engine_was_named;  ///< If not, the driver chose among those of one kind.
};

struct QueueReport : QueuePlace {
  /// The GPU that its packets have shown it to lead to, which may be its own.
  std::optional<int> peer;
  PacketCounts packets;
  std::uint64_t waiting_bytes;
};

/// The pointers last until the queue is removed.
QueuePointers& add_queue(QueuePlace place, std::span<std::uint32_t> ring);
void remove_queue(const QueuePointers* pointers);
bool is_ring_of_a_queue(const void* memory);
std::vector<QueueReport> report_queues();
/// Over all queues.
PacketCounts packets_served();

/// While one lives, the engines check the producers' pointers, and run no packet.
class HeldEngines {
 public:
  HeldEngines();
  HeldEngines(const HeldEngines&) = delete;
  HeldEngines& operator=(const HeldEngines&) = delete;
  ~HeldEngines();
};

/// Only kernels ring doorbells, so the engines sleep unless one of these lives.
class RunningKernel {
 public:
  RunningKernel();
  RunningKernel(const RunningKernel&) = delete;
  RunningKernel& operator=(const RunningKernel&) = delete;
  ~RunningKernel();
};

}  // namespace warpwire::pretended
