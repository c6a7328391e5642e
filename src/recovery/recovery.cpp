#include "recovery/recovery.hpp"

#include "base/log.hpp"
#include "base/text.hpp"
#include "recovery/workspaces.hpp"

namespace warpwire::detail {
namespace {

class Recovery {
 public:
  Recovery(CommState& comm, std::optional<int> newcomer)
      : comm_(comm), newcomer_(newcomer), next_(comm.standing()), survivors_(comm.mesh(), start()) {}

  std::vector<int> run(std::span<const Stream> streams) {
    try {
      comm_.await_kernels("recover", streams);
      workspaces_.emplace(comm_);
    } catch (...) {
      survivors_.resign();
      throw;
    }
    const Ranks lost = survivors_.agree([&] { attempt(); });
    commit();
    if (!lost.empty()) log_info(fmt::format("Rank {} goes on without {}.", comm_.rank(), name_ranks(listed(lost))));
    return listed(lost);
  }

 private:
  Survivors::Start start() const {
    Survivors::Start start{{}, comm_.standing().suspects, newcomer_, comm_.errors().culprits()};
    for (const int rank : comm_.standing().members(comm_.size())) {
      if (rank != newcomer_) start.voters.insert(rank);
    }
    return start;
  }

  void attempt() {
    const std::vector<int> ranks = survivors_.ranks();
    compare_notes(ranks);
    // No kernel runs any more, so none waits for the network.
    comm_.stop_proxy();
    survivors_.gather();
    // A lost rank may be stopped in the middle of its writes. A newcomer that failed may have mapped the old memory.
    const bool fresh = newcomer_ || next_.lost != comm_.standing().lost;
    workspaces_->share_anew(survivors_, fresh, newcomer_);
    workspaces_->zero();
    comm_.show_standing(next_);
    comm_.replace_proxy();
    comm_.open_proxy();
  }

  /// An exclusion that failed may have reached only some ranks.
  void compare_notes(const std::vector<int>& ranks) {
    const std::string own = Writer().text(comm_.standing().encode()).text(workspaces_->describe()).bytes();
    const std::vector<Frame> frames = survivors_.gather(own);
    next_ = comm_.standing();
    for (const int rank : ranks) {
      Reader reader(frames[rank].bytes);
      next_.take_newer_exclusions(Standing::decode(reader.text(), comm_.size()));
      workspaces_->learn(reader.text());
    }
    next_.keep_only(ranks, comm_.size());
  }

  void commit() {
    std::ranges::set_difference(survivors_.suspects(), next_.lost, std::inserter(next_.suspects, next_.suspects.end()));
    comm_.begin_generation(next_);
    if (next_.suspects.empty()) return;
    try {
      const std::vector<int> late = listed(next_.suspects);
      throw PeerError(fmt::format("Rank {} lost {} as a recovery ended.", comm_.rank(), name_ranks(late)), late);
    } catch (const Error&) {
      comm_.errors().keep_current();
    }
  }

  CommState& comm_;
  std::optional<int> newcomer_;
  Standing next_;
  Survivors survivors_;
  std::optional<Workspaces> workspaces_;
};

}  // namespace

std::vector<int> recover_with(CommState& comm, std::span<const Stream> streams, std::optional<int> newcomer) {
  try {
    return Recovery(comm, newcomer).run(streams);
  } catch (const DriverError& error) {
    comm.errors().keep_for_good();
    explain_memory_failure(error, comm.backend(), 0);
  } catch (...) {
    comm.errors().keep_for_good();
    throw;
  }
}

std::vector<int> recover(CommState& comm, std::span<const Stream> streams) {
  if (comm.errors().is_for_good()) comm.errors().check();
  comm.require_not_capturing("recover", comm.backend().stream());
  for (const Stream stream : streams) comm.require_not_capturing("recover", stream);
  if (!comm.succession()) return recover_with(comm, streams, {});
  comm.succession()->require_all_claimed();
  return recover_with(comm, streams, comm.rank());
}

}  // namespace warpwire::detail
