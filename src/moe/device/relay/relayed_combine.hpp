// A combine across nodes. A rank sends each partner the slots of its tokens there, the partner answers with one row for
// each token, and the rank makes its result of the answers.
#pragma once

#include "moe/device/combine_kinds.hpp"
#include "moe/device/relay/relay.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory. A client may replace its request once its last chunk has been answered.
struct RequestSizes {
  std::uint8_t chunks[kMaxInlets];
  std::uint32_t any_has_chunk;  ///< A bit for each.
};

/// One token as its own rank knows it.
struct HomeToken {
  int index;
  const Route* routes;
  const std::int32_t* seats;
};

/// One token as a partner knows it.
struct ClientToken {
  int inlet;
  int seat;
  const Slot* slots;
  bool weighted;
};

/// Given two branches that each read a member, a compiler may choose between the members' addresses. That moves the
/// whole object from registers to memory.
WW_DEVICE std::size_t either(bool first, std::size_t a, std::size_t b) { return first ? a : b; }

/// A Kind of Combine. `Rows` is a Kind for one node, which stages the results, and also has:
///   kCounted                          whether its rows are counted
///   answer_bytes(), pieces()          of a row
///   answer(relay, token, piece, to, mover)  a warp writes a piece of a client's row, which starts at `to`
///   finish(relay, token, piece, mover)      and makes a piece of this rank's result from the answers
template <class Rows>
class Relayed : public Rows {
 public:
  static constexpr bool kSpans = true;

  WW_DEVICE Relayed(const CombineArguments& arguments, const Rows& rows, RequestSizes& sizes)
      : Rows(rows),
        arguments_(arguments),
        relay_(arguments.site),
        sizes_(sizes),
        kept_(arguments.site.shape, arguments.tokens),
        chunks_(arguments.tokens),
        epoch_(relay_.state().combine_epoch + 1) {}

  WW_DEVICE static void prepare() {}

  WW_DEVICE bool request(std::uint32_t tag) const {
    const Span slots = Span::share_of(arguments_.tokens * top_k());
    for_each(block_, slots.end - slots.begin, [&](int i) { write_slot_of_requests(slots.begin + i); });
    if (!block_.depart(&relay_.relay_state().blocks_with_request).last) return true;
    return relay_.with_all_partners([&](int node, int partner) {
      PacketHeader& header = *relay_.mine<PacketHeader>(own_request(node));
      header.chunks = chunks_.count;
      for (int chunk = 0; chunk < chunks_.count; ++chunk) header.chunk_ends[chunk] = chunk_ends(node)[chunk];
      header.weighted = arguments_.weights != nullptr;
      const auto rows = static_cast<std::uint64_t>(header.chunk_ends[chunks_.count - 1]);
      if (Rows::kCounted && relay_.table.counters != nullptr && node != relay_.own_node)
        device_add(&relay_.table.counters[partner].combine_rows, rows);
      return relay_.send(partner, relay_.staging.request_at(relay_.inlet_on(node)), own_request(node),
                         Staging::kRequestSlots + rows * top_k() * sizeof(Slot), relay_.mail.requests, epoch_, tag);
    });
  }

  WW_DEVICE bool await_requests(std::uint32_t tag) const {
    if (block_.rank() == 0) sizes_.any_has_chunk = 0;
    for_each(block_, relay_.rails.inlets(), [&](int inlet) { sizes_.chunks[inlet] = 0; });
    block_.sync();
    return relay_.with_all_clients([&](int inlet, int client) {
      const Post post = relay_.await(*relay_.mine<Mailbox>(relay_.mail.requests, client), client, epoch_, operation(),
                                     block_.index() == 0);
      if (!post.arrived || !is_same_combine(relay_.comm, operation(), client, post.message, tag)) return false;
      sizes_.chunks[inlet] = static_cast<std::uint8_t>(request_at(inlet).chunks);
      shared_or(&sizes_.any_has_chunk, (1U << sizes_.chunks[inlet]) - 1);
      return true;
    });
  }

  WW_DEVICE void gather(RowMover<>& mover) {
    Dealer dealer;
    WW_NO_UNROLL
    for (int chunk = 0; chunk < popcount(sizes_.any_has_chunk); ++chunk) {
      answer_chunk(chunk, dealer, mover);
      mover.finish();
      // The block that sends a chunk has yet to depart from the next, so they go in order.
      if (block_.depart(&relay_.relay_state().blocks_with_chunk[chunk]).last && !send_chunk(chunk)) return;
    }
    WW_NO_UNROLL
    for (int chunk = 0; chunk < chunks_.count; ++chunk) {
      if (!await_answers(chunk)) return;
      mover.begin();
      const int first = chunk * chunks_.tokens;
      const std::size_t pieces = this->pieces();
      dealer.deal(lesser(chunks_.tokens, arguments_.tokens - first) * pieces, [&](std::size_t index) {
        this->finish(relay_, home_token(first + static_cast<int>(index / pieces)), static_cast<int>(index % pieces),
                     mover);
      });
    }
  }

