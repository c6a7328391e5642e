#pragma once

#include <map>
#include <vector>

#include "backend/backend.hpp"
#include "warpwire/detail/handles.hpp"

namespace warpwire::detail {

class CommState;

/// Turns a rank's requests into batches of work for its copy engines. It trusts none of them.
///
/// An engine can store a value but cannot add, so the totals of the signals are kept here and stored whole. They
/// only grow because each counter is written through one engine, which works in order.
class EnginePath {
 public:
  explicit EnginePath(CommState& comm) : comm_(comm) {}

  /// `end` is the ring's position after it. Throws InvalidArgument for a request that is out of bounds.
  void add(const Request& request, std::uint64_t end);
  /// Starts the batches that have been committed, or all.
  void submit(bool all);
  /// Whether everything that was added has been done.
  bool done();
  /// Forgets what has not been started.
  void drop_batches() { batches_.clear(); }

 private:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
    std::pair<std::uint32_t, std::uint32_t> windows;  ///< Neighbouring addresses may lie in different mappings.
  };
  struct Store {
    std::byte* to;
    std::uint64_t value;
    std::size_t bytes;
  };
  /// What has come for one queue since its last submission.
  struct Batch {
    std::vector<Copy> copies;
    std::vector<Store> stores;
    std::map<int, std::uint64_t> remote_signals;  ///< What to add to each slot.
    std::map<int, std::uint64_t> local_signals;
    std::uint64_t end = 0;
    Verb last_verb = Verb::put;  ///< Of the last copy.
    bool committed = false;
  };

  void check(const Request& request) const;
  std::byte* address_of(WindowPlace place, std::uint64_t bytes, int rank) const;
  void start(int peer, int queue, const Batch& batch);
  void add_signals(int rank, const std::map<int, std::uint64_t>& amounts);
  CopyEngine& engine_to(int rank);

  CommState& comm_;
  std::map<std::pair<int, int>, Batch> batches_;                ///< By peer and queue.
  std::map<std::pair<int, int>, std::uint64_t> totals_;         ///< By rank and slot.
  std::map<std::string, std::unique_ptr<CopyEngine>> engines_;  ///< By the destination's hardware identity.
};

}  // namespace warpwire::detail
