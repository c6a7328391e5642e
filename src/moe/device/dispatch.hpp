// The dispatch kernel. docs/architecture.md describes the protocol, and docs/memory-model.md why it is ordered.
#pragma once

#include "moe/device/announcements.hpp"
#include "moe/device/arranger.hpp"
#include "moe/device/batch_sender.hpp"
#include "moe/device/counts.hpp"
#include "moe/device/expert_counts.hpp"
#include "moe/device/prefetch.hpp"
#include "moe/device/round.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

template <bool kByExpert>
struct DispatchShared {
  union {
    Plan<kByExpert> plan;
    Arrivals arrivals;
  };
  union {
    SendLists lists;
    RunningSums expert_sums;
  };
  PeerTerms peers;
  Totals totals;
  // The same for all threads, which have few registers.
  TableHeader table;
  std::uint64_t epoch;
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
        workspace_(arguments.site, kKind.lean),
        table_(shared.table),
        planner_(arguments, workspace_, shared.plan),
        mover_(arguments.staging_bytes) {}

  WW_DEVICE void run() {
    if (arguments_.halves.send) prepare();
    // All that a receive half waits for is running or done, as the counts have come. But the next kernel's blocks can
    // take the SMs of a peer on the same GPU that has rows to arrange, which costs more than it gains.
    if (!arguments_.halves.send && !arranges()) let_next_kernel_start();
    await_previous_kernel();
    Progress progress = arguments_.halves.send ? send() : resume();
    if (arguments_.halves.receive && (progress.closes || arranges())) {
      progress.ok = progress.ok && await_rows(progress.closes);
      if (progress.ok) receive(progress);
    }
    if (progress.closes && !progress.ok) leave_empty(arguments_, kByExpert);
  }

 private:
  using Sender = BatchSender<kKind>;

  struct Progress {
    bool ok;
    bool closes;  ///< One block does what is left, once all have read the state.
    int rows;     ///< In use on this rank.
  };

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const BufferOffsets& arrays() const { return workspace_.arrays; }
  WW_DEVICE Operation operation() const { return {"dispatch", shared_.epoch}; }
  WW_DEVICE RoutingHeader& header() const { return *workspace_.mine<RoutingHeader>(arrays().routing); }

  WW_DEVICE Counts<kByExpert> counts() const {
    return {arguments_, workspace_, shared_.plan, shared_.totals, operation()};
  }
  WW_DEVICE Terms terms() const { return {arguments_, workspace_, table_.placement, operation()}; }
  WW_DEVICE int rows_in_use() const {
    return kByExpert ? shared_.totals.count : static_cast<int>(shared_.totals.need[workspace_.comm.rank()]);
  }
  WW_DEVICE bool blocks_speak() const { return kKind.lean || (!kByExpert && arguments_.tallied != 0); }
  WW_DEVICE bool arranges() const { return !kKind.lean && arguments_.arranges; }

  WW_DEVICE Announcements announcements() const { return {workspace_, workspace_.control.rows_sent, shared_.epoch}; }

  /// All that need not wait for the kernel before.
  WW_DEVICE void prepare() {
    prefetch_routing(arguments_, workspace_);
    counts().prepare();
    planner_.prepare();
    block_.sync();
  }

  WW_DEVICE Progress send() {
    const bool planned = planner_.count_rows(Warp{}.index() != 0 || read_state());
    post_counts(planned);
    prefetch_rows(arguments_);
    Sender sender(arguments_, workspace_, planner_, shared_.lists, mover_);
    if (planned) sender.look_ahead();
    if (blocks_speak() && block_.rank() == block_.size() / 2)
      shared_.closes = Thread{}.depart_from_reads(&workspace_.state().blocks_finished);
    const bool ok = await_counts(planned);
    if (ok) send_rows(sender);
    return announce_rows(ok);
  }

  WW_DEVICE void send_rows(Sender& sender) {
    let_next_kernel_start();
    if (blocks_speak()) send_tallied();
    sender.send(table_, shared_.peers, shared_.totals);
    if (!kByExpert) blank_unused_ids(arguments_, shared_.dirty_rows, rows_in_use());
    if (block_.index() + 1 != block_.count()) return;
    announcements().post_for_the_silent(blocks_speak() ? block_.count() : 1, shared_.replayed_tag);
    if (kByExpert) close_groups(workspace_, table_, shared_.totals);
    if (!kByExpert && block_.rank() + 1 == block_.size()) show_one_group(workspace_, rows_in_use());
  }

  /// The first warp does it for all. False if the call may not start.
  WW_DEVICE bool read_state() const {
    const State& state = workspace_.state();
    const Operation call{"dispatch", state.dispatch_epoch + 1};
    const TableHeader table = *workspace_.table.header;
    const std::uint64_t pending = state.pending;
    const bool healthy = !workspace_.comm.failed();
    const std::uint32_t replayed_tag = arguments_.replayed != nullptr ? arguments_.replayed->tag : 0;
    const int dirty_rows = kByExpert ? 0 : rows_with_ids(arguments_, workspace_);
    if (block_.rank() == 0) {
      shared_.table = table;
      shared_.epoch = call.call;
      shared_.replayed_tag = replayed_tag;
      shared_.dirty_rows = dirty_rows;
    }
    return healthy && is_in_turn(workspace_, call, pending, 0) && may_use_window(workspace_, call) &&
           replay_fits(arguments_, table, call);
  }

