// What a partner answers in a combine across nodes, and what a token's own rank makes of the answers.
#pragma once

#include "moe/device/relay/relayed_combine.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct AnswerLists {
  SumLists terms;
  std::int16_t keys[kMaxWarps][kMaxTopK];
};

/// An answer is the sum of a node's rows, in the format in which they are shown. The answers are added by rising node.
template <class T, bool kPacked>
class NodeSums : public RowSums<T, RowPath::vector, kPacked> {
 public:
  static constexpr bool kCounted = true;

  WW_DEVICE NodeSums(const CombineArguments& arguments, AnswerLists& lists)
      : RowSums<T, RowPath::vector, kPacked>(arguments, Workspace(arguments.site), lists.terms),
        call_(arguments),
        lists_(lists) {}

  WW_DEVICE std::size_t answer_bytes() const { return this->shown_bytes(); }
  WW_DEVICE int pieces() const { return call_.cut.pieces; }

  /// The rows are added as within one node: by rising rank in layout "tokens", and else by slot.
  WW_DEVICE void answer(const Relay& relay, const ClientToken& token, int piece, std::byte* to,
                        RowMover<>& mover) const {
    const Shape& shape = relay.shape;
    const RoutingOffsets kept(shape, call_.tokens);
    const RowPart part = part_of(piece);
    const int count = list_in_order(
        [&](int slot) {
          const Route route = token.slots[slot].route;
          if (route.rank < 0 || (route.first != slot && !token.weighted)) return -1;
          return shape.by_expert() ? slot : int{route.rank};
        },
        [&](int index, int place) {
          const Slot slot = token.slots[index];
          const int row = relay.place_of(call_.routing, kept, token.inlet, slot).first_row;
          terms()[place] = relay.at<std::byte>(slot.route.rank, this->shown() + start_of(part), row * answer_bytes());
          factors()[place] = slot.weight;
          if (relay.table.counters != nullptr && piece == 0)
            device_add(&relay.table.counters[slot.route.rank].combine_rows, std::uint64_t{1});
        });
    std::byte* sum = kPacked ? relay.mine<std::byte>(relay.staging.wide_sums(token.inlet),
                                                     std::size_t{shape.result_bytes} * token.seat)
                             : to;
    add_up(count, count, token.weighted, part, sum, mover);
    if constexpr (kPacked) {
      quantize_row<T>(shape.combine_quantize, sum, part, &to, 1, [&](int) { return to + shape.packed_scales; });
    }
  }

  WW_DEVICE void finish(const Relay& relay, const HomeToken& token, int piece, RowMover<>& mover) const {
    const RowPart part = part_of(piece);
    const auto node_of = [&](int slot) {
      return token.routes[slot].rank < 0 ? -1 : relay.rails.node_of(token.routes[slot].rank);
    };
    const int count = list_in_order(node_of, [&](int slot, int place) {
      terms()[place] = relay.mine<std::byte>(relay.staging.answer_from(node_of(slot)) + start_of(part),
                                             token.seats[slot] * answer_bytes());
    });
    const std::size_t offset = std::size_t{relay.shape.result_bytes} * token.index;
    for_each(Warp{}, call_.bias_count, [&](int i) {
      terms()[count + i] = (i == 0 ? call_.biases[0] : call_.biases[1]) + offset + start_of(part);
    });
    add_up(count, count + call_.bias_count, false, part, call_.out + offset, mover);
  }

 private:
  WW_DEVICE const std::byte** terms() const { return lists_.terms.rows[Warp{}.index()]; }
  WW_DEVICE float* factors() const { return lists_.terms.weights[Warp{}.index()]; }

  WW_DEVICE RowPart part_of(int piece) const {
    const std::uint32_t first = piece * call_.cut.piece_size;
    return {this->row_size(), first, lesser(call_.cut.piece_size, this->row_size() - first)};
  }
  /// Quantised terms are passed as whole rows.
  WW_DEVICE static std::uint32_t start_of(RowPart part) { return kPacked ? 0 : part.first; }

  /// Calls `list(slot, place)` for the first slot with each key of 0 or more, by rising key, and returns their number.
  template <class KeyOf, class List>
  WW_DEVICE int list_in_order(KeyOf key_of, List list) const {
    const Warp warp;
    const int top_k = call_.site.shape.top_k;
    std::int16_t* keys = lists_.keys[warp.index()];
    for_each(warp, top_k, [&](int slot) { keys[slot] = static_cast<std::int16_t>(key_of(slot)); });
    warp.sync();
    std::uint32_t firsts = 0;
    for_each(warp, top_k, [&](int slot) {
      bool first = keys[slot] >= 0;
      for (int earlier = 0; earlier < slot; ++earlier) first &= keys[earlier] != keys[slot];
      firsts |= first ? 1U << slot : 0;
    });
    // No two lanes have the same bit, so their sum has them all.
    firsts = warp.shuffle(warp.running_sum(firsts), kWarpSize - 1);
    for_each(warp, top_k, [&](int slot) {
      int place = 0;
      for (int other = 0; other < top_k; ++other)
        place += (firsts >> other & 1) != 0 && keys[other] < keys[slot] ? 1 : 0;
      if ((firsts >> slot & 1) != 0) list(slot, place);
    });
    return popcount(firsts);
  }

  WW_DEVICE void add_up(int shown, int count, bool weighted, RowPart part, std::byte* row, RowMover<>& mover) const {
    const float* weights = weighted ? factors() : nullptr;
    Warp{}.sync();
    if constexpr (kPacked) {
      sum_fp8_rows<T>({terms(), weights, shown, count, call_.site.shape.packed_scales}, part, row);
    } else {
      mover.sum<T>(terms(), count, row + part.first, part.count, weights);
    }
    Warp{}.sync();
  }

  const CombineArguments& call_;
  AnswerLists& lists_;
};

/// An answer has a value for each slot, and each slot takes that of its own node.
class NodeValues : public SlotValues {
 public:
  static constexpr bool kCounted = false;

  WW_DEVICE explicit NodeValues(const CombineArguments& arguments) : SlotValues(arguments), call_(arguments) {}

  WW_DEVICE std::size_t answer_bytes() const { return call_.site.shape.top_k * sizeof(float); }
  WW_DEVICE static int pieces() { return 1; }

  WW_DEVICE void answer(const Relay& relay, const ClientToken& token, int /*piece*/, std::byte* to,
                        RowMover<>& /*mover*/) const {
    const Shape& shape = relay.shape;
    for_each(Warp{}, shape.top_k, [&](int index) {
      const Slot slot = token.slots[index];
      if (slot.route.rank < 0) return;
      const std::size_t row =
          relay.place_of(call_.routing, {shape, static_cast<std::size_t>(call_.tokens)}, token.inlet, slot).first_row;
      reinterpret_cast<float*>(to)[index] = *relay.at<float>(slot.route.rank, relay.arrays.weight_results,
                                                             shape.by_expert() ? row : row * shape.top_k + index);
    });
  }

  WW_DEVICE void finish(const Relay& relay, const HomeToken& token, int /*piece*/, RowMover<>& /*mover*/) const {
    const auto top_k = static_cast<std::size_t>(relay.shape.top_k);
    for_each(Warp{}, relay.shape.top_k, [&](int slot) {
      const int rank = token.routes[slot].rank;
      reinterpret_cast<float*>(call_.out)[token.index * top_k + slot] =
          rank < 0 ? 0
                   : *relay.mine<float>(relay.staging.answer_from(relay.rails.node_of(rank)),
                                        token.seats[slot] * top_k + slot);
    });
  }

 private:
  const CombineArguments& call_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
