// All that the library needs of a network. A transport serves one rank.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.hpp"
#include "net/cards.hpp"

namespace warpwire::detail {

/// Memory of this rank that the network may read and write. It may outlive its transport.
class Region {
 public:
  virtual ~Region() = default;
  /// What a peer passes to `Endpoint::open`.
  virtual std::string key() const = 0;
};

/// A peer's Region, for one endpoint.
class RemoteRegion {
 public:
  virtual ~RemoteRegion() = default;
};

/// A connection to one peer. No call waits, and none checks a range. What a call refers to must stay until a flush
/// that began after it has ended, or the endpoint is destroyed, which gives up all that is under way.
class Endpoint {
 public:
  struct Transfer {
    const Region& local_region;
    std::byte* local;
    const RemoteRegion& remote_region;
    std::uint64_t remote;  ///< An address in the peer's process.
    std::size_t bytes;
  };

  virtual ~Endpoint() = default;
  virtual std::unique_ptr<RemoteRegion> open(std::string_view key) = 0;

  // These are not ordered among themselves.
  virtual void put(const Transfer& transfer) = 0;
  virtual void get(const Transfer& transfer) = 0;
  /// Writes a word of 4 or 8 bytes from host memory.
  virtual void store(const void* value, const RemoteRegion& region, std::uint64_t remote, std::size_t bytes) = 0;

  /// Later writes land after the earlier ones. It says nothing of gets.
  virtual void fence() = 0;
  /// Whether `fence` holds only for writes that have been flushed.
  virtual bool fence_needs_flush() const = 0;

  /// One at a time. It ends once the peer has all that was written before it, and all that was got is here.
  virtual void begin_flush() = 0;
  virtual bool flush_has_ended() = 0;

  /// Why the connection is broken. Later calls then do nothing, and no flush ends.
  virtual std::optional<std::string> trouble() const = 0;
};

/// One thread's share of a transport. Only one thread at a time uses it and its endpoints, which it must outlive.
class Worker {
 public:
  virtual ~Worker() = default;
  /// What a peer passes to `connect`.
  virtual std::string address() const = 0;
  virtual std::unique_ptr<Endpoint> connect(std::string_view address) = 0;
  /// Moves this rank's transfers on, and over TCP also its peers'. True if anything happened.
  virtual bool progress() = 0;
  /// A descriptor that becomes readable when there is progress to make. Nothing if there is some now.
  virtual std::optional<int> arm() = 0;
};

/// Any thread may use it. It must outlive its workers.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::unique_ptr<Worker> create_worker() = 0;
  virtual std::unique_ptr<Region> expose(std::byte* data, std::size_t bytes) = 0;
};

struct TransportChoice {
  std::vector<Card> cards;
  std::string backend;  ///< Whose memory the regions are.
  std::optional<int> service_level;
  std::optional<int> traffic_class;
  int peers;
  std::byte* scratch = nullptr;  ///< 16 bytes of that memory, for the transport's own use.
  std::function<std::unique_ptr<HostCopier>()> open_copier = [] { return nullptr; };  ///< For that memory.
};

using TransportFactory = std::function<std::unique_ptr<Transport>(const TransportChoice&)>;

/// Throws Unsupported if there is no UCX that will do.
std::unique_ptr<Transport> open_ucx(const TransportChoice& choice);

}  // namespace warpwire::detail
