// The plain structs that the host hands to kernels, and the memory that both sides read.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warpwire/detail/engine_ring.hpp"
#include "warpwire/detail/ring.hpp"

namespace warpwire {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxLocalRanks = 72;
inline constexpr int kSignalSlots = 256;   ///< For each pair of ranks.
inline constexpr int kBarrierSlots = 256;  ///< For each team.
inline constexpr int kQueues = 8;          ///< For each peer and path.

enum class Team {
  world,
  local,  ///< The ranks that loads and stores reach: those of this node.
  rail,   ///< The ranks that have this rank's local index, one on each node that has so many.
};

namespace detail {

inline constexpr int kTeams = 3;
/// The copy engine's queues, and then the network's.
inline constexpr int kProxyQueues = 2 * kQueues;
inline constexpr int kFaultValues = 4;
inline constexpr std::int64_t kUnreachable = INT64_MIN;

enum class FaultKind : std::uint64_t {
  none,
  timeout,
  peer_gone,
  aborted,
  invalid_argument,
  unsupported,
  overflow,
  spoilt
};

/// The first thing that a kernel of this rank found wrong. `kind` is written last.
struct FaultRecord {
  std::uint64_t kind;
  std::uint64_t call;
  std::int64_t peer;
  std::int64_t values[kFaultValues];  ///< Of a wait: what it expected, what it saw, and its timeout in ns.
  char operation[32];
  char message[224];  ///< Each "{}" stands for the next of `values`.
};

/// What the network path has done. Its proxy stores these itself, as another thread of the process can hold a call to
/// the GPU's driver up until the kernel that waits for them has ended.
struct NetworkProgress {
  alignas(128) std::uint64_t local_signals[kSignalSlots];
  std::uint64_t done[kMaxRanks][kQueues];  ///< Like ControlLayout::done.
};

/// In host memory that the device can reach, so the control thread needs no GPU call.
struct HostStatus {
  std::uint64_t abort;
  std::uint64_t gone[kMaxRanks / 64];  ///< A bit for each rank whose control connection has ended.
  FaultRecord fault;
  void (*while_waiting)();           ///< Kernels that run on CPU threads call it in long waits. It may set `abort`.
  std::uint64_t awaited[kMaxRanks];  ///< A long wait for a rank keeps setting its word, and the host clears it.
  Ring ring;
  NetworkProgress network;
  std::uint64_t engine_posted[kMaxLocalRanks * kRingsPerLink];  ///< See EngineRing::posted.
};

struct WindowHandle {
  std::byte* base;
  std::byte* own;  ///< This rank's part, which spares kernels the arithmetic.
  std::uint64_t stride;
  std::uint64_t nbytes;
  /// Each rank's distance from `base`, or kUnreachable. Null where that is rank * stride for all.
  const std::int64_t* starts;
  int rank;
  int ranks;
  std::uint32_t id;            ///< Among this rank's windows.
  std::uint32_t communicator;  ///< Among those of this process.
};

/// Nodes are numbered by their lowest ranks.
struct alignas(8) Seat {
  std::int32_t node;
  std::int32_t index;  ///< Among that node's ranks. In a kernel's table: among the active ones, or else -1.
};

/// Starts a control window, so that a kernel can afford to look at it.
struct Vitals {
  static constexpr int kFirstRanks = 32;

  std::uint64_t failed;
  /// 1 more than a rank of this node that has failed. It may have stopped keeping what this rank reads of its memory.
  std::uint64_t spoilt_by;
  // The host changes the rest, between kernels.
  std::int32_t inactive_ranks;
  std::uint32_t first_active;  ///< A bit for each active rank below kFirstRanks.
  std::uint32_t generation;    ///< Grows with each recovery and exclusion.
  std::int32_t rank;
  std::int32_t neighbour_count;
  std::uint64_t* neighbours[kMaxLocalRanks];  ///< The `spoilt_by` of the node's other active ranks.
};

/// All that sizes depend on, of how the ranks are dealt into nodes.
struct Spread {
  WW_HOST_DEVICE constexpr int inlets() const { return nodes * inlets_per_node; }

  int nodes;
  int largest_node;
  int inlets_per_node;  ///< The most ranks of one node that may have the same partner on another. See rails.hpp.
};

struct CommHandle {
  WindowHandle control;
  HostStatus* status;
  Vitals* vitals;
  std::uint64_t timeout_ns;
  int team_sizes[kTeams];
  int team_indices[kTeams];
  std::uint32_t ring_depth;  ///< A power of two.
  Spread spread;
  const EngineRing* engine_rings;  ///< kRingsPerLink for each rank. Null where the proxy drives the copy engines.
};

/// Byte offsets in a communicator's control window.
struct ControlLayout {
  std::size_t ranks;

  static constexpr std::size_t kScratch = 704;       ///< See TransportChoice.
  static constexpr std::size_t kRingHead = 768;      ///< The entries that have been reserved.
  static constexpr std::size_t kRingConsumed = 896;  ///< A copy of the proxy's count, which may be old.
  static constexpr std::size_t kSignals = 1024;
  static_assert(sizeof(Vitals) <= kScratch);

  /// Each kind of writer has its own word of a signal, and the count is their sum.
  enum SignalWord : std::uint8_t {
    kAdded,       ///< By the source's kernels.
    kStored,      ///< By its copy engine, or from another node by the network.
    kLoopedBack,  ///< By the network, from this node.
    kOnHost,      ///< Null until the slot is a local signal of the network path, and then the address of that count.
    kSignalWords
  };

  WW_HOST_DEVICE constexpr std::size_t signal(std::size_t source, std::size_t slot, SignalWord word = kAdded) const {
    return kSignals + ((source * kSignalSlots + slot) * kSignalWords + word) * sizeof(std::uint64_t);
  }
  /// Twice the ring's position after a queue's last entry, plus 1 if that was deferred.
  WW_HOST_DEVICE constexpr std::size_t posted(std::size_t peer, std::size_t queue) const {
    return signal(ranks, 0) + (peer * kProxyQueues + queue) * sizeof(std::uint64_t);
  }
  /// The ring's position after the last entry that is done, of a copy engine's queue.
  WW_HOST_DEVICE constexpr std::size_t done(std::size_t peer, std::size_t queue) const {
    return posted(ranks, 0) + (peer * kQueues + queue) * sizeof(std::uint64_t);
  }
  WW_HOST_DEVICE constexpr std::size_t barrier(std::size_t team, std::size_t slot, std::size_t source) const {
    return done(ranks, 0) + ((team * kBarrierSlots + slot) * ranks + source) * sizeof(std::uint64_t);
  }
  WW_HOST_DEVICE constexpr std::size_t member(std::size_t team, std::size_t index) const {
    return barrier(kTeams, 0, 0) + (team * ranks + index) * sizeof(std::int32_t);
  }
  /// The active ranks, node by node.
  WW_HOST_DEVICE constexpr std::size_t by_node(std::size_t index) const { return member(kTeams, index); }
  WW_HOST_DEVICE constexpr std::size_t seat(std::size_t rank) const { return by_node(ranks) + rank * sizeof(Seat); }
  /// Where a node starts in `by_node`. One more says where the last ends.
  WW_HOST_DEVICE constexpr std::size_t node_start(std::size_t node) const {
    return seat(ranks) + node * sizeof(std::int32_t);
  }
  WW_HOST_DEVICE constexpr std::size_t bytes() const { return node_start(ranks + 1); }
};

}  // namespace detail
}  // namespace warpwire
