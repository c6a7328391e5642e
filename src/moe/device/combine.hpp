// The handshakes of a combine. Each rank shows its results in its buffer, and the tokens' own ranks fetch them.
#pragma once

#include "moe/device/announcements.hpp"
#include "moe/device/routing.hpp"
#include "moe/device/sharing.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

WW_DEVICE bool is_same_combine(const DeviceComm& comm, Operation operation, int source, std::uint32_t their_tag,
                               std::uint32_t own_tag) {
  if (their_tag == own_tag) return true;
  comm.fail(operation,
            "the ranks disagree: rank {} passed the routing of another dispatch, used another exchange, or made the "
            "other kind of combine",
            source);
  return false;
}

/// A Kind is what differs between combines:
///   kOperation   its name
///   kTagFlip     makes the kinds' tags differ
///   stages()     whether `y` must be brought to where peers read it
///   stage(header, mover)  does that, in all warps
///   prepare()    does what it can while the peers are waited for
///   gather(mover)         reads the peers' rows
///   kSpans       whether the exchange spans nodes. If so it also has:
///   request(tag)          tells the partners what this rank wants summed
///   await_requests(tag)   waits for the same from the clients
/// With a lean workspace it is only for calls that stage nothing and keep no input, and lacks the code for those.
template <class Kind, RowPath kPath>
class Combine {
 public:
  WW_DEVICE Combine(const CombineArguments& arguments, const Workspace& workspace, Kind kind)
      : arguments_(arguments),
        kind_(kind),
        workspace_(workspace),
        header_(*reinterpret_cast<const RoutingHeader*>(arguments.routing)),
        pending_(workspace_.state().pending),
        live_serial_(workspace_.state().contents.serial),
        epoch_(workspace_.state().combine_epoch + 1),
        failed_(workspace_.comm.failed()),
        mover_(arguments.staging_bytes) {}

  WW_DEVICE void run() {
    const Halves halves = arguments_.halves;
    bool ok = block_.all(may_start());
    if constexpr (kSpans) ok = ok && (!halves.send || kind_.request(tag()));
    ok = ok && (!halves.send || send());
    if (ok && halves.receive) {
      kind_.prepare();
      ok = await_results();
      if constexpr (kSpans) ok = ok && kind_.await_requests(tag());
    }
    // On a shared GPU the next kernel's blocks can take the SMs of a peer whose receive half has yet to start, which
    // costs a large batch more than it gains. The ranks of a pretended node may not even have sent yet.
    if (!kSpans && (halves.send || kPath != RowPath::bulk)) let_next_kernel_start();
    const bool speaks = !kSpans && halves.receive && block_.count() <= kSpeakers;
    if (speaks) prepare_to_speak();
    if (ok && halves.receive) {
      mover_.begin();
      kind_.gather(mover_);
      mover_.finish();
    }
    speaks ? speak() : depart();
  }

 private:
  static constexpr bool kSpans = Kind::kSpans;

  WW_DEVICE Operation operation() const { return {Kind::kOperation, epoch_}; }
  WW_DEVICE std::uint32_t tag() const { return (header_.tag + workspace_.site.options) ^ Kind::kTagFlip; }

  WW_DEVICE bool may_start() const {
    const bool saved = arguments_.has_saved_routing();
    // No epoch is 0, but the block departs from only those loads that it has used.
    const bool healthy = !failed_ && epoch_ != 0;
    const bool free = !arguments_.halves.send || may_use_window(workspace_, operation());
    if (!healthy || !free ||
        !is_in_turn(workspace_, operation(), pending_, arguments_.halves.send ? 0 : arguments_.serial) ||
        !is_current(workspace_.comm, operation(), saved ? header_.serial : live_serial_, arguments_.routing_serial)) {
      return false;
    }
    if (saved && !is_of_these_ranks(workspace_.site.comm, operation(),
                                    *reinterpret_cast<const RoutingHeader*>(arguments_.routing)))
      return false;
    if (!arguments_.halves.send) return true;
    if (header_.extent <= lesser<std::int64_t>(arguments_.y_rows, workspace_.shape.rows)) return true;
    if (block_.rank() == 0) {
      workspace_.comm.fail(operation(), "{} rows were received, but {} were passed, and the exchange has room for {}",
                           header_.extent, arguments_.y_rows, workspace_.shape.rows);
    }
    return false;
  }

