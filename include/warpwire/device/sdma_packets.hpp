// The packets of AMD's copy engines. Each function writes one, and returns where the next goes.
#pragma once

#include <cstdint>

#include "warpwire/detail/host_device.hpp"

namespace warpwire::sdma {

/// What every generation takes in one packet.
inline constexpr std::uint32_t kMostCopyBytes = 0x3fffe0;
/// A packet of one word that does nothing.
inline constexpr std::uint32_t kNothing = 0;

/// On gfx1250 a packet names the scope of its accesses, which is always the system's here.
template <bool kHasScopes>
struct Packets {
  static constexpr std::uint32_t kCopyWords = 7;
  static constexpr std::uint32_t kAddWords = 8;

  /// Of 1 to kMostCopyBytes.
  WW_HOST_DEVICE static std::uint32_t* copy(std::uint32_t* at, const void* to, const void* from, std::uint32_t bytes) {
    *at++ = kCopy | if_scoped(1U << 28);
    *at++ = bytes - 1;
    *at++ = if_scoped(kSystem << 18 | kSystem << 26);
    return put_address(put_address(at, from), to);
  }

  WW_HOST_DEVICE static std::uint32_t* add(std::uint32_t* at, const std::uint64_t* word, std::uint64_t amount) {
    constexpr std::uint32_t kAdd64 = 47;
    *at++ = kAtomic | kAdd64 << 25 | if_scoped(kSystem << 20);
    at = put_pair(put_pair(put_address(at, word), amount), 0);
    *at++ = 0;
    return at;
  }

  WW_HOST_DEVICE static constexpr std::uint32_t store_words(std::uint64_t bytes) {
    return bytes == 4 ? 4 : (kHasScopes ? 5 : 8);
  }

  /// Of an aligned word of 4 or 8 bytes, after all before it. Without scopes, 8 bytes take two packets. The low half
  /// goes first, so that a mailbox's message is there before its epoch.
  WW_HOST_DEVICE static std::uint32_t* store(std::uint32_t* at, const void* to, std::uint64_t value,
                                             std::uint64_t bytes) {
    constexpr std::uint32_t kUncached = 3 << 16;
    // ROCr also sets bit 20, which says that the word is in host memory. A window is not.
    constexpr std::uint32_t kHead = kFence | if_scoped(kUncached | kSystem << 24);
    if (kHasScopes && bytes == 8) {
      *at++ = kHead | 2 << 8;
      return put_pair(put_address(at, to), value);
    }
    for (std::uint64_t done = 0; done < bytes; done += 4) {
      *at++ = kHead;
      at = put_address(at, static_cast<const char*>(to) + done);
      *at++ = static_cast<std::uint32_t>(value >> 8 * done);
    }
    return at;
  }

 private:
  static constexpr std::uint32_t kCopy = 1;
  static constexpr std::uint32_t kFence = 5;
  static constexpr std::uint32_t kAtomic = 10;
  static constexpr std::uint32_t kSystem = 3;

  WW_HOST_DEVICE static constexpr std::uint32_t if_scoped(std::uint32_t bits) { return kHasScopes ? bits : 0; }

  WW_HOST_DEVICE static std::uint32_t* put_pair(std::uint32_t* at, std::uint64_t value) {
    at[0] = static_cast<std::uint32_t>(value);
    at[1] = static_cast<std::uint32_t>(value >> 32);
    return at + 2;
  }
  WW_HOST_DEVICE static std::uint32_t* put_address(std::uint32_t* at, const void* address) {
    return put_pair(at, reinterpret_cast<std::uintptr_t>(address));
  }
};

}  // namespace warpwire::sdma
