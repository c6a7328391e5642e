#include "amd/pretended/link.hpp"

#include <cstring>

#include "amd/pretended/address_space.hpp"
#include "amd/pretended/violation.hpp"

namespace warpwire::pretended {

void Link::copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) {
  auto space = AddressSpace::lock();
  const int receiver = space.touch(place_.gpu, to, bytes).owner;
  const int sender = space.touch(place_.gpu, from, bytes).owner;
  require(sender == place_.gpu || receiver == place_.gpu, "it copies from GPU {} to GPU {}", sender, receiver);
  require(to + bytes <= from || from + bytes <= to, "a copy's ranges overlap");
  lead_to(sender == place_.gpu ? receiver : sender);
  std::memcpy(pointer_to(to), pointer_to(from), bytes);
}

// Release, here and in `add`: pairs with the acquire of a kernel's wait.
void Link::store(std::uint64_t to, std::uint64_t value, std::uint64_t bytes) {
  auto space = AddressSpace::lock();
  reach_word_of(space.touch(place_.gpu, to, bytes).owner);
  if (bytes == sizeof value) {
    std::atomic_ref(*pointer_to<std::uint64_t>(to)).store(value, std::memory_order_release);
  } else {
    std::atomic_ref(*pointer_to<std::uint32_t>(to)).store(static_cast<std::uint32_t>(value), std::memory_order_release);
  }
}

void Link::add(std::uint64_t to, std::uint64_t amount) {
  auto space = AddressSpace::lock();
  reach_word_of(space.touch(place_.gpu, to, sizeof amount).owner);
  std::atomic_ref(*pointer_to<std::uint64_t>(to)).fetch_add(amount, std::memory_order_release);
}

bool Link::is_host_memory(std::uint64_t address) {
  return AddressSpace::lock().touch(place_.gpu, address, 1).owner == kHost;
}

/// Any queue may count and signal in its own GPU's memory.
void Link::reach_word_of(int owner) {
  if (owner != place_.gpu) lead_to(owner);
}

void Link::lead_to(int peer) {
  require(peer != kHost, "it touches host memory");
  require(peer_.value_or(peer) == peer, "it leads to both GPU {} and GPU {}", peer_.value_or(peer), peer);
  peer_ = peer;
  if (peer == place_.gpu) {
    require(place_.engine < kGeneralEngines, "it copies within its GPU, which is for the general engines");
  } else if (place_.engine_was_named) {
    const int recommended = recommended_engine(place_.gpu, peer);
    require(place_.engine == recommended, "it leads to GPU {}, and that link recommends engine {}", peer, recommended);
  } else {
    require(place_.engine >= kGeneralEngines, "it leads to GPU {}, which is for the XGMI engines", peer);
  }
}

}  // namespace warpwire::pretended
