// The part of hsakmt's binary interface that makes SDMA queues. It leaves out the nodes' properties, whose struct
// changes between releases; sysfs has the same.
#pragma once

#include <cstdint>

namespace warpwire::detail::hsakmt {

using Status = int;
inline constexpr Status kSuccess = 0;
inline constexpr Status kAlreadyOpen = 22;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct System {
  std::uint32_t nodes;
  std::uint32_t unused[3];
};

struct MemoryFlags {
  static constexpr std::uint32_t kNonPaged = 1 << 0;
  static constexpr std::uint32_t kHostAccess = 1 << 6;
  static constexpr std::uint32_t kExecutable = 1 << 12;
  static constexpr std::uint32_t kAnyNumaNode = 1 << 16;
  static constexpr std::uint32_t kUncached = 1 << 17;

  std::uint32_t bits;
};

inline constexpr MemoryFlags kRingMemory{MemoryFlags::kNonPaged | MemoryFlags::kHostAccess | MemoryFlags::kExecutable |
                                         MemoryFlags::kAnyNumaNode | MemoryFlags::kUncached};

enum class QueueType : std::uint32_t { sdma = 2, sdma_xgmi = 5, sdma_by_engine = 6 };
inline constexpr int kNormalPriority = 0;

struct Queue {
  std::uint64_t id;
  std::uint64_t* doorbell;
  std::uint64_t* write_pointer;
  std::uint64_t* read_pointer;
  std::uint64_t unused[5];  ///< With room for later releases' fields.
};

#define WW_HSAKMT_FUNCTIONS(X)                                                                                         \
  X(hsaKmtOpenKFD, void)                                                                                               \
  X(hsaKmtGetVersion, Version*)                                                                                        \
  X(hsaKmtAcquireSystemProperties, System*)                                                                            \
  X(hsaKmtAllocMemory, std::uint32_t node, std::uint64_t bytes, MemoryFlags, void**)                                   \
  X(hsaKmtFreeMemory, void*, std::uint64_t bytes)                                                                      \
  X(hsaKmtMapMemoryToGPU, void*, std::uint64_t bytes, std::uint64_t* other_address)                                    \
  X(hsaKmtUnmapMemoryToGPU, void*)                                                                                     \
  X(hsaKmtCreateQueueExt, std::uint32_t node, QueueType, std::uint32_t percentage, int priority, std::uint32_t engine, \
    void* ring, std::uint64_t ring_bytes, void* event, Queue*)                                                         \
  X(hsaKmtDestroyQueue, std::uint64_t id)

}  // namespace warpwire::detail::hsakmt