  WW_DEVICE bool send() {
    const bool stages = !workspace_.is_lean() && kind_.stages();
    if (!stages && block_.index() == 0) {
      workspace_.for_each_local<kSpans>([&](int peer) {
        Workspace::post_credit(workspace_.at<Mailbox>(peer, workspace_.control.results_ready, workspace_.comm.rank()),
                               epoch_, tag());
      });
    }
    if (workspace_.is_lean() || (!stages && arguments_.kept_count == 0)) return true;

    // The kept inputs lie apart from this exchange's results, but perhaps not from another's.
    const bool free = (!stages && is_laid_out(workspace_)) || await_readers();
    if (free) {
      mover_.begin();
      if (stages) kind_.stage(header_, mover_);
      WW_NO_UNROLL
      for (int i = 0; i < arguments_.kept_count; ++i) {
        copy_by_all(mover_, arguments_.kept[i].from, arguments_.kept[i].to, arguments_.kept[i].bytes);
      }
      mover_.finish();
    }
    if (!stages) return free;
    const Block::Departure departure = block_.depart(&workspace_.state().blocks_staged, free);
    if (departure.last && departure.all_ok)
      workspace_.post_to_all<kSpans>(workspace_.control.results_ready, epoch_, tag());
    return free;
  }

  WW_DEVICE Announcements readers() const { return {workspace_, workspace_.control.results_read, epoch_}; }
  WW_DEVICE bool is_last_thread() const { return block_.rank() + 1 == block_.size(); }

  WW_DEVICE void depart_alone() const {
    if (is_last_thread() && Thread{}.depart_from_reads(&workspace_.state().blocks_finished)) record_round();
  }

  /// A block that speaks for itself has done with the state before it reads any row.
  WW_DEVICE void prepare_to_speak() const {
    if (block_.index() == 0) readers().post_for_the_silent(block_.count(), 0);
    if (kUsedLoadsAreDone) depart_alone();
  }

  WW_DEVICE void speak() const {
    block_.sync();
    readers().post_of_reads(block_.index());
    // Its acquire keeps the look for a failed peer's mark behind the reads.
    if (!kUsedLoadsAreDone) depart_alone();
    if (is_last_thread()) workspace_.comm.confirm_reads(operation());
  }

  /// The last block speaks for all.
  WW_DEVICE void depart() const {
    std::uint64_t* counter = &workspace_.state().blocks_finished;
    if (!(kSpans ? block_.depart(counter).last : block_.depart_from_reads(counter))) return;
    if (is_last_thread()) record_round();
    if (!arguments_.halves.receive) return;
    if constexpr (kSpans) {
      workspace_.post_to_all<true>(workspace_.control.results_read, epoch_);
    } else {
      readers().post_of_reads(0);
      readers().post_for_the_silent(1, 0);
    }
    if (is_last_thread()) workspace_.comm.confirm_reads(operation());
  }

  WW_DEVICE void record_round() const {
    State& state = workspace_.state();
    if (arguments_.halves.receive) state.combine_epoch = epoch_;
    state.pending = arguments_.halves.receive ? 0 : arguments_.serial;
    if (arguments_.halves.send) claim_window(workspace_);
  }

  /// Of what the last combines showed in these bytes.
  WW_DEVICE bool await_readers() const {
    const auto await = [&](std::size_t mailboxes, std::uint64_t epoch) {
      const auto any = [](int, Post) { return true; };
      if (kSpans) return workspace_.await_all<true>(mailboxes, epoch, operation(), block_.index() == 0, any);
      return Announcements(workspace_, mailboxes, epoch).await(true, operation(), block_.index() == 0, any);
    };
    bool ok = await(workspace_.control.results_read, epoch_ - 1);
    for_each_overlaid(workspace_, [&](const ControlOffsets& control, const State& other) {
      ok = ok && await(control.results_read, other.combine_epoch);
    });
    return ok;
  }

  WW_DEVICE bool await_results() const {
    return workspace_.await_all<kSpans>(
        workspace_.control.results_ready, epoch_, operation(), block_.index() == 0, [&](int source, Post post) {
          // A rank that has gone on to its next combine has compared the tags itself.
          return post.overtaken || is_same_combine(workspace_.comm, operation(), source, post.message, tag());
        });
  }

  const CombineArguments& arguments_;
  Kind kind_;
  const Workspace workspace_;
  // These are loaded together.
  const RoutingHeader header_;
  const std::uint64_t pending_;
  const std::uint64_t live_serial_;
  const std::uint64_t epoch_;
  const bool failed_;
  RowMover<kPath> mover_;
  const Block block_{};
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
