#pragma once

#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

/// A word in a window that one rank posts to and its owner waits on with `DeviceComm::wait_post`. It holds an epoch
/// that only grows, and a small message that needs no second trip. It starts as zeros, and epochs start at 1.
struct Mailbox {
  static constexpr int kMessageBits = 32;

  /// Release: pairs with the acquire in `DeviceComm::wait_post`, so whoever sees the post sees what this thread did
  /// before it, and what the threads that it synced with did.
  WW_DEVICE void post(std::uint64_t epoch, std::uint32_t message = 0) {
    target::store_release<Scope::system>(&word, epoch << kMessageBits | message);
  }

  std::uint64_t word;
};

}  // namespace WW_TARGET
}  // namespace warpwire
