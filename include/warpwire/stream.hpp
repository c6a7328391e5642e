#pragma once

#include <optional>

namespace warpwire {

/// A queue of device work that the caller owns: `Stream{cuda_stream}`.
/// The CPU backend runs each call on the calling thread, so its work is done when the call returns.
struct Stream {
  void* native = nullptr;
  bool operator==(const Stream&) const = default;
};

/// Where a call's stream is left out, it is the communicator's own.
using OptionalStream = std::optional<Stream>;

}  // namespace warpwire
