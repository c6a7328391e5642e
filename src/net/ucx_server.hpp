// The target's side of ucx_messages.hpp.
#pragma once

#include <map>
#include <shared_mutex>
#include <span>

#include "net/transport.hpp"
#include "net/ucx_library.hpp"
#include "net/ucx_messages.hpp"

namespace warpwire::detail::ucx {

/// The memory that orders may reach. Any thread may use it.
class Directory : public std::enable_shared_from_this<Directory> {
 public:
  std::unique_ptr<Region> expose(std::span<std::byte> memory);
  /// Copies between the order's range and `buffer`. False if that range is not exposed, or the copier fails.
  bool carry_out(const Order& order, std::byte* buffer, HostCopier* copier);

 private:
  class Entry;

  std::shared_mutex mutex_;
  std::uint64_t last_region_ = 0;
  std::map<std::uint64_t, std::span<std::byte>> regions_;
};

/// Carries out the orders that reach one worker, which it must outlive.
class Server {
 public:
  /// `copier` is null for host memory.
  Server(Handle worker, std::shared_ptr<Directory> directory, HostCopier* copier = nullptr);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

 private:
  void take(const Order& order, std::span<std::byte> data, Handle sender);

  std::shared_ptr<Directory> directory_;
  HostCopier* copier_;
  std::map<std::uint64_t, std::uint64_t> carried_out_;  ///< By endpoint.
};

}  // namespace warpwire::detail::ucx
