#pragma once

#include "collectives/arguments.hpp"
#include "warpwire/device/groups.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::collectives {
inline namespace WW_TARGET {

WW_DEVICE std::size_t lesser(std::size_t a, std::size_t b) { return b < a ? b : a; }

/// A warp's sum of runs of bytes, in their order.
struct Sum {
  WW_DEVICE void run(Dtype dtype) const {
    if (dtype == Dtype::bf16) of_floats<Bfloat16>();
    if (dtype == Dtype::f16) of_floats<Half>();
    if (dtype == Dtype::f32) of_floats<float>();
    if (dtype == Dtype::i32) of_integers<std::uint32_t>();
    if (dtype == Dtype::i64) of_integers<std::uint64_t>();
  }

  const std::byte* const* addends;
  int count;
  std::byte* to;
  std::uint32_t bytes;
  bool in_place = false;  ///< The sum replaces each addend, and `to` is not used.

 private:
  WW_DEVICE std::byte* const* outputs() const { return const_cast<std::byte* const*>(addends); }

  template <class T>
  WW_DEVICE void of_floats() const {
    if (in_place) return RowMover<>().sum_in_place<T>(outputs(), count, bytes);
    RowMover<>().sum<T>(addends, count, to, bytes);
  }

  /// They wrap round, as unsigned ones do.
  template <class T>
  WW_DEVICE void of_integers() const {
    for_each(Warp{}, static_cast<int>(bytes / sizeof(T)), [&](int i) {
      T total = 0;
      for (int row = 0; row < count; ++row) total += reinterpret_cast<const T*>(addends[row])[i];
      for (int row = 0; row < (in_place ? count : 1); ++row)
        reinterpret_cast<T*>(in_place ? outputs()[row] : to)[i] = total;
    });
  }
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::collectives
