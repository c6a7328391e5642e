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
  virtual void peer_failed(int /*peer*/, const FailureNotice& /*notice*/) {}
  virtual void peer_gone(int peer) = 0;
  virtual void peer_noted(int /*peer*/, std::string_view /*note*/) {}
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

  /// Starts the control thread. The observers must outlive the mesh, and hear of each thing in their order.
  void start(std::vector<MeshObserver*> observers);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(roster_.contacts.size()); }
  const Contact& contact(int rank) const { return roster_.contacts[rank]; }

  /// Every rank's frame, in rank order. Peers on this node also get a copy of `descriptor`; this rank does not.
  /// Throws PeerError if a peer has failed, has gone or is late, after which the ranks are out of step.
  std::vector<Frame> all_gather(std::string_view operation, const std::string& bytes, int descriptor = -1);

  /// Any thread may call it. It does not wait for a peer that has stopped reading.
  void announce(const FailureNotice& notice);
  /// Likewise, for one peer's observers.
  void send_note(int peer, std::string_view note);

 private:
  struct Peer {
    std::mutex sending;
    std::deque<Frame> inbox;
    std::optional<FailureNotice> failure;
    bool gone = false;
  };

  void listen();
  void hear(int peer);
  void send_at_once(int peer, FrameKind kind, std::string_view bytes);
  std::vector<int> awaited_peers(std::string_view operation) const;

  Roster roster_;
  KeptFromChildren sockets_;
  int rank_;
  double timeout_;
  std::mutex mutex_;  // Guards each peer's inbox, failure and gone.
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::vector<MeshObserver*> observers_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace warpwire::detail
