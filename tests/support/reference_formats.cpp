#include "support/reference_formats.hpp"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>

#include "support/target.hpp"

namespace warpwire::test {
namespace {

struct Format {
  explicit Format(Dtype dtype) : fraction_bits(dtype == Dtype::f16 ? 10 : 7), bias(dtype == Dtype::f16 ? 15 : 127) {}

  std::uint32_t infinity() const { return static_cast<std::uint32_t>(2 * bias + 1) << fraction_bits; }

  int fraction_bits;
  int bias;
};

std::size_t element_bytes(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

/// The values of a narrow format's codes, from 0 up to its largest number.
Floats magnitudes(int fraction_bits, int bias, int codes) {
  Floats values;
  for (int code = 0; code < codes; ++code) {
    const int exponent = code >> fraction_bits;
    const int fraction = code % (1 << fraction_bits) + (exponent != 0 ? 1 << fraction_bits : 0);
    values.push_back(std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - bias - fraction_bits));
  }
  return values;
}

bool is_fnuz() { return under_test().name == "fiber64" || under_test().name == "gfx942"; }

const Floats& magnitudes_of(bool fp4) {
  static const Floats kFnuz = magnitudes(3, 8, 128);
  static const Floats kE4m3 = magnitudes(3, 7, 127);
  static const Floats kE2m1 = magnitudes(1, 1, 8);
  return fp4 ? kE2m1 : (is_fnuz() ? kFnuz : kE4m3);
}

std::uint8_t nearest_code(bool fp4, float value) {
  if (!std::isfinite(value)) return fp4 ? 0 : (is_fnuz() ? 0x80 : 0x7f);
  const Floats& table = magnitudes_of(fp4);
  const float size = std::min(std::abs(value), table.back());
  auto code = std::ranges::lower_bound(table, size) - table.begin();
  if (code > 0) {
    const float middle = (table[code - 1] + table[code]) / 2;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
  }
  if (code == 0 && !fp4 && is_fnuz()) return 0;
  return static_cast<std::uint8_t>(code + (std::signbit(value) ? (fp4 ? 8 : 128) : 0));
}

/// Appends a block's scale, and returns what its values are multiplied by.
float add_scale(Quantize format, const Floats& block, Bytes& scales) {
  if (format == Quantize::fp8_cast) return 1;
  const bool mx = format == Quantize::mxfp8 || format == Quantize::mxfp4;
  float peak = mx ? 0 : 1e-4F;
  for (const float value : block) peak = std::max(peak, std::abs(value));
  const bool finite = std::ranges::all_of(block, [](float value) { return std::isfinite(value); });
  int exponent = std::max(-127, peak > 0 && finite ? std::ilogb(peak) - 10 : -127);
  while (finite && std::ldexp(double{peak}, -exponent) > magnitudes_of(format == Quantize::mxfp4).back()) ++exponent;
  const float largest = is_fnuz() ? 240 : 448;
  const bool exact = format == Quantize::fp8_per_token || format == Quantize::fp8_block128;
  if (mx || format == Quantize::fp8_block128_ue8m0) {
    scales.push_back(finite ? exponent + 127 : 255);
  } else {
    const float scale = exact ? peak / largest : std::ldexp(1.0F, exponent);
    for (const std::uint8_t byte : encode_row(Dtype::f32, {finite ? scale : NAN})) scales.push_back(byte);
  }
  if (!finite) return NAN;
  return exact ? largest / peak : std::ldexp(1.0F, -exponent);
}

}  // namespace

float decode(Dtype dtype, std::uint32_t bits) {
  if (dtype == Dtype::f32) return std::bit_cast<float>(bits);
  const Format format(dtype);
  const std::uint32_t rest = bits & 0x7fff;
  const int exponent = static_cast<int>(rest >> format.fraction_bits);
  const std::uint32_t fraction = rest % (1U << format.fraction_bits) + (exponent != 0 ? 1U << format.fraction_bits : 0);
  float size = std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (rest >= format.infinity()) size = rest == format.infinity() ? INFINITY : NAN;
  return bits >= 0x8000 ? -size : size;
}

std::uint32_t encode(Dtype dtype, float value) {
  if (dtype == Dtype::f32) return std::bit_cast<std::uint32_t>(value);
  const Format format(dtype);
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(value == 0 ? -1000 : std::ilogb(value), 1 - format.bias);
  const auto steps =
      static_cast<std::uint32_t>(std::nearbyint(std::ldexp(std::abs(double{value}), format.fraction_bits - exponent)));
  return sign | std::min(format.infinity(),
                         (static_cast<std::uint32_t>(exponent + format.bias - 1) << format.fraction_bits) + steps);
}

Floats decode_row(Dtype dtype, const Bytes& row) {
  const std::size_t width = element_bytes(dtype);
  Floats values(row.size() / width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &row[i * width], width);
    values[i] = decode(dtype, bits);
  }
  return values;
}

