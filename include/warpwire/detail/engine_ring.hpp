// The ring of an AMD GPU's copy engine (SDMA), which kernels write themselves.
#pragma once

#include <cstdint>

namespace warpwire::detail {

/// From one GPU to another. The ranks of a process share them, and a channel's queues are dealt out among them.
inline constexpr int kRingsPerLink = 2;
/// Over twice the most that a warp's lanes reserve at once, so that it fits wherever the ring's end falls.
inline constexpr std::uint64_t kLeastEngineRingBytes = 16 << 10;

/// In the GPU's memory. A position counts bytes from the ring's creation, and only grows.
struct EngineCounts {
  alignas(128) std::uint64_t reserved;   ///< A position.
  std::uint64_t known_read;              ///< A copy of the engine's read pointer, which may be old.
  alignas(128) std::uint64_t published;  ///< The position that the doorbell has been rung for.
  std::uint64_t marks;                   ///< Twice the marks that have been published, plus 1 if packets follow.
  alignas(128) std::uint64_t done;       ///< The marks that the engine has passed. Each is a packet that adds 1 here.
};

struct EngineRing {
  std::uint32_t* words;
  std::uint64_t bytes;  ///< A power of two.
  std::uint64_t* write_pointer;
  const std::uint64_t* read_pointer;
  std::uint64_t* doorbell;
  EngineCounts* counts;
  std::uint64_t* posted;  ///< In host memory: the position after this rank's last packet.
};

}  // namespace warpwire::detail
