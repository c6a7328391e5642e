// What crosses the network in an exchange that spans nodes, and where it lies at both ends.
#pragma once

#include "moe/layout.hpp"

namespace warpwire::detail::moe {

inline constexpr int kMaxInlets = 1024;

/// A rank's tokens are cut into runs. What each run sends to a node, or gets back, is one transfer.
struct Chunks {
  /// A whole number of warps on every target.
  static constexpr int kFewestTokens = 64;

  WW_HOST_DEVICE explicit constexpr Chunks(int batch)
      : tokens(((batch - 1) / (kMaxChunks * kFewestTokens) + 1) * kFewestTokens), count((batch - 1) / tokens + 1) {}

  int tokens;  ///< In each but the last.
  int count;   ///< At least 1.
};

/// A mailbox of the network counts so many stages for each call.
inline constexpr std::uint64_t kStages = 16;
static_assert(kMaxChunks < kStages);

/// Starts what a rank sends to its partner on a node: a dispatch's packet, or a combine's request.
struct alignas(16) PacketHeader {
  std::int32_t chunks;
  std::int32_t chunk_ends[kMaxChunks];
  // Of a dispatch. A count for each bin follows on the next line.
  std::uint32_t terms[kTerms];
  std::uint32_t replayed_tag;
  bool may_overflow;  ///< Whether the sender has less room than the worst case.
  // Of a combine.
  bool weighted;
};
static_assert(sizeof(PacketHeader) <= Carver::kLineBytes);

/// One of a token's slots, as a node is told of it. Those of other nodes have a rank of -1.
struct alignas(16) Slot {
  Route route;
  std::int32_t expert;
  float weight;
};

/// The lowest rank of a node that lacks room, or -1.
struct Verdict {
  std::int32_t rank;
  std::uint32_t need;
  std::uint32_t room;
};

/// A rank's own memory of the relay, for one buffer.
struct RelayState {
  std::uint64_t blocks_with_chunk[kMaxChunks];
  std::uint64_t blocks_with_request;
  Verdict verdict;
  bool awaits_verdicts;
  std::uint8_t id_bytes[kMaxLocalRanks];  ///< The width in which each rank of the node wants its ids.
};

/// It takes the place of the count mailboxes, which only an exchange within one node uses. All but `state` have an
/// entry for each rank.
struct RelayControl {
  WW_HOST_DEVICE constexpr RelayControl(std::size_t ranks, const ControlOffsets& control) {
    const std::size_t mailboxes = ranks * sizeof(std::uint64_t);
    Carver carver(control.counts);
    state = carver.take(sizeof(RelayState));
    turns = carver.take(mailboxes);
    packets = carver.take(2 * mailboxes);
    credits = carver.take(mailboxes);
    verdicts = carver.take(ranks * sizeof(Verdict));
    verdicts_here = carver.take(mailboxes);
    requests = carver.take(mailboxes);
    answers = carver.take(mailboxes);
  }

  std::size_t state = 0;
  std::size_t turns = 0;    ///< In a shared window: the rank is done with what another exchange left.
  std::size_t packets = 0;  ///< [parity][client]: its header, and then each chunk, is here.
  std::size_t credits = 0;  ///< A local peer is done with its last rows.
  std::size_t verdicts = 0;
  std::size_t verdicts_here = 0;
  std::size_t requests = 0;
  std::size_t answers = 0;  ///< Each chunk of a partner's sums is here.
};

/// A token in a packet: its index, its slots, and its bytes.
struct RecordOffsets {
  WW_HOST_DEVICE explicit constexpr RecordOffsets(const Shape& shape)
      : row(kSlots + shape.top_k * sizeof(Slot)),
        scales(row + padded(shape.token_bytes)),
        extra(scales + padded(shape.scale_bytes)),
        bytes(extra + padded(shape.extra_bytes)) {}

