// Types that every target speaks in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warpwire {

/// Whose accesses an atomic operation orders. Traffic between ranks needs `system`, even on one GPU.
enum class Scope { device, system };

/// How a RowMover moves bytes. Both give the same bits.
enum class RowPath {
  vector,  ///< Vector loads and stores, through the cache.
  bulk,    ///< For large batches: the bulk copy unit from Hopper on, and streaming stores on the CPU.
};

/// A hint for the cache.
enum class Reuse { likely, unlikely };

/// The most rows that one call of a RowMover writes.
inline constexpr int kMaxRowFanOut = 32;

// Storage types of the elements that rows are summed in, beside float.
struct Half {
  std::uint16_t bits;
};
struct Bfloat16 {
  std::uint16_t bits;
};

/// A kind of e4m3. Each target has one, which `kFp8` names.
struct Fp8Format {
  bool is_fnuz;  ///< With one NaN, in the place of -0.
  int bias;
  float largest;
  std::uint32_t largest_bits;  ///< As a float.
  std::uint32_t nan;           ///< The code that narrowing gives.
};
inline constexpr Fp8Format kOcpFp8{false, 7, 448, 0x43e00000, 0x7f};
inline constexpr Fp8Format kFnuzFp8{true, 8, 240, 0x43700000, 0x80};

struct alignas(16) Bytes16 {
  std::uint32_t words[4];
};

}  // namespace warpwire
