#include "amd/pretended/sdma_queue.hpp"

#include <algorithm>
#include <atomic>

#include "amd/pretended/violation.hpp"

namespace warpwire::pretended {
namespace {

enum Opcode : std::uint32_t { kNop = 0, kCopy = 1, kFence = 5, kAtomic = 10 };

constexpr std::uint32_t kSystemScope = 3;
/// The least of the limits that the kernel driver and ROCr keep to.
constexpr std::uint64_t kMostBytesInCopy = 0x3fffe0;
/// It is no packet, so a producer that leaves a word unwritten is caught on its second lap.
constexpr std::uint32_t kUsedWord = 0xdeadbeef;

std::uint64_t pair_at(std::span<const std::uint32_t> words, std::size_t low) {
  return words[low] | std::uint64_t{words[low + 1]} << 32;
}

void require_word(std::span<const std::uint32_t> words, std::size_t index, std::uint32_t expected, const char* packet) {
  require(words[index] == expected, "DW{} of {} is {:#010x}, not {:#010x}", index, packet, words[index], expected);
}

void require_aligned(std::uint64_t address, std::uint64_t bytes, const char* packet) {
  require(address % bytes == 0, "the address {:#x} of {} is not aligned to {} bytes", address, packet, bytes);
}

}  // namespace

void SdmaQueue::look() {
  // In the opposite order to the producer's stores, so the write pointer is at least as new as the doorbell.
  const std::uint64_t doorbell = std::atomic_ref(pointers_.doorbell).load(std::memory_order_acquire);
  const std::uint64_t write = std::atomic_ref(pointers_.write).load(std::memory_order_acquire);
  require(doorbell >= seen_.doorbell, "the doorbell went back from {} to {}", seen_.doorbell, doorbell);
  require(write >= seen_.write, "the write pointer went back from {} to {}", seen_.write, write);
  require(doorbell <= write, "the doorbell, {}, is ahead of the write pointer, {}", doorbell, write);
  require(doorbell % 4 == 0 && write % 4 == 0, "the doorbell, {}, or the write pointer, {}, is no multiple of 4",
          doorbell, write);
  require(write - seen_.read < ring_.size_bytes(), "the write pointer is {} bytes ahead in a ring of {}",
          write - seen_.read, ring_.size_bytes());
  require(pointers_.read == seen_.read, "the producer changed the read pointer");
  seen_.doorbell = doorbell;
  seen_.write = write;
}

bool SdmaQueue::serve(Bus& bus) {
  const bool any = waiting_bytes() != 0;
  while (waiting_bytes() != 0) {
    const Words packet = run_packet(ring_.subspan(seen_.read / 4 % ring_.size()), bus);
    std::ranges::fill(packet, kUsedWord);
    seen_.read += packet.size_bytes();
    if (seen_.read % ring_.size_bytes() == 0) ++counts_.laps;
    // Release: the producer may write over the packet once it sees this.
    std::atomic_ref(pointers_.read).store(seen_.read, std::memory_order_release);
  }
  return any;
}

SdmaQueue::Words SdmaQueue::run_packet(Words words, Bus& bus) {
  switch (words[0] & 0xff) {
    case kNop:
      return skip_nop(words);
    case kCopy:
      return run_copy(words, bus);
    case kFence:
      return run_fence(words, bus);
    case kAtomic:
      return run_atomic(words, bus);
    default:
      throw Violation(fmt::format("{:#010x} at {} begins no known packet", words[0], seen_.read));
  }
}

SdmaQueue::Words SdmaQueue::take(Words words, std::size_t count, const char* packet) const {
  require(count <= words.size(), "{} at {} crosses the ring's end", packet, seen_.read);
  require(4 * count <= waiting_bytes(), "the doorbell points into {} at {}", packet, seen_.read);
  return words.first(count);
}

SdmaQueue::Words SdmaQueue::skip_nop(Words words) {
  const std::uint32_t more_words = words[0] >> 16 & 0x3fff;
  require_word(words, 0, more_words << 16, "NOP");
  ++counts_.nops;
  return take(words, 1 + more_words, "NOP");
}

SdmaQueue::Words SdmaQueue::run_copy(Words words, Bus& bus) {
  constexpr std::uint32_t kNpd = 1 << 28;
  const bool scoped = dialect_ == Dialect::gfx1250;
  const Words packet = take(words, 7, "COPY_LINEAR");
  require_word(packet, 0, kCopy | (scoped ? kNpd : 0), "COPY_LINEAR");
  require_word(packet, 2, scoped ? kSystemScope << 18 | kSystemScope << 26 : 0, "COPY_LINEAR");
  const std::uint64_t bytes = std::uint64_t{packet[1]} + 1;
  require(bytes <= kMostBytesInCopy, "COPY_LINEAR of {} bytes, and the most is {}", bytes, kMostBytesInCopy);
  ++counts_.copies;
  bus.copy(pair_at(packet, 5), pair_at(packet, 3), bytes);
  return packet;
}

SdmaQueue::Words SdmaQueue::run_fence(Words words, Bus& bus) {
  constexpr std::uint32_t kWide = 2 << 8;
  constexpr std::uint32_t kUncached = 3 << 16;
  constexpr std::uint32_t kToHostMemory = 1 << 20;
  const bool scoped = dialect_ == Dialect::gfx1250;
  const bool wide = scoped && (words[0] & 0xff00) == kWide;
  const Words packet = take(words, wide ? 5 : 4, "FENCE");
  const std::uint64_t address = pair_at(packet, 1);
  std::uint32_t header = kFence | (wide ? kWide : 0);
  if (scoped) header |= kUncached | kSystemScope << 24 | (bus.is_host_memory(address) ? kToHostMemory : 0);
  require_word(packet, 0, header, "FENCE");
  require_aligned(address, wide ? 8 : 4, "FENCE");
  ++counts_.fences;
  bus.store(address, wide ? pair_at(packet, 3) : packet[3], wide ? 8 : 4);
  return packet;
}

SdmaQueue::Words SdmaQueue::run_atomic(Words words, Bus& bus) {
  constexpr std::uint32_t kAdd64 = 47U << 25;
  const Words packet = take(words, 8, "ATOMIC");
  require_word(packet, 0, kAtomic | kAdd64 | (dialect_ == Dialect::gfx1250 ? kSystemScope << 20 : 0), "ATOMIC");
  for (const std::size_t unused : {5, 6, 7}) require_word(packet, unused, 0, "ATOMIC");
  require_aligned(pair_at(packet, 1), 8, "ATOMIC");
  ++counts_.atomics;
  bus.add(pair_at(packet, 1), pair_at(packet, 3));
  return packet;
}

}  // namespace warpwire::pretended