Bytes encode_row(Dtype dtype, const Floats& values) {
  const std::size_t width = element_bytes(dtype);
  Bytes row(values.size() * width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t bits = encode(dtype, values[i]);
    std::memcpy(&row[i * width], &bits, width);
  }
  return row;
}

Bytes sum_rows(Dtype dtype, const std::vector<Bytes>& rows, std::size_t row_bytes) {
  Floats sums(row_bytes / element_bytes(dtype));
  for (const Bytes& row : rows) {
    const Floats values = decode_row(dtype, row);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
  }
  return encode_row(dtype, sums);
}

Bytes with_one_nan(Dtype dtype, Bytes row) {
  const std::size_t width = element_bytes(dtype);
  const Floats values = decode_row(dtype, row);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) std::memset(&row[i * width], 0xff, width);
  }
  return row;
}

Quantized quantize(Quantize format, const Floats& row) {
  const bool fp4 = format == Quantize::mxfp4;
  std::ptrdiff_t block_values = fp4 || format == Quantize::mxfp8 ? 32 : 128;
  if (format == Quantize::fp8_per_token) block_values = std::ssize(row);
  Quantized result;
  for (std::ptrdiff_t start = 0; start < std::ssize(row); start += block_values) {
    const Floats block(row.begin() + start, row.begin() + std::min(std::ssize(row), start + block_values));
    const float multiplier = add_scale(format, block, result.scales);
    for (std::size_t i = 0; i < block.size(); ++i) {
      const std::uint8_t code = nearest_code(fp4, block[i] * multiplier);
      fp4&& i % 2 == 1 ? void(result.codes.back() |= code << 4) : result.codes.push_back(code);
    }
  }
  while (format == Quantize::fp8_block128_ue8m0 && result.scales.size() % 4 != 0) result.scales.push_back(0);
  return result;
}

Floats dequantize(const Quantized& row) {
  const Floats scales = decode_row(Dtype::f32, row.scales);
  Floats values;
  for (const std::uint8_t code : row.codes) {
    const float size = (is_fnuz() ? code == 128 : code % 128 == 127) ? NAN : magnitudes_of(false)[code % 128];
    values.push_back((code >= 128 ? -size : size) * (scales.empty() ? 1 : scales[values.size() / 128]));
  }
  return values;
}

Bytes hard_row(Dtype dtype, int values, int kind, std::uint64_t seed) {
  enum { kZeros = 1, kHuge = 3, kInfinite = 5, kNan = 7, kTiny = 8, kTies = 10 };
  std::minstd_rand random(seed % 2147483646 + 1);
  const auto uniform = [&] { return std::uniform_real_distribution<float>(-1, 1)(random); };
  const float largest = decode(dtype, encode(dtype, INFINITY) - 1);
  Floats row(values);
  int size = 0;
  for (int i = 0; i < values; ++i) {
    if (i % 48 == 0) size = static_cast<int>(random() % 28) - 18;
    row[i] = std::ldexp(uniform(), size - static_cast<int>(random() % 4 * (random() % 4)));
    if (kind % 12 == kZeros) row[i] = i % 2 == 0 ? 0.0F : -0.0F;
    if (kind % 12 == kHuge) row[i] = i % 50 == 0 ? largest : largest * uniform();
    if (kind % 12 == kTiny) row[i] = decode(dtype, 1 + random() % 300) * (i % 3 == 0 ? -1.0F : 1.0F);
    // With a peak of 6 the power-of-two scales leave eighths on the ties of both narrow formats.
    if (kind % 12 == kTies) row[i] = i % 32 == 0 ? 6 : std::round(48 * uniform()) / 8;
  }
  if (kind % 12 == kInfinite) row[random() % values] = random() % 2 == 0 ? INFINITY : -INFINITY;
  if (kind % 12 == kNan) row[random() % values] = NAN;
  return encode_row(dtype, row);
}

}  // namespace warpwire::test
