#include "warpwire/dtype.hpp"

#include <fmt/format.h>

#include <array>

#include "warpwire/error.hpp"
#include "warpwire/quantize.hpp"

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

std::string_view quantize_name(Quantize format) {
  static constexpr std::array kNames{
      "none", "fp8_per_token", "fp8_block128", "fp8_block128_pow2", "fp8_block128_ue8m0", "mxfp8", "mxfp4", "fp8_cast"};
  const auto index = static_cast<std::size_t>(format);
  if (index >= kNames.size()) throw InvalidArgument(fmt::format("{} is not a Quantize.", static_cast<int>(format)));
  return kNames[index];
}

}  // namespace warpwire
