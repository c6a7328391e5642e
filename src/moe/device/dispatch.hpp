// The dispatch kernel. docs/architecture.md describes the protocol, and docs/memory-model.md why it is ordered.
#pragma once

#include "moe/device/expert_counts.hpp"
#include "moe/device/token_sender.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The message in a counts mailbox: a number of rows, and what peers must know of the sender's call.
struct CountMessage {
  static constexpr std::uint32_t kRows = (1U << 24) - 1;
  static constexpr std::uint32_t kWideIds = 1U << 24;
  // A rank with no tokens sets neither.
  static constexpr std::uint32_t kWeights = 1U << 25;
  static constexpr std::uint32_t kNoWeights = 1U << 26;
  static_assert(kMaxTokens <= kRows);
};

struct DispatchShared {
  Plan plan;
  SendLists lists;
  std::uint32_t received_rows;
};

template <RowPath kPath>
class Dispatch {
 public:
  WW_DEVICE Dispatch(const DispatchArguments& arguments, DispatchShared& shared)
      : arguments_(arguments),
        shared_(shared),
        workspace_(arguments.site),
        planner_(workspace_, shared.plan, ids(), arguments.tokens),
        parts_(Span::share_of(arguments.tokens * parts_per_token())),
        before_(workspace_.state().last_dispatch),
        local_experts_(workspace_.state().local_experts) {}

  WW_DEVICE void run() {
    // The flag loads while the ids do.
    const bool healthy = !workspace_.comm.failed();
    if (block_.index() == 0) clear_expert_tally(workspace_);
    clear_counts();
    bool ok = planner_.count_rows(parts_.begin / parts_per_token(), operation()) && block_.all(healthy);
    if (ok && block_.index() == 0) post_counts();
    ok = ok && await_counts();
    if (ok) {
      send_rows();
      blank_unused_rows();
    }
    const Block::Departure departure = block_.depart(&workspace_.state().blocks_finished, ok);
    if (!departure.last) return;

    if (departure.all_ok) announce_rows();
    ok = departure.all_ok && await_rows();
    if (!ok) {
      leave_empty();
    } else if (Warp{}.index() == 0) {
      total_expert_counts(workspace_, local_experts_);
    }
    if (block_.rank() == 0) record_round(ok ? static_cast<std::int32_t>(shared_.received_rows) : 0);
  }

 private:
  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const Layout& layout() const { return workspace_.layout; }
  WW_DEVICE Ids ids() const { return {arguments_.ids, arguments_.id_bytes}; }
  WW_DEVICE std::uint64_t epoch() const { return before_.epoch + 1; }
  WW_DEVICE Operation operation() const { return {"dispatch", epoch()}; }
  WW_DEVICE int parts_per_token() const { return arguments_.cut.parts; }

  WW_DEVICE std::uint32_t replayed_tag() const { return arguments_.replayed != nullptr ? arguments_.replayed->tag : 0; }

  WW_DEVICE std::uint32_t call_flags() const {
    const std::uint32_t weights = arguments_.weights != nullptr ? CountMessage::kWeights : CountMessage::kNoWeights;
    return (arguments_.received_id_bytes == 8 ? CountMessage::kWideIds : 0) | (arguments_.tokens > 0 ? weights : 0);
  }

  WW_DEVICE void clear_counts() {
    for_each(block_, shape().ranks, [&](int rank) { shared_.plan.first_row[rank] = 0; });
    if (block_.rank() == 0) shared_.received_rows = 0;
  }

  /// Tells every rank how many rows go to each. The stream has finished with the last dispatch's rows by now, so this
  /// is also the credit to overwrite them. To this rank's other blocks it says that the tally has been cleared.
  WW_DEVICE void post_counts() const {
    const int ranks = shape().ranks;
    for_each(block_, ranks * ranks, [&](int i) {
      const int destination = i % ranks;
      workspace_.at<Mailbox>(i / ranks, layout().control.counts, workspace_.comm.rank() * ranks + destination)
          ->post(epoch(), shared_.plan.rows[destination] | call_flags());
    });
  }

  /// Lower ranks' rows come first on each destination, which makes the rows dense and their order fixed.
  WW_DEVICE bool await_counts() {
    const int ranks = shape().ranks;
    const int me = workspace_.comm.rank();
    bool ok = true;
    for_each(block_, ranks * ranks, [&](int i) {
      const int source = i / ranks;
      const int destination = i % ranks;
      if (!ok || (source >= me && destination != me)) return;
      const Post post = workspace_.comm.wait_post(*workspace_.mine<Mailbox>(layout().control.counts, i), source,
                                                  epoch(), operation());
      ok = post.arrived && agrees_on_weights(source, post.message);
      const std::uint32_t rows = post.message & CountMessage::kRows;
      if (source < me) shared_add(&shared_.plan.first_row[destination], rows);
      if (destination == me) {
        shared_add(&shared_.received_rows, rows);
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it supposes that `source` can be negative.
        shared_.lists.id_bytes[source] = (post.message & CountMessage::kWideIds) != 0 ? 8 : 4;
      }
    });
    return block_.all(ok);
  }

