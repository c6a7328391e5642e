// The dispatch kernel. docs/architecture.md describes the protocol, and docs/memory-model.md why it is ordered.
#pragma once

#include "moe/device/announcements.hpp"
#include "moe/device/arranger.hpp"
#include "moe/device/counts.hpp"
#include "moe/device/expert_counts.hpp"
#include "moe/device/prefetch.hpp"
#include "moe/device/round.hpp"
#include "moe/device/token_sender.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// The choices that are made before a kernel is compiled, as each would cost the others registers.
struct DispatchKind {
  bool by_expert;
  RowPath path;
  bool quantizes;
};

template <bool kByExpert>
struct DispatchShared {
  union {
    Plan<kByExpert> plan;
    Arrivals arrivals;
  };
  SendLists lists;
  PeerTerms peers;
  Totals totals;
  // The same for all threads, which have few registers.
  TableHeader table;
  Span own_tokens;
  int dirty_rows;
  std::uint32_t replayed_tag;
  bool closes;
};

template <DispatchKind kKind>
class Dispatch {
 public:
  static constexpr bool kByExpert = kKind.by_expert;

  WW_DEVICE Dispatch(const DispatchArguments& arguments, DispatchShared<kByExpert>& shared)
      : arguments_(arguments),
        shared_(shared),
        workspace_(arguments.site),
        table_(shared.table),
        planner_(arguments, workspace_, shared.plan),
        turns_(arguments.cut, arguments.deal, arguments.tokens),
        mover_(arguments.staging_bytes) {}

  WW_DEVICE void run() {
    prepare();
    await_previous_kernel();
    epoch_ = workspace_.state().dispatch_epoch + (arguments_.halves.send ? 1 : 0);
    Progress progress = arguments_.halves.send ? send() : resume();
    if (arguments_.halves.receive && (progress.closes || arguments_.arranges)) {
      progress.ok = progress.ok && await_rows(progress);
      if (progress.ok) receive(progress);
    }
    if (progress.closes && !progress.ok) leave_empty(arguments_, kByExpert);
  }

 private:
  struct Progress {
    bool ok;
    bool closes;  ///< One block does what is left, once all have read the state.
    int rows;     ///< In use on this rank.
  };

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const BufferOffsets& arrays() const { return workspace_.arrays; }
  WW_DEVICE Operation operation() const { return {"dispatch", epoch_}; }
  WW_DEVICE RoutingHeader& header() const { return *workspace_.mine<RoutingHeader>(arrays().routing); }

  WW_DEVICE Counts<kByExpert> counts() const {
    return {arguments_, workspace_, shared_.plan, shared_.totals, operation()};
  }
  WW_DEVICE int rows_in_use() const {
    return kByExpert ? shared_.totals.count : static_cast<int>(shared_.totals.need[workspace_.comm.rank()]);
  }
  WW_DEVICE bool blocks_speak() const { return !kByExpert && arguments_.tallied != 0; }

  /// All that need not wait for the kernel before.
  WW_DEVICE void prepare() {
    if (arguments_.halves.send) {
      prefetch_inputs(arguments_, workspace_, turns_);
      planner_.prepare();
      counts().prepare();
    }
    if (block_.rank() + 1 == block_.size()) {
      shared_.table = *workspace_.table.header;
      shared_.own_tokens = turns_.rows_of_block();
    }
    block_.sync();
  }

  WW_DEVICE Progress send() {
    // These load while the ids do.
    const bool healthy = !workspace_.comm.failed();
    const std::uint64_t pending = workspace_.state().pending;
    if (block_.rank() + 1 == block_.size()) {
      shared_.replayed_tag = arguments_.replayed != nullptr ? arguments_.replayed->tag : 0;
      if (!kByExpert) shared_.dirty_rows = rows_with_ids(arguments_, workspace_);
    }
    bool ok = planner_.count_rows(shared_.own_tokens.begin, operation()) &&
              block_.all(healthy && is_in_turn(workspace_, operation(), pending, 0) &&
                         may_use_window(workspace_, operation()) && replay_fits(arguments_, table_, operation()));
    ok = exchange_counts(ok);
    if (ok) {
      let_next_kernel_start();
      send_rows();
      if (blocks_speak()) send_tallied();
      if (!kByExpert) blank_unused_ids(arguments_, shared_.dirty_rows, rows_in_use());
    }
    return announce_rows({ok, false, ok ? rows_in_use() : 0});
  }

  /// The last block posts. Once its counts have come, all of a peer's blocks have their SMs, and the next kernel cannot
  /// take one that a peer on the same GPU needs for this call.
  WW_DEVICE bool exchange_counts(bool ok) const {
    const Terms terms(arguments_, workspace_, table_.placement, operation());
    if (ok && block_.index() + 1 == block_.count()) {
      counts().post();
      terms.post();
      if (kByExpert) block_.sync();
    }
    // The first threads and the last have mailboxes to watch.
    if (blocks_speak() && block_.rank() == block_.size() / 2)
      shared_.closes = Thread{}.depart(&workspace_.state().blocks_finished);
    if (!block_.all(ok && counts().await(terms.await(shared_.peers))) || !counts().fit(shared_.peers)) return false;
    if (block_.index() != 0) return true;
    if (kByExpert) close_groups(workspace_, table_, shared_.totals);
    if (!kByExpert && block_.rank() == 0) show_one_group(workspace_, rows_in_use());
    return true;
  }

