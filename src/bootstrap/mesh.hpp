#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/fork.hpp"
#include "bootstrap/rendezvous.hpp"

namespace warpwire::detail {

/// What a rank tells its peers when it can no longer take part.
struct FailureNotice {
  std::string message;
  std::vector<int> culprits;
};

/// Hears from the control thread, on that thread.
class MeshObserver {
 public:
  virtual ~MeshObserver() = default;
  virtual void peer_failed(int peer, const FailureNotice& notice) = 0;
  virtual void peer_gone(int peer) = 0;
  /// Called every few milliseconds.
  virtual void poll() = 0;
};

/// The control plane: a connection to every peer, and a thread that listens to them all.
class Mesh {
 public:
  Mesh(Roster roster, int rank, double timeout);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  /// Starts the control thread. The observer must outlive the mesh. `also_poll` is called after its `poll`.
  void start(MeshObserver& observer, std::function<void()> also_poll);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(roster_.contacts.size()); }
  const Contact& contact(int rank) const { return roster_.contacts[rank]; }

  /// Every rank's frame, in rank order. Peers on this node also get a copy of `descriptor`; this rank does not.
  /// Throws PeerError if a peer has failed, has gone or is late, after which the ranks are out of step.
  std::vector<Frame> all_gather(std::string_view operation, const std::string& bytes, int descriptor = -1);

  /// Any thread may call it. It does not wait for a peer that has stopped reading.
  void announce(const FailureNotice& notice);

 private:
  struct Peer {
    std::mutex sending;
    std::deque<Frame> inbox;
    std::optional<FailureNotice> failure;
    bool gone = false;
  };

  void listen(MeshObserver& observer, const std::function<void()>& also_poll);
  void hear(int peer, MeshObserver& observer);
  std::vector<int> awaited_peers(std::string_view operation) const;

  Roster roster_;
  KeptFromChildren sockets_;
  int rank_;
  double timeout_;
  std::mutex mutex_;  // Guards each peer's inbox, failure and gone.
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace warpwire::detail
