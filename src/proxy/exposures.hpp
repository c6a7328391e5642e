#pragma once

#include <map>
#include <mutex>
#include <set>

#include "net/transport.hpp"

namespace warpwire::detail {

struct WindowMemory;

/// A rank's windows that the network has used. Closing a window is local, so one that peers may still write to stays
/// mapped until they have all closed it too. Any thread may use this.
class Exposures {
 public:
  /// Tells a peer that this rank is done with its part of a window. It must not call back.
  using Release = std::function<void(int peer, std::uint64_t window)>;

  explicit Exposures(Release release) : release_(std::move(release)) {}

  /// This rank's part, which stays mapped for as long as the result lives.
  std::shared_ptr<const Region> region_of(const WindowMemory& window, Transport& transport);
  /// After `region_of`: another rank may use it from now on.
  void lend(std::uint64_t window, int peer);
  /// This rank may use the peer's part from now on.
  void borrow(std::uint64_t window, int peer);

  /// This rank has freed the window.
  void forget(std::uint64_t window) noexcept;
  /// The peer has released one window, or with none all. It frees nothing, and so may run on the control thread.
  void take_back(std::optional<std::uint64_t> window, int peer);
  /// Frees what neither this rank nor a peer uses.
  void collect();
  /// For when no peer can reach this rank any more.
  void close() noexcept;

 private:
  struct Entry {
    std::shared_ptr<const Region> region;
    std::set<int> lent_to;
    std::set<int> borrowed_from;
    bool forgotten = false;
  };

  std::mutex mutex_;
  Release release_;
  std::map<std::uint64_t, Entry> entries_;
};

}  // namespace warpwire::detail
