// The library's encoder against words that were copied from the packet tables.
#include <gtest/gtest.h>

#include <vector>

#include "warpwire/device/sdma_packets.hpp"

namespace warpwire::test {
namespace {

using Gfx9 = sdma::Packets<false>;
using Gfx1250 = sdma::Packets<true>;
using Encoded = std::vector<std::uint32_t>;

const auto* const kTarget = reinterpret_cast<const std::uint64_t*>(0x7f12'3456'7898);
const auto* const kOrigin = reinterpret_cast<const void*>(0x7eab'cdef'0123);

template <class Encoder, class... Fields>
Encoded encode(Encoder encoder, Fields... fields) {
  constexpr std::uint32_t kPoison = 0xa5a5a5a5;
  Encoded words(16, kPoison);
  const auto count = encoder(words.data(), fields...) - words.data();
  EXPECT_EQ(words.at(count), kPoison);
  words.resize(count);
  return words;
}

TEST(Packets, ACopyCountsItsBytesLessOne) {
  EXPECT_EQ(encode(Gfx9::copy, kTarget, kOrigin, 1),
            (Encoded{0x00000001, 0, 0, 0xcdef0123, 0x7eab, 0x34567898, 0x7f12}));
  EXPECT_EQ(encode(Gfx1250::copy, kTarget, kOrigin, sdma::kMostCopyBytes),
            (Encoded{0x10000001, 0x3fffdf, 0x0C0C0000, 0xcdef0123, 0x7eab, 0x34567898, 0x7f12}));
}

TEST(Packets, AnAddHas64Bits) {
  EXPECT_EQ(encode(Gfx9::add, kTarget, 0x1'0000'0005), (Encoded{0x5E00000A, 0x34567898, 0x7f12, 5, 1, 0, 0, 0}));
  EXPECT_EQ(encode(Gfx1250::add, kTarget, 0x1'0000'0005), (Encoded{0x5E30000A, 0x34567898, 0x7f12, 5, 1, 0, 0, 0}));
}

// On gfx1250 ROCr's headers are 0x03130005 and 0x03130205. Their bit 20 says that the target is host memory.
TEST(Packets, AStoreOf4BytesIsAFence) {
  EXPECT_EQ(encode(Gfx9::store, kTarget, 0xfedcba98, 4), (Encoded{0x00000005, 0x34567898, 0x7f12, 0xfedcba98}));
  EXPECT_EQ(encode(Gfx1250::store, kTarget, 0xfedcba98, 4), (Encoded{0x03030005, 0x34567898, 0x7f12, 0xfedcba98}));
}

TEST(Packets, AStoreOf8BytesIsAWideFenceOrTwoWithTheLowHalfFirst) {
  EXPECT_EQ(encode(Gfx9::store, kTarget, 0xfedcba98'76543210, 8),
            (Encoded{0x00000005, 0x34567898, 0x7f12, 0x76543210, 0x00000005, 0x3456789c, 0x7f12, 0xfedcba98}));
  EXPECT_EQ(encode(Gfx1250::store, kTarget, 0xfedcba98'76543210, 8),
            (Encoded{0x03030205, 0x34567898, 0x7f12, 0x76543210, 0xfedcba98}));
}

}  // namespace
}  // namespace warpwire::test
