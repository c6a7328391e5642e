#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "backend/backend.hpp"
#include "warpwire/detail/handles.hpp"

namespace warpwire::detail {

class CommState;

/// Turns a rank's requests into batches of work for its copy engines.
///
/// An engine can store a value but cannot add, so the totals of the signals are kept here and stored whole. They
/// only grow because each counter is written through one engine, which works in order.
class EnginePath {
 public:
  explicit EnginePath(CommState& comm) : comm_(comm) {}

  /// At the communicator's start, since on a GPU making a stream can wait for running kernels.
  void open_engines();
  /// `end` is the ring's position after it. Throws InvalidArgument for a request that is out of bounds.
  void add(const Request& request, std::uint64_t end);
  /// Starts the batches that have been committed, or all.
  void submit(bool all);
  /// Whether everything that was added has been done.
  bool done();
  /// Forgets what has not been started.
  void drop_batches() { batches_.clear(); }

 private:
  using Copy = CopyEngine::Copy;
  using Store = CopyEngine::Store;

  /// What has come for one queue since its last submission.
  struct Batch {
    std::vector<Copy> copies;
    std::vector<Store> stores;
    std::map<int, std::uint64_t> remote_signals;  ///< What to add to each slot.
    std::map<int, std::uint64_t> local_signals;
    std::uint64_t end = 0;
    /// The verb and windows of the last copy. Neighbouring addresses may lie in different mappings.
    std::tuple<Verb, std::uint32_t, std::uint32_t> last_mappings{};
    bool committed = false;
  };

  std::byte* address_of(WindowPlace place, std::uint64_t bytes, int rank) const;
  void start(int peer, int queue, Batch& batch);
  void add_signals(int rank, const std::map<int, std::uint64_t>& amounts, std::vector<Store>& stores);
  CopyEngine& engine_to(int rank);

  CommState& comm_;
  std::map<std::pair<int, int>, Batch> batches_;                ///< By peer and queue.
  std::map<std::pair<int, int>, std::uint64_t> totals_;         ///< By rank and slot.
  std::map<std::string, std::unique_ptr<CopyEngine>> engines_;  ///< By the destination's hardware identity.
};

}  // namespace warpwire::detail
