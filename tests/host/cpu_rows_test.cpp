// The CPU's row operations, with each instruction set that this machine has.
#include <cmath>

#include "support/device.hpp"
#include "support/reference.hpp"
#include "warpwire/device/launcher.hpp"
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

/// NaNs may differ in their bits.
Bytes with_one_nan(Dtype dtype, Bytes row) {
  const std::size_t width = dtype_bits(dtype) / 8;
  for (std::size_t at = 0; at < row.size(); at += width) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &row[at], width);
    if (std::isnan(decode(dtype, bits))) std::memset(&row[at], 0xff, width);
  }
  return row;
}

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