  WW_HOST_DEVICE static constexpr std::size_t padded(std::size_t size) { return (size + 15) / 16 * 16; }

  static constexpr std::size_t kSlots = sizeof(Slot);
  std::size_t row;
  std::size_t scales;
  std::size_t extra;
  std::size_t bytes;
};

/// Each box has room for a whole batch, so no sender waits for its receiver.
class Staging {
 public:
  WW_HOST_DEVICE constexpr Staging(const Shape& shape, std::size_t start) : inlets_(shape.spread.inlets()) {
    const auto batch = static_cast<std::size_t>(shape.max_tokens);
    const auto nodes = static_cast<std::size_t>(shape.spread.nodes);
    const std::size_t row_bytes = shape.packed_bytes != 0 ? shape.packed_bytes : shape.result_bytes;
    const std::size_t weight_bytes = shape.top_k * sizeof(float);
    records = Carver::kLineBytes + lines(shape.bins * sizeof(std::uint32_t));
    packet_ = records + lines(batch * RecordOffsets(shape).bytes);
    request_ = kRequestSlots + lines(batch * shape.top_k * sizeof(Slot));
    answer_ = lines(batch * (row_bytes > weight_bytes ? row_bytes : weight_bytes));
    wide_sum_ = shape.packed_bytes != 0 ? lines(batch * shape.result_bytes) : 0;
    Carver carver(start);
    packets_out_ = carver.take(nodes * packet_);
    packets_in_ = carver.take(2 * inlets_ * packet_);
    requests_out_ = carver.take(nodes * request_);
    requests_in_ = carver.take(inlets_ * request_);
    answers_out_ = carver.take(inlets_ * answer_);
    answers_in_ = carver.take(nodes * answer_);
    wide_sums_ = carver.take(inlets_ * wide_sum_);
    end = carver.end();
  }

  WW_HOST_DEVICE constexpr std::size_t packet_to(int node) const { return packets_out_ + node * packet_; }
  /// A client can be one dispatch ahead, so there are two.
  WW_HOST_DEVICE constexpr std::size_t packet_at(int inlet, std::uint64_t epoch) const {
    return packets_in_ + (epoch % 2 * inlets_ + inlet) * packet_;
  }
  WW_HOST_DEVICE constexpr std::size_t request_to(int node) const { return requests_out_ + node * request_; }
  WW_HOST_DEVICE constexpr std::size_t request_at(int inlet) const { return requests_in_ + inlet * request_; }
  WW_HOST_DEVICE constexpr std::size_t answer_to(int inlet) const { return answers_out_ + inlet * answer_; }
  WW_HOST_DEVICE constexpr std::size_t answer_from(int node) const { return answers_in_ + node * answer_; }
  /// An answer's rows before they are quantised.
  WW_HOST_DEVICE constexpr std::size_t wide_sums(int inlet) const { return wide_sums_ + inlet * wide_sum_; }

  static constexpr std::size_t kCounts = Carver::kLineBytes;        ///< In a packet.
  static constexpr std::size_t kRequestSlots = Carver::kLineBytes;  ///< In a request.
  std::size_t records = 0;                                          ///< In a packet.
  std::size_t end = 0;

 private:
  WW_HOST_DEVICE static constexpr std::size_t lines(std::size_t bytes) {
    Carver carver;
    carver.take(bytes);
    return carver.end();
  }

  std::size_t inlets_;
  // The bytes of one box.
  std::size_t packet_ = 0;
  std::size_t request_ = 0;
  std::size_t answer_ = 0;
  std::size_t wide_sum_ = 0;
  // Where each kind starts.
  std::size_t packets_out_ = 0;
  std::size_t packets_in_ = 0;
  std::size_t requests_out_ = 0;
  std::size_t requests_in_ = 0;
  std::size_t answers_out_ = 0;
  std::size_t answers_in_ = 0;
  std::size_t wide_sums_ = 0;
};

}  // namespace warpwire::detail::moe
