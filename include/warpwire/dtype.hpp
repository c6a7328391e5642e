#pragma once

#include <string_view>

namespace warpwire {

enum class Dtype { f32, f16, bf16, fp8_e4m3, fp8_e4m3fnuz, fp8_e5m2, fp4, u8, i32, i64 };

std::string_view dtype_name(Dtype dtype);
int dtype_bits(Dtype dtype);

}  // namespace warpwire
