// The last step: as each chunk comes, a rank copies its clients' tokens to their rows on the ranks of its node.
#pragma once

#include "moe/device/arranger.hpp"
#include "moe/device/expert_counts.hpp"
#include "moe/device/relay/survey.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct ForwardShared {
  Route leads[kMaxWarps][kMaxTopK];  ///< A token's row on each of its ranks here.
  std::byte* places[kMaxWarps][kMaxRowFanOut];
  Arrivals arrivals;
};

template <bool kByExpert>
class Forwarder {
 public:
  WW_DEVICE Forwarder(const DispatchArguments& arguments, ForwardShared& shared)
      : arguments_(arguments),
        relay_(arguments.site),
        shared_(shared),
        kept_(arguments.site.shape, arguments.tokens),
        record_(arguments.site.shape),
        epoch_(relay_.state().dispatch_epoch) {}

  WW_DEVICE void run() {
    const Block block;
    State& state = relay_.state();
    const int rows = relay_.mine<RoutingHeader>(relay_.arrays.routing)->count;
    bool ok = block.all(!relay_.comm.failed());
    if (ok && !kByExpert) blank_unused_ids(arguments_, rows_with_ids(arguments_, relay_), rows);
    ok = ok && block.all(forward_chunks());
    const Block::Departure departure = block.depart(&state.blocks_finished, ok);
    if (departure.last) {
      ok = departure.all_ok;
      announce_rows(ok, rows);
    }
    if (departure.last || arguments_.arranges) ok = ok && await_rows(departure.last) && await_verdicts();
    if (ok) receive(departure.last, rows);
    if (departure.last && !ok) leave_empty(arguments_, kByExpert);
  }

 private:
  WW_DEVICE const Shape& shape() const { return relay_.shape; }
  WW_DEVICE const BufferOffsets& arrays() const { return relay_.arrays; }
  WW_DEVICE Operation operation() const { return {"dispatch", epoch_}; }
  WW_DEVICE Route* leads() const { return shared_.leads[Warp{}.index()]; }

  /// A warp waits only for the chunks in which it has work.
  WW_DEVICE bool forward_chunks() {
    const Warp warp;
    const int parts = arguments_.local_cut.pieces + 1;
    Dealer dealer;
    bool more = true;
    WW_NO_UNROLL
    for (int chunk = 0; more; ++chunk) {
      more = false;
      WW_NO_UNROLL
      for (int step = 0; step < relay_.rails.inlets(); ++step) {
        // This rank's own tokens are here first.
        const int inlet = (relay_.inlet_on(relay_.own_node) + step) % relay_.rails.inlets();
        const int client = relay_.rails.client_at(inlet);
        const std::size_t packet = relay_.staging.packet_at(inlet, epoch_);
        const PacketHeader& header = *relay_.mine<PacketHeader>(packet);
        if (client < 0 || chunk >= header.chunks) continue;
        more = more || chunk + 1 < header.chunks;
        const Span seats = span_of_chunk(header.chunk_ends, chunk);
        const std::size_t count = static_cast<std::size_t>(seats.end - seats.begin) * parts;
        if (dealer.has_some_of(count) &&
            !warp.all(warp.rank() != 0 || relay_
                                              .await(packet_mailbox(relay_, relay_.comm.rank(), client, epoch_), client,
                                                     epoch_ * kStages + 1 + chunk, operation(), dealer.has_some_of(1))
                                              .arrived)) {
          return false;
        }
        mover_.begin();
        dealer.deal(count, [&](std::size_t index) {
          forward(
              relay_.mine<std::byte>(packet + relay_.staging.records, (seats.begin + index / parts) * record_.bytes),
              inlet, client, static_cast<int>(index % parts));
        });
      }
    }
    mover_.finish();
    return true;
  }

  WW_DEVICE Group place_of(int inlet, const Slot& slot) const {
    return relay_.place_of(relay_.mine<std::byte>(arrays().routing), kept_, inlet, slot);
  }

  WW_DEVICE void forward(const std::byte* record, int inlet, int client, int part) {
    const auto* slots = reinterpret_cast<const Slot*>(record + RecordOffsets::kSlots);
    const int count = list_leads(slots, inlet);
    const Cut& cut = arguments_.local_cut;
    if (part < cut.pieces) {
      const std::uint32_t start = part * cut.piece_size;
      copy(record + record_.row + start, count, arrays().tokens + start, shape().token_bytes,
           lesser(cut.piece_size, shape().token_bytes - start));
    } else {
      copy(record + record_.scales, count, arrays().scales, shape().scale_bytes, shape().scale_bytes);
      copy(record + record_.extra, count, arrays().extra, shape().extra_bytes, shape().extra_bytes);
      const Source source{client, *reinterpret_cast<const std::int32_t*>(record)};
      kByExpert ? describe_to_experts(slots, inlet, source) : describe_to_ranks(slots, count, source);
      Counters* counters = relay_.table.counters;
      for_each(Warp{}, counters != nullptr ? count : 0,
               [&](int i) { device_add(&counters[leads()[i].rank].dispatch_rows, std::uint64_t{1}); });
    }
    Warp{}.sync();
  }

