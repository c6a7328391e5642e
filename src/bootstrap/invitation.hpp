#pragma once

#include <string>

#include "bootstrap/address.hpp"
#include "warpwire/unique_id.hpp"

namespace warpwire::detail {

/// What a unique id holds.
struct Invitation {
  static constexpr std::size_t kSecretBytes = 32;

  /// For ranks that are all on this host. It uses no network.
  static Invitation on_this_host();
  /// Takes a free port at `address`, and holds it until `release_port`.
  static Invitation on_network(const Address& address);
  static Invitation decode(const UniqueId& id);

  UniqueId encode() const;
  /// Lets go of the port that `on_network` holds, if that was in this process.
  void release_port() const;

  Address root;
  std::string secret;
  /// `root` was resolved from a host name, which on rank 0's own host may stand for loopback.
  bool root_is_named = false;
};

}  // namespace warpwire::detail
