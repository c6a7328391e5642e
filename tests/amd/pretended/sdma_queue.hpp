// One queue of an SDMA engine, in software. It shares no code with the library's encoder, so that each checks the
// other.
#pragma once

#include <cstdint>
#include <span>

namespace warpwire::pretended {

enum class Dialect { gfx9, gfx1250 };

/// What packets act on. Each call throws a Violation if the queue may not touch the addresses.
class Bus {
 public:
  virtual ~Bus() = default;
  virtual void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) = 0;
  virtual void store(std::uint64_t to, std::uint64_t value, std::uint64_t bytes) = 0;
  virtual void add(std::uint64_t to, std::uint64_t amount) = 0;
  virtual bool is_host_memory(std::uint64_t address) = 0;
};

/// Counts of bytes, which only grow. The producer writes the first two.
struct QueuePointers {
  std::uint64_t doorbell;
  std::uint64_t write;
  std::uint64_t read;
};

struct PacketCounts {
  std::uint64_t nops = 0;
  std::uint64_t copies = 0;
  std::uint64_t fences = 0;
  std::uint64_t atomics = 0;
  std::uint64_t laps = 0;  ///< How often the ring's end was reached.
};

class SdmaQueue {
 public:
  SdmaQueue(Dialect dialect, std::span<std::uint32_t> ring, std::uint64_t start)
      : dialect_(dialect), ring_(ring), pointers_{start, start, start}, seen_(pointers_) {}

  QueuePointers& pointers() { return pointers_; }
  const PacketCounts& counts() const { return counts_; }
  /// As of the last `look`.
  std::uint64_t waiting_bytes() const { return seen_.doorbell - seen_.read; }
  bool pointers_agree() const { return seen_.doorbell == seen_.write; }

  /// Reads and checks the producer's pointers.
  void look();
  /// Runs the packets up to the doorbell of the last `look`, and tells whether there were any.
  bool serve(Bus& bus);

 private:
  /// Each gets the words that may belong to its packet, and returns those that did.
  using Words = std::span<std::uint32_t>;
  Words run_packet(Words words, Bus& bus);
  Words skip_nop(Words words);
  Words run_copy(Words words, Bus& bus);
  Words run_fence(Words words, Bus& bus);
  Words run_atomic(Words words, Bus& bus);
  Words take(Words words, std::size_t count, const char* packet) const;

  Dialect dialect_;
  Words ring_;
  QueuePointers pointers_;
  QueuePointers seen_;
  PacketCounts counts_;
};

}  // namespace warpwire::pretended
