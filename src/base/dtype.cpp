#include "warpwire/dtype.hpp"

#include <fmt/format.h>

#include <array>

#include "warpwire/error.hpp"

namespace warpwire {
namespace {

struct Traits {
  std::string_view name;
  int bits;
};

const Traits& traits_of(Dtype dtype) {
  static constexpr std::array<Traits, 10> kTraits{{{"f32", 32},
                                                   {"f16", 16},
                                                   {"bf16", 16},
                                                   {"fp8_e4m3", 8},
                                                   {"fp8_e4m3fnuz", 8},
                                                   {"fp8_e5m2", 8},
                                                   {"fp4", 4},
                                                   {"u8", 8},
                                                   {"i32", 32},
                                                   {"i64", 64}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kTraits.size()) throw InvalidArgument(fmt::format("{} is not a Dtype.", static_cast<int>(dtype)));
  return kTraits[index];
}

}  // namespace

std::string_view dtype_name(Dtype dtype) { return traits_of(dtype).name; }
int dtype_bits(Dtype dtype) { return traits_of(dtype).bits; }

}  // namespace warpwire
