#pragma once

#include "backend/backend.hpp"
#include "proxy/exposures.hpp"
#include "proxy/network_share.hpp"

namespace warpwire::detail {

/// A rank's network path, and what its proxy threads share of it. It opens the transport, connects to a peer and
/// exposes a window only when each is first needed. Any thread may call it.
class Network {
 public:
  /// What this rank has started towards one peer, signals included.
  struct Traffic {
    std::uint64_t transfers;
    std::uint64_t bytes;
  };

  /// `first` is the thread that reads the ring, and that runs `first_share`.
  Network(CommState& comm, NetworkProgress& progress, PollingThread& first);

  /// At a communicator's start. Opens the transport if the ranks span nodes or an option speaks of it.
  void open_if_wanted();
  void open();
  /// If it is open, registers a new window now, as on a GPU that calls the driver. Its first use reports a failure.
  void expose_early(const WindowMemory& window);
  /// Opens it, or throws Unsupported if the connections leave the peer out.
  void require(std::string_view operation, int peer);
  /// The same for all of this rank's partners and clients.
  void require_rails(std::string_view operation);
  /// Once the first thread has stopped.
  void close() noexcept;

  // For the ring's reader.
  NetworkShare& first_share() { return shares_.front(); }
  void add(const Request& request, std::uint64_t end);
  /// Whether it should leave requests in the ring for now, which in time makes kernels wait.
  bool is_crowded() const { return pending_ >= kMostPending; }
  bool idle() const { return pending_ == 0; }

  // For the control thread.
  void hear(int peer, std::string_view bytes);
  void peer_gone(int peer);

  // For the shares and their links.
  std::shared_ptr<const Region> region_of(const WindowMemory& window);
  void ask(int peer, std::uint64_t window);
  void tell(int peer, const Note& note);
  bool is_gone(int peer) const { return peers_[peer].gone; }
  /// The seconds for which a link waits for a sign of its peer.
  double patience() const { return patience_; }
  // Once it is open: the cards' names, and their kind and number, in which both ends of a link must agree.
  const std::string& cards() const { return cards_; }
  const std::string& medium() const { return medium_; }
  void count(int peer, std::size_t bytes);
  /// Lets the rank's kernels know.
  void report(int peer, const Completions& done);
  void write_off(std::size_t requests) { pending_ -= requests; }

  /// For a rank that closes after an error, and has little left to deliver.
  void lose_patience() { patience_ = std::min(patience(), 1.0); }
  void free_unused_windows() { exposures_->collect(); }
  const std::shared_ptr<Exposures>& exposures() const { return exposures_; }
  Traffic traffic_to(int peer) const { return {peers_[peer].transfers, peers_[peer].bytes}; }

 private:
  static constexpr std::size_t kMostPending = 8192;

  struct Peer {
    std::atomic<bool> gone = false;
    std::atomic<std::uint64_t> transfers = 0;
    std::atomic<std::uint64_t> bytes = 0;
  };

  void start();
  bool may_reach(int peer) const;
  std::vector<Card> choose_own_cards() const;
  std::size_t share_of(int peer) const;
  void wake(std::size_t share);
  void send(int peer, NetworkShare::Message message);

  CommState& comm_;
  NetworkProgress& progress_;
  std::atomic<double> patience_;
  std::vector<Peer> peers_;
  std::atomic<std::size_t> pending_ = 0;
  std::shared_ptr<Exposures> exposures_;

  std::mutex opening_;
  std::atomic<bool> is_open_ = false;
  std::string cards_;
  std::string medium_;
  std::unique_ptr<Transport> transport_;

  std::deque<NetworkShare> shares_;
  PollingThread& first_thread_;
  std::deque<PollingThread> other_threads_;
};

}  // namespace warpwire::detail
