// The CPU's row operations, with each instruction set that this machine has.
#include <cmath>

#include "support/device.hpp"
#include "support/reference.hpp"
#include "warpwire/device/launcher.hpp"
#include "warpwire/device/quantize.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::test {
namespace {

namespace cpu = warpwire::target;

class CpuRows : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override {
    if (GetParam() > cpu::best_isa()) GTEST_SKIP() << "this CPU lacks the instructions";
  }
};

INSTANTIATE_TEST_SUITE_P(Each, CpuRows, ::testing::Values(cpu::Isa::portable, cpu::Isa::avx2, cpu::Isa::avx512));

std::byte* bytes_of(Bytes& bytes) { return reinterpret_cast<std::byte*>(bytes.data()); }

template <class T, RowPath kPath>
void expect_sum(cpu::Isa isa, Dtype dtype, std::vector<Bytes> rows, std::size_t bytes) {
  std::vector<const std::byte*> from;
  from.reserve(rows.size());
  for (Bytes& row : rows) from.push_back(bytes_of(row));
  const Bytes expected = with_one_nan(dtype, sum_rows(dtype, rows, bytes));
  for (const std::size_t skew : {0, 4}) {
    Bytes out(bytes + 128, 0xee);
    const auto start = static_cast<std::ptrdiff_t>(-reinterpret_cast<std::uintptr_t>(out.data()) % 64 + skew);
    cpu::Rows<kPath>(0, isa).template sum<T>(from.data(), static_cast<int>(from.size()), bytes_of(out) + start, bytes);
    const auto end = out.begin() + start + std::ssize(expected);
    EXPECT_TRUE(same(with_one_nan(dtype, {out.begin() + start, end}), expected))
        << dtype_name(dtype) << ", " << rows.size() << " rows";
    EXPECT_EQ(*end, 0xee);
  }
}

template <RowPath kPath>
void expect_sums(cpu::Isa isa) {
  // Every 16-bit value is in the first row: subnormals, infinities and NaNs too. The size leaves a tail.
  constexpr std::size_t kBytes = 2 * 65536 + 44;
  std::vector<Bytes> rows;
  for (int count = 0; count <= 3; ++count) {
    expect_sum<float, kPath>(isa, Dtype::f32, rows, kBytes);
    expect_sum<Half, kPath>(isa, Dtype::f16, rows, kBytes);
    expect_sum<Bfloat16, kPath>(isa, Dtype::bf16, rows, kBytes);
    rows.push_back(random_bytes(kBytes, count));
    for (std::size_t i = 0; count == 0 && i < 65536; ++i) std::memcpy(&rows[0][2 * i], &i, 2);
  }
}

TEST_P(CpuRows, SumsEqualTheReferenceForEveryValue) {
  expect_sums<RowPath::vector>(GetParam());
  expect_sums<RowPath::bulk>(GetParam());
}

TEST_P(CpuRows, StreamingCopiesTakeAnySizeAndAlignment) {
  for (const std::uint32_t bytes : {0, 1, 31, 64, 100, 1000}) {
    for (std::size_t skew = 0; skew < 64; skew += 7) {
      Bytes from = random_bytes(bytes + 1, skew);
      Bytes out(2400, 0);
      Bytes expected = out;
      const std::array places{bytes_of(out) + skew, bytes_of(out) + 1200};
      cpu::Rows<RowPath::bulk> rows(0, GetParam());
      rows.copy(bytes_of(from) + 1, places.data(), 2, bytes);
      rows.finish();
      for (const std::size_t start : {skew, std::size_t{1200}}) std::copy_n(from.begin() + 1, bytes, &expected[start]);
      EXPECT_TRUE(same(out, expected));
    }
  }
}

template <class T>
void expect_quantized(cpu::Isa isa, Dtype dtype, Bytes row) {
  const Floats values = decode_row(dtype, row);
  const auto length = static_cast<std::uint32_t>(values.size());
  for (int index = 1; index <= static_cast<int>(Quantize::fp8_cast); ++index) {
    const auto format = static_cast<Quantize>(index);
    SCOPED_TRACE(::testing::Message() << dtype_name(dtype) << " to " << quantize_name(format));
    const Quantized expected = quantize(format, values);
    Quantized got{Bytes(expected.codes.size()), Bytes(expected.scales.size())};
    std::byte* place = bytes_of(got.codes);
    cpu::Quantizer(isa).quantize<T>({format, length}, bytes_of(row), {length, 0, length}, &place, 1,
                                    [&](int) { return bytes_of(got.scales); });
    EXPECT_TRUE(same(got.codes, expected.codes));
    EXPECT_TRUE(same(got.scales, expected.scales));
  }
}

TEST_P(CpuRows, QuantisingEqualsTheReferenceForEveryValue) {
  Bytes every(std::size_t{2} * 65536);
  for (std::size_t i = 0; i < 65536; ++i) std::memcpy(&every[2 * i], &i, 2);
  expect_quantized<Half>(GetParam(), Dtype::f16, every);
  expect_quantized<Bfloat16>(GetParam(), Dtype::bf16, every);
  for (int kind = 0; kind < 12; ++kind)
    expect_quantized<float>(GetParam(), Dtype::f32, hard_row(Dtype::f32, 2882, kind, kind));
}

TEST_P(CpuRows, WeightedSumsAreFusedAndKeepEveryNan) {
  constexpr int kValues = 300;
  const std::array weights{0.3F, -1.7F, std::bit_cast<float>(0x7fffffff)};
  std::array rows{hard_row(Dtype::bf16, kValues, 0, 1), hard_row(Dtype::bf16, kValues, 0, 2),
                  hard_row(Dtype::bf16, kValues, 0, 3)};
  const std::array<const std::byte*, 3> from{bytes_of(rows[0]), bytes_of(rows[1]), bytes_of(rows[2])};
  Floats sums(kValues);
  for (int count = 1; count <= 3; ++count) {
    const Floats last = decode_row(Dtype::bf16, rows[count - 1]);
    for (int i = 0; i < kValues; ++i) sums[i] = std::fma(weights[count - 1], last[i], sums[i]);
    Bytes out(rows[0].size());
    cpu::Rows<RowPath::vector>(0, GetParam())
        .sum<Bfloat16>(from.data(), count, bytes_of(out), out.size(), weights.data());
    EXPECT_TRUE(same(with_one_nan(Dtype::bf16, out), with_one_nan(Dtype::bf16, encode_row(Dtype::bf16, sums))));
  }
}

WW_KERNEL void count_blocks(std::uint32_t* total, int step) { cpu::device_add(total, step); }

TEST(CpuLauncher, RunsEveryBlockOnceAndRefusesAnEmptyGrid) {
  on_ranks(1, [](Communicator& comm) {
    const Launcher launch(comm, count_blocks);
    std::uint32_t total = 0;
    for (const int blocks : {1, 3, 700, 2}) launch({.blocks = blocks}, &total, 2);
    EXPECT_EQ(total, 2 * 706);
    expect_error<InvalidArgument>([&] { launch({.blocks = 0}, &total, 2); }, {"blocks=0"});
  });
}

}  // namespace
}  // namespace warpwire::test
