#pragma once

#include <set>
#include <variant>

#include "proxy/link.hpp"
#include "proxy/polling_thread.hpp"

namespace warpwire::detail {

/// The peers that one proxy thread serves: its worker, and a link to each that it has used.
class NetworkShare : public PollingThread::Work {
 public:
  struct Posted {
    Request request;
    std::uint64_t end;
  };
  struct Heard {
    int peer;
    Note note;
  };
  struct Freed {
    int peer;
    std::uint64_t window;
  };
  using Message = std::variant<Posted, Heard, Freed>;

  explicit NetworkShare(CommState& comm) : comm_(comm) {}

  // Any thread may call these, and then wakes this share's.
  void send(Message message);
  void give(std::unique_ptr<Worker> worker);

  bool step() noexcept override;
  std::optional<Rest> prepare_to_rest() noexcept override;
  /// Once the thread has stopped.
  void close() noexcept;

 private:
  void take(const Message& message);
  void answer(int peer, std::uint64_t window);
  Link& link_to(int peer);
  Worker& worker();
  bool advance_links();
  void drop_everything();

  CommState& comm_;
  std::mutex mutex_;  // Guards `inbox_`.
  std::vector<Message> inbox_;
  std::atomic<bool> has_mail_ = false;
  std::vector<Message> taken_;
  std::unique_ptr<Worker> worker_;
  std::atomic<bool> has_worker_ = false;
  std::map<int, Link> links_;
  std::set<int> active_;     ///< The peers whose links are not empty.
  std::size_t pending_ = 0;  ///< The requests that have been taken, and are not done.
  bool failed_ = false;
};

}  // namespace warpwire::detail