 private:
  WW_DEVICE Operation operation() const { return {Rows::kOperation, epoch_}; }
  WW_DEVICE int top_k() const { return relay_.shape.top_k; }
  template <class T>
  WW_DEVICE const T* kept(std::size_t offset, int index) const {
    return reinterpret_cast<const T*>(arguments_.routing + offset) + index;
  }
  WW_DEVICE const std::int32_t* chunk_ends(int node) const {
    return kept<std::int32_t>(kept_.chunk_ends, node * kMaxChunks);
  }
  WW_DEVICE HomeToken home_token(int token) const {
    return {token, kept<Route>(kept_.routes, token * top_k()), kept<std::int32_t>(kept_.seats, token * top_k())};
  }
  WW_DEVICE std::size_t own_request(int node) const {
    return either(node == relay_.own_node, relay_.staging.request_at(relay_.inlet_on(relay_.own_node)),
                  relay_.staging.request_to(node));
  }
  WW_DEVICE const PacketHeader& request_at(int inlet) const {
    return *relay_.mine<PacketHeader>(relay_.staging.request_at(inlet));
  }

  /// In the request to each of its token's nodes.
  WW_DEVICE void write_slot_of_requests(int index) const {
    const HomeToken token = home_token(index / top_k());
    const int slot = index % top_k();
    const Route route = token.routes[slot];
    const int own_node = route.rank >= 0 ? relay_.rails.node_of(route.rank) : -1;
    Slot told{route, *kept<std::int32_t>(kept_.experts, index),
              arguments_.weights != nullptr ? arguments_.weights[index] : 1};
    WW_NO_UNROLL
    for (int other = 0; other < top_k(); ++other) {
      // Two ranks of one node make this thread write the same slot twice.
      if (token.routes[other].rank < 0 || token.routes[other].lead != other) continue;
      const int node = relay_.rails.node_of(token.routes[other].rank);
      told.route.rank = node == own_node ? route.rank : std::int16_t{-1};
      *relay_.mine<Slot>(own_request(node) + Staging::kRequestSlots,
                         static_cast<std::size_t>(token.seats[other]) * top_k() + slot) = told;
    }
  }

  WW_DEVICE void answer_chunk(int chunk, Dealer& dealer, RowMover<>& mover) {
    const std::size_t pieces = this->pieces();
    WW_NO_UNROLL
    for (int inlet = 0; inlet < relay_.rails.inlets(); ++inlet) {
      if (chunk >= sizes_.chunks[inlet]) continue;
      const Span seats = span_of_chunk(request_at(inlet).chunk_ends, chunk);
      const std::size_t rows = either(inlet == relay_.inlet_on(relay_.own_node),
                                      relay_.staging.answer_from(relay_.own_node), relay_.staging.answer_to(inlet));
      dealer.deal((seats.end - seats.begin) * pieces, [&](std::size_t index) {
        const std::size_t seat = seats.begin + index / pieces;
        const ClientToken token{
            inlet, static_cast<int>(seat),
            relay_.mine<Slot>(relay_.staging.request_at(inlet) + Staging::kRequestSlots, seat * top_k()),
            request_at(inlet).weighted};
        this->answer(relay_, token, static_cast<int>(index % pieces),
                     relay_.mine<std::byte>(rows, seat * this->answer_bytes()), mover);
      });
    }
  }

  /// The last chunk is posted even if it is empty, since it is also the credit for the next request.
  WW_DEVICE bool send_chunk(int chunk) const {
    return relay_.with_all_clients([&](int inlet, int client) {
      if (chunk >= sizes_.chunks[inlet]) return true;
      const Span seats = span_of_chunk(request_at(inlet).chunk_ends, chunk);
      const std::size_t start = seats.begin * this->answer_bytes();
      return (seats.begin == seats.end && chunk + 1 < sizes_.chunks[inlet]) ||
             relay_.send(client, relay_.staging.answer_from(relay_.own_node) + start,
                         relay_.staging.answer_to(inlet) + start, (seats.end - seats.begin) * this->answer_bytes(),
                         relay_.mail.answers, epoch_ * kStages + chunk, 0);
    });
  }

  WW_DEVICE bool await_answers(int chunk) const {
    return relay_.with_all_partners([&](int node, int partner) {
      const Span seats = span_of_chunk(chunk_ends(node), chunk);
      return (seats.begin == seats.end && chunk + 1 < chunks_.count) ||
             relay_
                 .await(*relay_.mine<Mailbox>(relay_.mail.answers, partner), partner, epoch_ * kStages + chunk,
                        operation(), block_.index() == 0)
                 .arrived;
    });
  }

  const CombineArguments& arguments_;
  const Relay relay_;
  RequestSizes& sizes_;
  const RoutingOffsets kept_;
  const Chunks chunks_;
  const std::uint64_t epoch_;
  const Block block_{};
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
