#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace warpwire {

/// Where ranks meet, and the secret that lets them in. Plain bytes: pass them on by any means.
using UniqueId = std::array<std::byte, 128>;

struct UniqueIdOptions {
  /// The network interface that rank 0 listens on. If empty: WARPWIRE_INTERFACE, or else the first one that is up,
  /// with loopback last.
  std::string interface{};
};

/// Call it on rank 0's host.
UniqueId unique_id(const UniqueIdOptions& options = {});

}  // namespace warpwire