  WW_DEVICE void post_counts(bool planned) const {
    const bool posts = planned && block_.index() == (arguments_.posts_last ? block_.count() - 1 : 0);
    if (posts) terms().post();
    block_.sync();
    if (posts) counts().post();
    if (posts && kByExpert) block_.sync();
  }

  WW_DEVICE bool await_counts(bool planned) const {
    return block_.all(planned && counts().await(terms().await(shared_.peers))) && counts().fit(shared_.peers);
  }

  WW_DEVICE void send_tallied() const {
    const int first = block_.index() * arguments_.tallied;
    for_each_from_last(
        shape().experts > first ? lesser(arguments_.tallied, shape().experts - first) : 0, 0,
        [&](int i) { send_expert_count(workspace_, shared_.epoch, first + i, shared_.plan.rows[shape().bins + i]); });
  }

  WW_DEVICE Progress announce_rows(bool ok) const {
    bool closes = true;
    if (blocks_speak()) {
      closes = shared_.closes;
    } else {
      const Block::Departure departure = block_.depart(&workspace_.state().blocks_finished, ok);
      if (!departure.last) return {ok, false, ok ? rows_in_use() : 0};
      ok = departure.all_ok;
      if (!kByExpert && owns_table(workspace_)) send_expert_tally(workspace_, shared_.epoch, ok);
    }
    if (!kByExpert) block_.sync();
    if (ok) announcements().post(blocks_speak() ? block_.index() : 0, shared_.replayed_tag);
    const Progress progress{ok, closes, ok ? rows_in_use() : 0};
    // The first warp is busy with that.
    if (!closes || Warp{}.index() + 1 != Warp{}.count()) return progress;
    if (Warp{}.rank() == 0) record_round(progress);
    Warp{}.sync();
    if (!kByExpert && ok) counts().show_source_offsets();
    if (kByExpert && ok && shared_.replayed_tag == 0) add_to_totals(workspace_, table_);
    return progress;
  }

  WW_DEVICE void record_round(const Progress& progress) const {
    claim_window(workspace_);
    State& state = workspace_.state();
    state.dispatch_epoch = shared_.epoch;
    state.pending = arguments_.halves.receive ? 0 : arguments_.serial;
    state.contents = arguments_.contents_with(progress.ok ? progress.rows : 0);
    state.replayed_tag = shared_.replayed_tag;
    if (!progress.ok) return;
    const int extent = kByExpert ? shared_.totals.extent : progress.rows;
    header() = header_of<kByExpert>(arguments_, table_, shared_.epoch, shared_.replayed_tag, progress.rows, extent);
  }

  /// Only block 0 looks at `pending`, since it clears it.
  WW_DEVICE Progress resume() const {
    State& state = workspace_.state();
    const bool closes = block_.index() == 0;
    const Contents contents = state.contents;
    const std::uint64_t pending = closes ? state.pending : contents.serial;
    const Operation call{"dispatch", state.dispatch_epoch};
    if (block_.rank() + 1 == block_.size()) {
      shared_.table = *workspace_.table.header;
      shared_.epoch = call.call;
      shared_.replayed_tag = state.replayed_tag;
    }
    const bool ok = block_.all(!workspace_.comm.failed() && is_in_turn(workspace_, call, pending, arguments_.serial));
    if (ok && closes && block_.rank() == 0) state.pending = 0;
    return {ok, closes, contents.rows};
  }

  WW_DEVICE bool await_rows(bool closes) const {
    bool ok = true;
    // The first warps watch for the rows, and the last may still be busy with the send half.
    if (closes && !kByExpert && posts_tallies(shape())) {
      ok = total_posted_counts(workspace_, table_, shared_.replayed_tag == 0, operation(), Warp{}.count() * 3 / 4,
                               shared_.expert_sums);
    }
    return announcements().template await<kByExpert ? 1 : kSpeakers>(
        ok, operation(), closes, [&](int source, Post post) {
          return is_same_replay(workspace_.comm, operation(), source, post.message, shared_.replayed_tag);
        });
  }

  WW_DEVICE void close_tallies() const {
    refresh_tally_mailboxes(workspace_, shared_.epoch);
    if (kByExpert) return;
    if (!posts_tallies(shape())) return total_buffered_counts(workspace_, table_, shared_.replayed_tag == 0);
    show_offsets(workspace_, table_, [&](int expert) { return shared_.expert_sums[expert]; });
  }

  WW_DEVICE void receive(const Progress& progress) {
    if (progress.closes && Warp{}.index() == 0) close_tallies();
    if (!arranges()) return;
    if (kKind.path != RowPath::bulk) let_next_kernel_start();
    Arranger<kByExpert, kKind.path>(arguments_, shared_.arrivals, mover_).run(progress.rows, table_);
  }

  const DispatchArguments& arguments_;
  DispatchShared<kByExpert>& shared_;
  const Block block_{};
  const Workspace workspace_;
  const TableHeader& table_;
  Planner<kKind> planner_;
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
