// The float formats, written plainly from their documentation. It shares no code with the library.
#pragma once

#include <cstdint>
#include <vector>

#include "warpwire/moe_options.hpp"

namespace warpwire::test {

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

/// The value of an f32, f16 or bf16, and the nearest one to a value, ties to even.
float decode(Dtype dtype, std::uint32_t bits);
std::uint32_t encode(Dtype dtype, float value);
Floats decode_row(Dtype dtype, const Bytes& row);
Bytes encode_row(Dtype dtype, const Floats& values);

/// Adds rows of a dtype in f32, in order, and rounds once.
Bytes sum_rows(Dtype dtype, const std::vector<Bytes>& rows, std::size_t row_bytes);

/// NaNs that come of arithmetic may differ in their bits.
Bytes with_one_nan(Dtype dtype, Bytes row);

struct Quantized {
  Bytes codes;
  Bytes scales;
};

Quantized quantize(Quantize format, const Floats& row);
/// Of `fp8_cast` or `fp8_block128`.
Floats dequantize(const Quantized& row);

/// By `kind` modulo 12 it is all zeros, or huge, or tiny, or has an infinity or a NaN, or lies on ties. Else it is
/// ordinary, with a size that changes along it.
Bytes hard_row(Dtype dtype, int values, int kind, std::uint64_t seed);

}  // namespace warpwire::test