  WW_DEVICE int list_leads(const Slot* slots, int inlet) const {
    const Warp warp;
    int count = 0;
    WW_NO_UNROLL
    for (int i = warp.rank(); i - warp.rank() < shape().top_k; i += kWarpSize) {
      const Slot slot = i < shape().top_k ? slots[i] : Slot{{0, -1, 0, 0}, 0, 0};
      const bool is_lead = slot.route.rank >= 0 && slot.route.lead == i;
      const Warp::Tally tally = warp.tally(is_lead);
      if (is_lead) leads()[count + tally.before] = {place_of(inlet, slot).first_row, slot.route.rank, 0, 0};
      count += tally.total;
    }
    warp.sync();
    return count;
  }

  WW_DEVICE void copy(const std::byte* from, int count, std::size_t offset, std::size_t row_bytes,
                      std::uint32_t bytes) {
    const Warp warp;
    if (bytes == 0) return;
    std::byte** places = shared_.places[warp.index()];
    for_each(warp, count,
             [&](int i) { places[i] = relay_.at<std::byte>(leads()[i].rank, offset, leads()[i].row * row_bytes); });
    warp.sync();
    mover_.copy(from, places, count, bytes);
    warp.sync();
  }

  WW_DEVICE void describe_to_ranks(const Slot* slots, int count, Source source) const {
    for_each(Warp{}, shape().top_k, [&](int index) {
      const Slot slot = slots[index];
      bool counts = slot.route.rank >= 0;
      const int shown = counts && shape().local_ids ? relay_.table.placements[slot.expert].index : slot.expert;
      for (int earlier = 0; earlier < index; ++earlier) counts &= slots[earlier].expert != slot.expert;
      if (counts) device_add(relay_.table.tally + slot.expert, 1U);
      WW_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const Route lead = leads()[i];
        const bool here = lead.rank == slot.route.rank;
        write_slot(relay_, lead.rank, relay_.relay_state().id_bytes[relay_.rails.index_of(lead.rank)],
                   static_cast<std::size_t>(lead.row) * shape().top_k + index, here ? shown : -1,
                   here ? slot.weight : 0);
        if (index == 0) *relay_.at<Source>(lead.rank, arrays().source, lead.row) = source;
      }
    });
  }

  WW_DEVICE void describe_to_experts(const Slot* slots, int inlet, Source source) const {
    for_each(Warp{}, shape().top_k, [&](int index) {
      const Slot slot = slots[index];
      if (slot.route.rank < 0 || slot.route.first != index) return;
      float weight = slot.weight;
      for (int later = index + 1; later < shape().top_k; ++later) {
        if (slots[later].expert == slot.expert) weight += slots[later].weight;
      }
      const Group place = place_of(inlet, slot);
      *relay_.at<Note>(slot.route.rank, arrays().notes, place.rows_before) = {
          place.first_row, place_of(inlet, slots[slot.route.lead]).first_row,
          static_cast<std::uint32_t>(source.rank * kMaxTokens + source.token), weight};
    });
  }

  WW_DEVICE void announce_rows(bool ok, int rows) const {
    if (!kByExpert && owns_table(relay_)) send_expert_tally<true>(relay_, epoch_, ok);
    Block{}.sync();
    if (ok) relay_.post_to_all<true>(relay_.control.rows_sent, epoch_);
    if (Block{}.rank() == 0) relay_.state().contents = arguments_.contents_with(ok ? rows : 0);
  }

  WW_DEVICE bool await_rows(bool counted) const {
    return relay_.await_all<true>(relay_.control.rows_sent, epoch_, operation(), counted,
                                  [](int, Post) { return true; });
  }

  WW_DEVICE bool await_verdicts() const {
    return !relay_.relay_state().awaits_verdicts || relay_.with_all_partners([&](int node, int partner) {
      if (node == relay_.own_node) return true;
      const Post post =
          relay_.await(*relay_.mine<Mailbox>(relay_.mail.verdicts_here, partner), partner, epoch_, operation(), false);
      if (!post.arrived || post.message == 0) return post.arrived;
      const Verdict verdict = *relay_.mine<Verdict>(relay_.mail.verdicts, partner);
      report_overflow(relay_, operation(), verdict.rank, verdict.need, verdict.room);
      return false;
    });
  }

  WW_DEVICE void receive(bool closes, int rows) {
    const TableHeader table = *relay_.table.header;
    if (closes && Warp{}.index() == 0) {
      const bool accumulates = relay_.state().replayed_tag == 0;
      if (!kByExpert) total_buffered_counts(relay_, table, accumulates);
      if (kByExpert && accumulates) add_to_totals(relay_, table);
    }
    if (arguments_.arranges)
      Arranger<kByExpert, RowPath::vector>(arguments_, shared_.arrivals, mover_).run(rows, table);
  }

  const DispatchArguments& arguments_;
  const Relay relay_;
  ForwardShared& shared_;
  const RoutingOffsets kept_;
  const RecordOffsets record_;
  const std::uint64_t epoch_;
  RowMover<> mover_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
