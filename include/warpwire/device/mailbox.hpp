#pragma once

#include "warpwire/device/target.hpp"

namespace warpwire {
inline namespace WW_TARGET {

struct Post {
  bool arrived;
  /// Whether the poster has gone on to a later epoch, whose message this then is.
  bool overtaken;
  std::uint32_t message;
};

/// A word in a window that one rank posts to and its owner waits on with `DeviceComm::wait_post`. It holds an epoch
/// that only grows, and a small message that needs no second trip. It starts as zeros, and epochs start at 1.
struct Mailbox {
  static constexpr int kMessageBits = 32;

  WW_DEVICE static std::uint64_t word_of(std::uint64_t epoch, std::uint32_t message) {
    return epoch << kMessageBits | message;
  }

  /// Release: pairs with the acquire in `DeviceComm::wait_post`, so whoever sees the post sees what this thread did
  /// before it, and what the threads that it synced with did.
  WW_DEVICE void post(std::uint64_t epoch, std::uint32_t message = 0) {
    target::store_release<Scope::system>(&word, word_of(epoch, message));
  }

  /// For a message that is itself the data: it orders nothing else, and so needs no fence.
  WW_DEVICE void post_alone(std::uint64_t epoch, std::uint32_t message = 0) {
    target::store_relaxed<Scope::system>(&word, word_of(epoch, message));
  }

  /// Looks once, if `wanted`, and orders nothing else. A thread may have many such looks in flight.
  WW_DEVICE Mailbox copy_if(bool wanted) const { return {target::load_relaxed_if(&word, wanted)}; }

  /// What such a copy holds for one who waits for `epoch`.
  WW_DEVICE Post held(std::uint64_t epoch) const {
    const auto lead = static_cast<std::int32_t>((word >> kMessageBits) - epoch);
    return {lead >= 0, lead != 0, static_cast<std::uint32_t>(word)};
  }

  std::uint64_t word;
};

}  // namespace WW_TARGET
}  // namespace warpwire