  WW_DEVICE bool agrees_on_weights(int source, std::uint32_t message) const {
    constexpr std::uint32_t kBoth = CountMessage::kWeights | CountMessage::kNoWeights;
    if (((message | call_flags()) & kBoth) != kBoth) return true;
    const int me = workspace_.comm.rank();
    const bool mine = arguments_.weights != nullptr;
    workspace_.comm.fail(operation(), "the ranks disagree: rank {} passed weights, and rank {} did not",
                         mine ? me : source, mine ? source : me);
    return false;
  }

  WW_DEVICE void send_rows() {
    const Warp warp;
    TokenSender<kPath> sender(workspace_, arguments_, shared_.lists);
    const int tile_parts = kTileTokens * parts_per_token();
    WW_NO_UNROLL
    for (int begin = parts_.begin; begin < parts_.end;) {
      const int tile = begin / tile_parts;
      const int end = lesser(parts_.end, (tile + 1) * tile_parts);
      planner_.visit(tile, begin == parts_.begin, operation());
      WW_NO_UNROLL
      for (int part = begin + warp.index(); part < end; part += warp.count()) {
        const int token = part / parts_per_token();
        sender.send(token, part - token * parts_per_token(), planner_.routes_of(token, sender.routes()));
      }
      begin = end;
    }
    sender.finish();
  }

  WW_DEVICE void announce_rows() const {
    send_expert_tally(workspace_);
    block_.sync();
    workspace_.post_to_all(layout().control.rows_sent, epoch(), replayed_tag());
  }

  WW_DEVICE bool await_rows() const {
    return workspace_.await_all(layout().control.rows_sent, epoch(), operation(), [&](int source, Post post) {
      if (post.message == replayed_tag()) return true;
      workspace_.comm.fail(operation(), "the ranks disagree: rank {} and this rank did not pass the same saved routing",
                           source);
      return false;
    });
  }

  /// Only rows that the last dispatch used can need it, so a small batch does not pay for a large capacity.
  WW_DEVICE void blank_unused_rows() const {
    const int dirty = before_.id_bytes == arguments_.received_id_bytes ? before_.rows : shape().capacity;
    const auto used = static_cast<int>(shared_.received_rows);
    if (dirty <= used) return;
    const Span rows = Span::share_of(dirty - used);
    blank_rows({used + rows.begin, used + rows.end});
  }

  WW_DEVICE void blank_rows(Span rows) const {
    const auto top_k = static_cast<std::size_t>(shape().top_k);
    WW_NO_UNROLL
    for (std::size_t slot = rows.begin * top_k + block_.rank(); slot < rows.end * top_k; slot += block_.size()) {
      write_slot(workspace_, workspace_.comm.rank(), arguments_.received_id_bytes, slot, -1, 0);
    }
  }

  /// After a failure, what follows in the stream finds nothing to do.
  WW_DEVICE void leave_empty() const {
    blank_rows({0, shape().capacity});
    for_each(block_, local_experts_ + 1, [&](int i) {
      if (i < local_experts_) *workspace_.mine<std::int32_t>(layout().expert_counts, i) = 0;
      *workspace_.mine<std::int32_t>(layout().expert_offsets, i) = 0;
    });
  }

  WW_DEVICE void record_round(std::int32_t rows) const {
    workspace_.state().last_dispatch = LastDispatch{epoch(), rows, arguments_.received_id_bytes};
    const std::uint32_t new_tag = (static_cast<std::uint32_t>(epoch()) + arguments_.exchange_number) * 2 + 1;
    const std::uint32_t tag = arguments_.replayed != nullptr ? replayed_tag() : new_tag;
    *workspace_.mine<RoutingHeader>(layout().routing) = RoutingHeader{arguments_.serial, tag, rows};
  }

  const DispatchArguments& arguments_;
  DispatchShared& shared_;
  const Block block_{};
  const Workspace workspace_;
  Planner planner_;
  const Span parts_;  ///< This block's share of all tokens' parts.
  const LastDispatch before_;
  const int local_experts_;
};

template <RowPath kPath>
WW_DEVICE void dispatch_rows(const DispatchArguments& arguments) {
  WW_SHARED DispatchShared shared;
  Dispatch<kPath>(arguments, shared).run();
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
