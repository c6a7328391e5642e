// The pretended GPUs' page tables: whose memory an address is, and which GPUs may touch it.
#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "amd/pretended/machine.hpp"

namespace warpwire::pretended {

inline constexpr int kHost = -1;
inline constexpr std::size_t kPageBytes = 4096;

/// The call that made a region. Only its counterpart may remove it.
enum class Origin { mem_map, malloc_async, host_register, hsakmt };

struct Region {
  Origin origin;
  std::uint64_t start;
  std::uint64_t bytes;
  int owner;  ///< A GPU, or kHost.
  std::bitset<kGpus> reachable_from;
  std::shared_ptr<void> backing{};
};

class AddressSpace {
 public:
  /// Holds the space's lock, so that no region goes away while it is in use.
  static AddressSpace lock();

  void add(Region region);
  Region& exactly(Origin origin, std::uint64_t start);
  void remove(Origin origin, std::uint64_t start);
  /// One of those that overlap the range, or null.
  Region* find(std::uint64_t start, std::uint64_t bytes = 1);
  /// The region that holds all of the range. It is a Violation if the GPU would fault.
  const Region& touch(int gpu, std::uint64_t start, std::uint64_t bytes);

 private:
  using Regions = std::map<std::uint64_t, Region>;
  AddressSpace(std::mutex& mutex, Regions& regions) : lock_(mutex), regions_(regions) {}

  std::unique_lock<std::mutex> lock_;
  Regions& regions_;
};

inline std::uint64_t number_of(const void* address) { return reinterpret_cast<std::uint64_t>(address); }

template <class T = void>
T* pointer_to(std::uint64_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace warpwire::pretended
