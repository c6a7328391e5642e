// Quantised rows on the CPU: plain loops, which the compiler vectorises once for each instruction set. quantize.hpp
// states the contract.
#pragma once

#include "warpwire/device/target/cpu_rows.hpp"
#include "warpwire/device/target/formats.hpp"

namespace warpwire::inline WW_TARGET::target {

class Quantizer {
 public:
  explicit Quantizer(Isa isa = best_isa()) : isa_(isa) {}

  template <class T, class ScalesOf>
  void quantize(detail::QuantizedRow format, const std::byte* row, RowPart part, std::byte* const* to, int count,
                ScalesOf scales_of) const {
    const T* values = reinterpret_cast<const T*>(row);
    const std::uint32_t end = part.first + part.count;
    const ScaleRule rule(format);
    Scale scales[kRunValues / 32] = {{1, 0}};
    if (format.format == Quantize::fp8_per_token) {
      vectorised([&] { scales[0] = rule.of(peak_of(values, part.length)); });
      for (int i = 0; part.first == 0 && i < count; ++i) rule.store(scales[0], scales_of(i), 0);
    }
    for (std::uint32_t at = part.first; at < end; at += kRunValues) {
      const std::uint32_t run = std::min(kRunValues, end - at);
      const std::uint32_t blocks = format.has_blocks() ? detail::QuantizedRow{format.format, run}.scale_count() : 0;
      std::uint8_t codes[kRunValues];
      vectorised([&] { narrow_run(format, values + at, run, scales, codes); });
      for (int i = 0; i < count; ++i) {
        std::memcpy(to[i] + format.bytes_of(at), codes, format.bytes_of(run));
        std::byte* place = scales_of(i);
        for (std::uint32_t block = 0; block < blocks; ++block) {
          rule.store(scales[block], place, at / format.block_values() + block);
        }
      }
    }
  }

  template <class T>
  void sum(const Fp8Terms& terms, RowPart part, std::byte* to) const {
    const std::uint32_t end = part.first + part.count;
    vectorised([&] {
      for (std::uint32_t at = part.first; at < end; at += 128) {
        sum_block(terms, at, std::min(128U, end - at), reinterpret_cast<T*>(to) + at);
      }
    });
  }

 private:
  static constexpr std::uint32_t kRunValues = 2048;

  template <class Body>
  void vectorised(const Body& body) const {
#if defined(__x86_64__)
    if (isa_ == Isa::avx512) return detail::x86::avx512::compiled(body);
    if (isa_ == Isa::avx2) return detail::x86::avx2::compiled(body);
#endif
    body();
  }

  template <class T>
  static std::uint32_t peak_of(const T* values, std::size_t count) {
    std::uint32_t peak = 0;
    for (std::size_t i = 0; i < count; ++i) peak = larger(peak, magnitude_bits(widen(values[i])));
    return peak;
  }

  /// Fills `scales` for a format with blocks, and else uses the first.
  template <class T>
  static void narrow_run(detail::QuantizedRow format, const T* values, std::size_t run, Scale* scales,
                         std::uint8_t* codes) {
    float scaled[kRunValues];
    const std::size_t step = format.has_blocks() ? format.block_values() : run;
    for (std::size_t at = 0; at < run; at += step, ++scales) {
      const std::size_t count = std::min(step, run - at);
      if (format.has_blocks()) *scales = ScaleRule(format).of(peak_of(values + at, count));
      const float multiplier = scales->multiplier;
      for (std::size_t i = at; i < at + count; ++i) scaled[i] = nan_if_infinite(widen(values[i]) * multiplier);
    }
    if (format.is_fp4()) {
      for (std::size_t i = 0; i < run / 2; ++i) {
        codes[i] = static_cast<std::uint8_t>(narrow_e2m1(scaled[2 * i]) | narrow_e2m1(scaled[2 * i + 1]) << 4);
      }
    } else {
      for (std::size_t i = 0; i < run; ++i) codes[i] = static_cast<std::uint8_t>(narrow_e4m3(scaled[i]));
    }
  }

  template <class T>
  static void sum_block(const Fp8Terms& terms, std::size_t at, std::size_t count, T* to) {
    float sums[128] = {};
    for (int row = 0; row < terms.fp8_count; ++row) {
      const auto* codes = reinterpret_cast<const std::uint8_t*>(terms.rows[row]) + at;
      const auto* scales = reinterpret_cast<const float*>(terms.rows[row] + terms.scales_offset);
      const float scale = terms.scales_offset != 0 ? scales[at / 128] : 1;
      const float weight = terms.weights != nullptr ? terms.weights[row] : 1;
      // As one loop, GCC fuses it with the next row's and gives up on vectors.
      float values[128];
      for (std::size_t i = 0; i < count; ++i) values[i] = widen_e4m3(codes[i]) * scale;
      for (std::size_t i = 0; i < count; ++i) sums[i] = multiply_add(weight, values[i], sums[i]);
    }
    for (int row = terms.fp8_count; row < terms.count; ++row) {
      const T* values = reinterpret_cast<const T*>(terms.rows[row]) + at;
      for (std::size_t i = 0; i < count; ++i) sums[i] += widen(values[i]);
    }
    for (std::size_t i = 0; i < count; ++i) to[i] = narrow<T>(sums[i]);
  }

  Isa isa_;
};

}  // namespace warpwire::inline WW_TARGET::target