  WW_DEVICE void send_rows() {
    TokenSender<kByExpert, kKind.path> sender(arguments_, workspace_, shared_.lists, mover_);
    mover_.begin();
    WW_NO_UNROLL
    for (int token = shared_.own_tokens.begin; token < shared_.own_tokens.end;) {
      token = planner_.visit(token, token == shared_.own_tokens.begin, operation());
      WW_NO_UNROLL
      for (; turns_.has_one() && turns_.row() < token; turns_.next()) {
        send_part(sender, turns_.row(), turns_.part(), planner_.routes_of(turns_.row(), sender.routes()));
        Warp{}.sync();
      }
    }
    mover_.finish();
  }

  /// After the pieces of its row, a token has one or two parts for its side bytes and its description.
  WW_DEVICE void send_part(TokenSender<kByExpert, kKind.path>& sender, int token, int part, int route_count) const {
    const Cut& cut = arguments_.cut;
    const bool goes = sender.take(token, route_count);
    if (goes && part < cut.pieces) {
      if constexpr (kKind.quantizes) {
        sender.quantize_piece(part);
      } else {
        sender.copy_piece(part);
      }
    }
    if (goes && part == cut.pieces) sender.copy_side_bytes();
    if (part + 1 != cut.parts) return;
    if constexpr (kByExpert) {
      describe_to_experts(arguments_, shared_.plan, token, sender.routes());
    } else {
      describe_to_ranks(arguments_, workspace_, shared_.plan, shared_.peers, token, sender.routes(), route_count);
      if (!blocks_speak()) tally_experts(arguments_, token);
    }
    sender.count_rows();
  }

  /// From the block's last thread down, as the last warps are the likeliest to have had no part.
  WW_DEVICE void send_tallied() const {
    const int first = block_.index() * arguments_.tallied;
    WW_NO_UNROLL
    for (int i = block_.size() - 1 - block_.rank(); i < lesser(arguments_.tallied, shape().experts - first);
         i += block_.size()) {
      send_expert_count(workspace_, first + i, shared_.plan.rows[shape().bins + i]);
    }
  }

  WW_DEVICE Progress announce_rows(Progress progress) const {
    if (blocks_speak()) {
      progress.closes = shared_.closes;
    } else {
      const Block::Departure departure = block_.depart(&workspace_.state().blocks_finished, progress.ok);
      if (!departure.last) return progress;
      progress.closes = true;
      progress.ok = departure.all_ok;
      if (!kByExpert && owns_table(workspace_)) send_expert_tally(workspace_, progress.ok);
    }
    if (!kByExpert) block_.sync();
    if (progress.ok) {
      Announcements(workspace_, operation(), shared_.replayed_tag)
          .post(blocks_speak() ? block_.index() : 0, blocks_speak() ? block_.count() : 1);
    }
    // The first warp is busy with that.
    if (!progress.closes || Warp{}.index() + 1 != Warp{}.count()) return progress;
    if (Warp{}.rank() == 0) record_round(progress);
    if (!kByExpert && progress.ok) counts().show_source_offsets();
    if (kByExpert && progress.ok && shared_.replayed_tag == 0) add_to_totals(workspace_, table_);
    return progress;
  }

  WW_DEVICE void record_round(const Progress& progress) const {
    claim_window(workspace_);
    State& state = workspace_.state();
    state.dispatch_epoch = epoch_;
    state.pending = arguments_.halves.receive ? 0 : arguments_.serial;
    state.contents = {arguments_.serial, progress.ok ? progress.rows : 0, arguments_.received_id_bytes};
    state.replayed_tag = shared_.replayed_tag;
    if (!progress.ok) return;
    const int extent = kByExpert ? shared_.totals.extent : progress.rows;
    header() = header_of<kByExpert>(arguments_, table_, epoch_, shared_.replayed_tag, progress.rows, extent);
  }

  /// Only block 0 looks at `pending`, since it clears it.
  WW_DEVICE Progress resume() const {
    State& state = workspace_.state();
    const bool closes = block_.index() == 0;
    const Contents contents = state.contents;
    const std::uint64_t pending = closes ? state.pending : contents.serial;
    if (block_.rank() == 0) shared_.replayed_tag = state.replayed_tag;
    const bool ok =
        block_.all(!workspace_.comm.failed() && is_in_turn(workspace_, operation(), pending, arguments_.serial));
    if (ok && closes && block_.rank() == 0) state.pending = 0;
    return {ok, closes, contents.rows};
  }

  WW_DEVICE bool await_rows(const Progress& progress) const {
    return Announcements(workspace_, operation(), shared_.replayed_tag)
        .template await<kByExpert ? 1 : most_speakers(kWarpSize)>(progress.closes);
  }

  WW_DEVICE void receive(const Progress& progress) {
    // On a shared GPU the next kernel's blocks can take the SMs of a peer whose receive half has yet to start, which
    // costs a large batch more than it gains.
    if (kKind.path != RowPath::bulk) let_next_kernel_start();
    if (!kByExpert && progress.closes && Warp{}.index() == 0)
      total_expert_counts(workspace_, table_, shape().ranks, shared_.replayed_tag == 0);
    if (arguments_.arranges)
      Arranger<kByExpert, kKind.path>(arguments_, shared_.arrivals, mover_).run(progress.rows, table_);
  }

  const DispatchArguments& arguments_;
  DispatchShared<kByExpert>& shared_;
  const Block block_{};
  const Workspace workspace_;
  const TableHeader& table_;
  Planner<kByExpert> planner_;
  Turns turns_;
  std::uint64_t epoch_ = 0;
  RowMover<kKind.path> mover_;
};

template <DispatchKind kKind>
WW_DEVICE void dispatch_rows(const DispatchArguments& arguments) {
  WW_SHARED DispatchShared<kKind.by_expert> shared;
  prefetch_states(arguments.site);
  Dispatch<kKind>(arguments, shared).run();
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
