// The control block at the start of an exchange's window. It depends on nothing but the number of ranks, so exchanges
// of any shape can take turns in one window.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warpwire/detail/handles.hpp"

namespace warpwire::detail::moe {

inline constexpr int kMaxBuffers = 4;
/// Rows are counted by bin: the destination rank in layout "tokens", and else the expert.
inline constexpr int kMaxBins = 1536;
/// So many blocks of a kernel may each announce their own work.
inline constexpr int kMaxSpeakers = 32;
/// A CPU's one thread looks at their mailboxes one by one.
WW_HOST_DEVICE constexpr int most_speakers(int warp_size) { return warp_size == 1 ? 4 : kMaxSpeakers; }

/// So often every mailbox gets a post, since one that lay unused for 2^31 epochs would seem to be from the future.
inline constexpr std::uint64_t kEpochsPerRefresh = 1 << 30;

/// Hands out offsets one after another, each on a cache line of its own.
class Carver {
 public:
  static constexpr std::size_t kLineBytes = 128;

  WW_HOST_DEVICE explicit constexpr Carver(std::size_t start = 0) : end_(start) {}

  WW_HOST_DEVICE constexpr std::size_t take(std::size_t bytes) {
    const std::size_t start = end_;
    end_ += (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
    return start;
  }
  WW_HOST_DEVICE constexpr std::size_t end() const { return end_; }

 private:
  std::size_t end_;
};

/// What a buffer's last dispatch left.
struct alignas(16) Contents {
  std::uint64_t serial;   ///< Of the host call that queued it, or 0 once another exchange has overwritten it.
  std::int32_t rows;      ///< In use.
  std::int32_t id_bytes;  ///< Received ids of this width are -1 from that row on. 0 if none are known to be.
};

/// A rank's own memory of the protocol, for one buffer. It is on the device, so graphs and eager calls mix freely.
struct alignas(16) State {
  std::uint64_t dispatch_epoch;
  std::uint64_t pending;  ///< The serial of a call that is between its halves, or 0.
  Contents contents;
  std::uint64_t combine_epoch;
  std::uint64_t blocks_staged;
  std::uint64_t blocks_finished;
  // In a shared window: the bytes that the buffer last used, and a hash of the options that laid them out.
  std::uint64_t begin;
  std::uint64_t end;
  std::uint32_t options;
  std::uint32_t replayed_tag;  ///< For the receive half.
  std::uint32_t parts_drawn;   ///< See turns.hpp.
};

/// What each rank posts of its dispatch, beside its counts. Together they are its credit to write to its buffer.
enum Term : std::uint8_t { kOptionsTerm, kCallTerm, kPlacementTerm, kRoomTerm, kTerms };

/// All that follow `state` are arrays of mailboxes with a row for each source.
struct ControlOffsets {
  ControlOffsets() = default;
  WW_HOST_DEVICE constexpr ControlOffsets(std::size_t ranks, int buffer) {
    Carver carver;
    state = carver.take(sizeof(State));
    terms = carver.take(ranks * kTerms * sizeof(std::uint64_t));
    rows_sent = carver.take(ranks * kMaxSpeakers * sizeof(std::uint64_t));
    results_ready = carver.take(ranks * sizeof(std::uint64_t));
    results_read = carver.take(ranks * kMaxSpeakers * sizeof(std::uint64_t));
    counts = carver.take(ranks * kMaxBins * sizeof(std::uint64_t));
    tallies = carver.take(ranks <= kMaxLocalRanks ? ranks * kMaxBins * sizeof(std::uint64_t) : 0);
    stride = carver.end();
    const std::size_t start = stride * buffer;
    state += start, terms += start, rows_sent += start, results_ready += start, results_read += start, counts += start;
    tallies += start;
  }

  /// Of all buffers.
  static constexpr std::size_t bytes(std::size_t ranks) { return ControlOffsets(ranks, kMaxBuffers).state; }

  std::size_t stride = 0;  ///< From one buffer's to the next.
  std::size_t state = 0;
  std::size_t terms = 0;          ///< [source][kTerms]
  std::size_t rows_sent = 0;      ///< [source][kMaxSpeakers], or across nodes [source]: its rows have arrived.
  std::size_t results_ready = 0;  ///< The source's results may be read.
  std::size_t results_read = 0;   ///< As `rows_sent`: the source has finished reading this rank's results.
  std::size_t counts = 0;         ///< [source][kMaxBins]
  std::size_t tallies = 0;        ///< Likewise, within one node: its tokens for each of this rank's experts.
};

}  // namespace warpwire::detail::moe
