#include "bootstrap/mesh.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/log.hpp"
#include "base/text.hpp"
#include "bootstrap/wire.hpp"

namespace warpwire::detail {
namespace {

// A kernel cannot wake the control thread, so this is how long its error may take to reach the peers.
constexpr int kPollMilliseconds = 20;

std::vector<int> sockets_of(const Roster& roster) {
  std::vector<int> sockets;
  for (const Connection& connection : roster.connections) {
    if (connection) sockets.push_back(connection.socket());
  }
  return sockets;
}

}  // namespace

Mesh::Mesh(Roster roster, int rank, double timeout)
    : roster_(std::move(roster)),
      sockets_(sockets_of(roster_)),
      rank_(rank),
      timeout_(timeout),
      peers_(roster_.contacts.size()),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw_system_error("eventfd");
}

Mesh::~Mesh() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Mesh::start(std::vector<MeshObserver*> observers) {
  observers_ = std::move(observers);
  thread_ = std::thread(&Mesh::listen, this);
}

void Mesh::listen() {
  std::vector<pollfd> watched;
  watched.reserve(peers_.size());
  for (const Connection& connection : roster_.connections) watched.push_back({connection.socket(), POLLIN, 0});
  watched[rank_].fd = stop_.get();
  while (watched[rank_].revents == 0) {
    ::poll(watched.data(), watched.size(), kPollMilliseconds);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_ || watched[peer].revents == 0) continue;
      hear(peer);
      if (roster_.connections[peer].ended()) watched[peer].fd = -1;
    }
    for (MeshObserver* observer : observers_) observer->poll();
  }
}

void Mesh::hear(int peer) {
  Connection& connection = roster_.connections[peer];
  while (auto frame = connection.try_receive()) {
    if (frame->kind == FrameKind::contribution) {
      const std::lock_guard lock(mutex_);
      peers_[peer].inbox.push_back(std::move(*frame));
      continue;
    }
    if (frame->kind == FrameKind::note) {
      for (MeshObserver* observer : observers_) observer->peer_noted(peer, frame->bytes);
      continue;
    }
    FailureNotice notice;
    try {
      Reader reader(frame->bytes);
      notice = {reader.text(), reader.ranks()};
    } catch (const Error& error) {
      notice = {error.what(), {peer}};
    }
    for (MeshObserver* observer : observers_) observer->peer_failed(peer, notice);
    const std::lock_guard lock(mutex_);
    peers_[peer].failure = std::move(notice);
  }
  if (connection.ended()) {
    log_info(fmt::format("Rank {}: rank {} has closed or died.", rank_, peer));
    for (MeshObserver* observer : observers_) observer->peer_gone(peer);
    const std::lock_guard lock(mutex_);
    peers_[peer].gone = true;
  }
  changed_.notify_all();
}

// A peer that fails or leaves after it has contributed does not spoil the call.
std::vector<int> Mesh::awaited_peers(std::string_view operation) const {
  std::vector<int> awaited;
  std::vector<int> gone;
  for (int rank = 0; rank < size(); ++rank) {
    const Peer& peer = peers_[rank];
    if (rank == rank_ || !peer.inbox.empty()) continue;
    if (peer.failure) {
      throw PeerError(fmt::format("{} on rank {}: rank {} reported: {}", operation, rank_, rank, peer.failure->message),
                      peer.failure->culprits);
    }
    (peer.gone ? gone : awaited).push_back(rank);
  }
  if (!gone.empty()) {
    throw PeerError(fmt::format("{} on rank {}: {} closed or died.", operation, rank_, name_ranks(gone)), gone);
  }
  return awaited;
}

std::vector<Frame> Mesh::all_gather(std::string_view operation, const std::string& bytes, int descriptor) {
  const Deadline deadline(timeout_);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    Connection& connection = roster_.connections[peer];
    const bool local = connection.carries_descriptors() && contact(peer).node == contact(rank_).node;
    const std::lock_guard lock(peers_[peer].sending);
    // A peer that cannot be sent to is found out below.
    connection.send(FrameKind::contribution, bytes, deadline, local ? descriptor : -1);
  }

  std::unique_lock lock(mutex_);
  for (auto awaited = awaited_peers(operation); !awaited.empty(); awaited = awaited_peers(operation)) {
    if (deadline.passed()) {
      throw PeerError(
          fmt::format("{} on rank {}: {} did not arrive within {} s.", operation, rank_, name_ranks(awaited), timeout_),
          awaited);
    }
    changed_.wait_for(lock, std::chrono::milliseconds(deadline.milliseconds_left()));
    lock.unlock();
    throw_if_interrupted();
    lock.lock();
  }
  std::vector<Frame> frames;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) {
      frames.push_back({FrameKind::contribution, bytes, {}});
    } else {
      frames.push_back(std::move(peers_[peer].inbox.front()));
      peers_[peer].inbox.pop_front();
    }
  }
  return frames;
}

void Mesh::announce(const FailureNotice& notice) {
  Writer writer;
  writer.text(notice.message).ranks(notice.culprits);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) send_at_once(peer, FrameKind::failure, writer.bytes());
  }
}

void Mesh::send_note(int peer, std::string_view note) { send_at_once(peer, FrameKind::note, note); }

void Mesh::send_at_once(int peer, FrameKind kind, std::string_view bytes) {
  const std::lock_guard lock(peers_[peer].sending);
  roster_.connections[peer].send(kind, bytes, Deadline(0));
}

}  // namespace warpwire::detail
