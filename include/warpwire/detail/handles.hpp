// The plain structs that the host hands to kernels, and the memory that both sides read.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define WW_HOST_DEVICE __attribute__((host, device))
#else
#define WW_HOST_DEVICE
#endif

namespace warpwire {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxLocalRanks = 72;
inline constexpr int kSignalSlots = 256;   ///< For each pair of ranks.
inline constexpr int kBarrierSlots = 256;  ///< For each team.

enum class Team {
  world,
  local,  ///< The ranks that loads and stores reach: those of this node.
  rail,   ///< The ranks that have this rank's local index, one on each node that has so many.
};

namespace detail {

inline constexpr int kTeams = 3;
inline constexpr int kFaultValues = 4;
inline constexpr std::int64_t kUnreachable = INT64_MIN;

enum class FaultKind : std::uint64_t { none, timeout, peer_gone, aborted, invalid_argument, unsupported };

/// The first thing that a kernel of this rank found wrong. `kind` is written last.
struct FaultRecord {
  std::uint64_t kind;
  std::uint64_t call;
  std::int64_t peer;
  std::int64_t values[kFaultValues];
  char operation[32];
  char message[224];  ///< Each "{}" stands for the next of `values`.
};

/// In host memory that the device can reach, so the control thread needs no GPU call.
struct HostStatus {
  std::uint64_t abort;
  std::uint64_t gone[kMaxRanks / 64];  ///< A bit for each rank whose control connection has ended.
  FaultRecord fault;
  void (*while_waiting)();  ///< Kernels that run on CPU threads call it in long waits. It may set `abort`.
};

struct WindowHandle {
  std::byte* base;
  std::uint64_t stride;
  std::uint64_t nbytes;
  /// Each rank's distance from `base`, or kUnreachable. Null where that is rank * stride for all.
  const std::int64_t* starts;
  int rank;
  int ranks;
};

struct CommHandle {
  WindowHandle control;
  HostStatus* status;
  std::uint64_t* failed;  ///< In device memory, so that a kernel can afford to look at its start.
  std::uint64_t timeout_ns;
  int team_sizes[kTeams];
  int team_indices[kTeams];
};

/// Byte offsets in a communicator's control window.
struct ControlLayout {
  std::size_t ranks;

  static constexpr std::size_t kFailed = 0;
  static constexpr std::size_t kSignals = 128;

  WW_HOST_DEVICE constexpr std::size_t signal(std::size_t source, std::size_t slot) const {
    return kSignals + (source * kSignalSlots + slot) * sizeof(std::uint64_t);
  }
  WW_HOST_DEVICE constexpr std::size_t barrier(std::size_t team, std::size_t slot, std::size_t source) const {
    return signal(ranks, 0) + ((team * kBarrierSlots + slot) * ranks + source) * sizeof(std::uint64_t);
  }
  WW_HOST_DEVICE constexpr std::size_t member(std::size_t team, std::size_t index) const {
    return barrier(kTeams, 0, 0) + (team * ranks + index) * sizeof(std::int32_t);
  }
  WW_HOST_DEVICE constexpr std::size_t bytes() const { return member(kTeams, 0); }
};

}  // namespace detail
}  // namespace warpwire
