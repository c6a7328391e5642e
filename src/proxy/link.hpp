#pragma once

#include <deque>
#include <map>

#include "base/deadline.hpp"
#include "net/transport.hpp"
#include "proxy/notes.hpp"
#include "warpwire/detail/handles.hpp"

namespace warpwire::detail {

class CommState;

/// What has become done, of one link's requests.
struct Completions {
  std::map<int, std::uint64_t> ends;           ///< By queue: the ring's position after its last.
  std::map<int, std::uint64_t> local_signals;  ///< What to add to each slot.
  std::size_t requests = 0;
};

/// All of a rank's network queues to one peer. It starts their requests in order and never waits.
///
/// UCX has no atomics once it handles a peer's failure, so a signal is a store of its total. Each store comes after a
/// fence, and so lands after the data before it, and after the smaller totals.
class Link {
 public:
  Link(CommState& comm, Worker& worker, int peer) : comm_(comm), worker_(worker), peer_(peer) {}

  /// `end` is the ring's position after it. Throws InvalidArgument for a request that is out of bounds.
  void add(const Request& request, std::uint64_t end);
  void hear(const Note& answer);
  /// This rank has freed the window.
  void forget(std::uint64_t window) { windows_.erase(window); }

  /// Throws if the peer cannot be reached.
  Completions advance();
  bool is_empty() const { return waiting_.empty() && started_.empty(); }

 private:
  using Clock = Deadline::Clock;

  /// One operation on the endpoint, or none, and the requests that are done when it is.
  struct Step {
    Verb verb = Verb::commit;  ///< A put, a get, a put_value, or else nothing.
    std::uint64_t window = 0;  ///< The serial of the peer's.
    std::uint64_t offset = 0;
    std::size_t bytes = 0;
    std::uint64_t value = 0;
    std::shared_ptr<const Region> region{};
    std::byte* local = nullptr;
    int queue = 0;
    int local_slot = kNoSlot;
    std::uint64_t end = 0;
    std::size_t requests = 0;
  };

  struct PeerWindow {
    std::unique_ptr<RemoteRegion> region;  ///< Null until it is granted.
    std::uint64_t base = 0;
    std::optional<std::string> refusal;
  };

  void add_transfer(const Request& request);
  bool start(const Step& step);
  const PeerWindow* window_of(const Step& step);
  void complete(std::size_t steps, Completions& done);
  void give_up_on_gone_peer(Completions& done);
  void check_health();

  CommState& comm_;
  Worker& worker_;
  int peer_;
  std::map<int, std::uint64_t> totals_;  ///< By slot.
  std::deque<Step> waiting_;
  std::size_t deferred_ = 0;  ///< The last so many of those.
  Clock::time_point last_added_;
  std::deque<Step> started_;
  std::size_t flushing_ = 0;  ///< The first so many of those.
  std::size_t gets_ = 0;      ///< Among those.
  Clock::time_point last_sign_of_life_;
  std::optional<Deadline> grace_;
  std::map<std::uint64_t, PeerWindow> windows_;
  std::unique_ptr<Endpoint> endpoint_;  // Last, as it refers to the steps and the windows.
};

}  // namespace warpwire::detail
