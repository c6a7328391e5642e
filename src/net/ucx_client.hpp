// The asker's side of ucx_messages.hpp.
#pragma once

#include <map>
#include <span>

#include "net/transport.hpp"
#include "net/ucx_library.hpp"
#include "net/ucx_messages.hpp"

namespace warpwire::detail::ucx {

/// Makes one worker's endpoints, and hands each its answers. It must outlive the worker.
class Client {
 public:
  /// `copier` is null for host memory.
  explicit Client(Handle worker, HostCopier* copier = nullptr);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  std::unique_ptr<Endpoint> connect(std::string_view address);
  /// After the worker has made progress, which may have freed an endpoint's staging.
  void send_more();

 private:
  class Orders;

  void take(const Answer& answer, std::span<std::byte> data, Handle sender);

  Handle worker_;
  HostCopier* copier_;
  std::map<std::uint64_t, Orders*> endpoints_;
};

}  // namespace warpwire::detail::ucx
