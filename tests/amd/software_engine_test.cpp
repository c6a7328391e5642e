// The other tests trust the software engine to object, so these show that it does.
#include "amd/pretended/sdma_queue.hpp"
#include "amd/pretended/violation.hpp"
#include "support/ranks.hpp"

namespace warpwire::test {
namespace {

using pretended::Dialect;
using RingWords = std::vector<std::uint32_t>;

/// A ring of 64 bytes, on a bus that only takes notes.
class BenchQueue : pretended::Bus {
 public:
  BenchQueue(Dialect dialect, const RingWords& words, std::uint64_t start = 0) : queue(dialect, ring_, start) {
    for (std::size_t at = 0; at < words.size(); ++at) ring_[(start / 4 + at) % ring_.size()] = words[at];
    queue.pointers().doorbell = queue.pointers().write = start + 4 * words.size();
  }

  /// What it did, or why it refused.
  std::string serve() {
    try {
      queue.look();
      queue.serve(*this);
      return std::exchange(notes_, "");
    } catch (const pretended::Violation& violation) {
      return violation.what();
    }
  }

 private:
  void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) override {
    notes_ += fmt::format("copy {} from {:x} to {:x}; ", bytes, from, to);
  }
  void store(std::uint64_t to, std::uint64_t value, std::uint64_t bytes) override {
    notes_ += fmt::format("store {} of {:x} at {:x}; ", bytes, value, to);
  }
  void add(std::uint64_t to, std::uint64_t amount) override { notes_ += fmt::format("add {:x} at {:x}; ", amount, to); }
  bool is_host_memory(std::uint64_t address) override { return address >> 32 == 7; }

  std::array<std::uint32_t, 16> ring_{};
  std::string notes_;

 public:
  pretended::SdmaQueue queue;
};

TEST(SoftwareEngine, RunsThePacketsOfTheTables) {
  EXPECT_EQ(BenchQueue(Dialect::gfx9, {1, 9, 0, 1, 2, 3, 4, 0x5E00000A, 8, 1, 2, 3, 0, 0, 0}).serve(),
            "copy 10 from 200000001 to 400000003; add 300000002 at 100000008; ");
  EXPECT_EQ(BenchQueue(Dialect::gfx9, {0, 0x00010000, 99, 5, 4, 1, 6}).serve(), "store 4 of 6 at 100000004; ");
  EXPECT_EQ(
      BenchQueue(Dialect::gfx1250, {0x10000001, 0, 0x0C0C0000, 1, 0, 2, 0, 0x5E30000A, 8, 0, 1, 0, 0, 0, 0}).serve(),
      "copy 1 from 1 to 2; add 1 at 8; ");
  EXPECT_EQ(BenchQueue(Dialect::gfx1250, {0x03130005, 4, 7, 1, 0x03130205, 8, 7, 1, 2}).serve(),
            "store 4 of 1 at 700000004; store 8 of 200000001 at 700000008; ");
}

TEST(SoftwareEngine, GoesOnlyAsFarAsTheDoorbell) {
  BenchQueue bench(Dialect::gfx9, {5, 4, 0, 1, 5, 8, 0, 2}, 48);
  bench.queue.pointers().doorbell = 64;
  EXPECT_EQ(bench.serve(), "store 4 of 1 at 4; ");
  EXPECT_EQ(bench.queue.pointers().read, 64);
  bench.queue.pointers().doorbell = 80;
  EXPECT_EQ(bench.serve(), "store 4 of 2 at 8; ");
}

TEST(SoftwareEngine, RefusesBadPackets) {
  const std::vector<std::tuple<Dialect, RingWords, std::string>> cases{
      {Dialect::gfx9, {0x10000001, 0, 0, 0, 0, 8, 0}, "DW0 of COPY_LINEAR"},
      {Dialect::gfx1250, {0x10000001, 0, 0, 0, 0, 8, 0}, "DW2 of COPY_LINEAR"},
      {Dialect::gfx9, {1, 0x3fffe0, 0, 0, 0, 8, 0}, "COPY_LINEAR of 4194273 bytes"},
      {Dialect::gfx9, {1, 0, 0}, "the doorbell points into COPY_LINEAR"},
      {Dialect::gfx1250, {0x5E00000A, 8, 0, 1, 0, 0, 0, 0}, "DW0 of ATOMIC"},
      {Dialect::gfx9, {0x5E00000A, 8, 0, 1, 0, 0, 0, 1}, "DW7 of ATOMIC"},
      {Dialect::gfx9, {0x5E00000A, 4, 0, 1, 0, 0, 0, 0}, "not aligned to 8"},
      {Dialect::gfx9, {0x00000205, 8, 0, 1, 2}, "DW0 of FENCE"},
      {Dialect::gfx9, {5, 2, 0, 1}, "not aligned to 4"},
      {Dialect::gfx1250, {0x03030205, 4, 0, 1, 2}, "not aligned to 8"},
      {Dialect::gfx1250, {0x03130005, 4, 0, 1}, "is 0x03130005, not 0x03030005"},
      {Dialect::gfx9, {0x100}, "DW0 of NOP"},
      {Dialect::gfx9, {6, 0}, "no known packet"}};
  for (const auto& [dialect, words, phrase] : cases) expect_mentions(BenchQueue(dialect, words).serve(), {phrase});
  expect_mentions(BenchQueue(Dialect::gfx9, {5, 4, 0, 1}, 52).serve(), {"FENCE at 52 crosses the ring's end"});
}

TEST(SoftwareEngine, RefusesBadPointers) {
  const std::vector<std::pair<pretended::QueuePointers, std::string>> cases{
      {{.doorbell = 4, .write = 8, .read = 8}, "the doorbell went back"},
      {{.doorbell = 8, .write = 4, .read = 8}, "the write pointer went back"},
      {{.doorbell = 16, .write = 12, .read = 8}, "ahead of the write pointer"},
      {{.doorbell = 10, .write = 10, .read = 8}, "no multiple of 4"},
      {{.doorbell = 72, .write = 72, .read = 8}, "64 bytes ahead in a ring of 64"},
      {{.doorbell = 8, .write = 8, .read = 0}, "changed the read pointer"}};
  for (const auto& [pointers, phrase] : cases) {
    BenchQueue bench(Dialect::gfx9, {}, 8);
    bench.queue.pointers() = pointers;
    expect_mentions(bench.serve(), {phrase});
  }
}

}  // namespace
}  // namespace warpwire::test
