// Every layout with every format equals the reference, bit for bit.
#include "bench/router_log.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

constexpr std::array kFormats{Quantize::none,
                              Quantize::fp8_per_token,
                              Quantize::fp8_block128,
                              Quantize::fp8_block128_pow2,
                              Quantize::fp8_block128_ue8m0,
                              Quantize::mxfp8,
                              Quantize::mxfp4};
constexpr std::array kFormatsBack{Quantize::none, Quantize::fp8_cast, Quantize::fp8_block128};
constexpr std::array kDtypes{Dtype::bf16, Dtype::f16, Dtype::f32};

/// Each layout meets each format out in both scale orders, and each format back. The other choices take turns.
void for_each_mix(MoeOptions options, const std::function<void(const MoeOptions&, Manner)>& check) {
  int turn = 0;
  for (const Layout layout : kLayouts) {
    for (const Quantize format : kFormats) {
      for (const ScaleOrder order : {ScaleOrder::row, ScaleOrder::column}) {
        ++turn;
        if (under_test().slow && turn % 3 != 0) continue;
        options.layout = layout;
        options.alignment = layout == Layout::experts && turn % 3 != 0 ? 8 : 1;
        options.quantize = format;
        options.scale_order = order;
        options.scale_bytes = format == Quantize::none ? 12 : 0;
        options.extra_bytes = turn % 4 == 0 ? 0 : turn;
        options.combine_quantize = kFormatsBack[turn / 2 % 3];
        options.dtype = kDtypes[turn % 5 % 3];
        options.zero_unused = turn % 5 == 0;
        check(options, {.wide_ids = turn % 3 == 1,
                        .halves = turn % 4 >= 2,
                        .into_out = turn % 7 == 3,
                        .weighted = layout != Layout::tokens && turn % 5 < 3,
                        .biases = turn % 3});
      }
    }
  }
}

TEST(MoeFormats, EveryLayoutAndFormatIsExactEagerlyAndFromGraphs) {
  const std::vector<int> small{1, 0, 1};
  const std::vector<int> large{13, 9, 12};
  for_each_mix({.num_experts = 11, .top_k = 4, .hidden = 672, .max_tokens = 16},
               [&](const MoeOptions& options, Manner manner) {
                 check_graphs(options, {large, small, large, small, large}, manner);
               });
}

TEST(MoeFormats, EveryLayoutAndFormatIsExactOnARouterLog) {
  if (under_test().routing_log.empty()) GTEST_SKIP() << "It needs --routing=FILE.";
  constexpr int kRanks = 8;
  const bench::Choices log = bench::read_router_log(under_test().routing_log, 64, 8);
  std::vector<std::vector<int>> counts;
  std::vector<std::size_t> starts{0};
  while (starts.back() * 8 < log.ids.size()) {
    counts.emplace_back(kRanks, std::array{128, 1, 16, 128}[counts.size() % 4]);
    starts.push_back(starts.back() + static_cast<std::size_t>(kRanks) * counts.back()[0]);
  }
  const auto router_of = [&](int round) -> Router {
    return [&, round](int rank, int token, int slot) {
      const std::size_t index = (starts[round] + static_cast<std::size_t>(rank) * counts[round][0] + token) * 8 + slot;
      return index < log.ids.size() ? log.ids[index] : -1;
    };
  };
  for_each_mix({.num_experts = 64, .top_k = 8, .hidden = 144, .max_tokens = 128},
               [&](const MoeOptions& options, Manner manner) { check_graphs(options, counts, manner, router_of); });
}

TEST(MoeFormats, RowsOfAnyLengthAndAlignmentAreQuantised) {
  int turn = 0;
  for (const int hidden : {2, 7, 130, 2880, 7168}) {
    for (const Quantize format : std::span(kFormats).subspan(1)) {
      if (hidden % 2 != 0 && format == Quantize::mxfp4) continue;
      ++turn;
      check_rounds({.num_experts = 4,
                    .top_k = 3,
                    .hidden = hidden,
                    .max_tokens = 7,
                    .dtype = kDtypes[turn % 5 % 3],
                    .layout = kLayouts[turn / 4 % 3],
                    .quantize = format,
                    .combine_quantize = kFormatsBack[1 + turn / 3 % 2]},
                   {{7, hidden > 1000 ? 1 : 7}},
                   {.in_output = turn % 2 == 0, .skew = turn % 4 == 1 ? 4U : 0U, .biases = turn % 2});
    }
  }
}

TEST(MoeFormats, QuantisedRowsAndExtraBytesPassThroughUnchanged) {
  // NVFP4 has an e4m3 scale for each 16 values. Its global scale travels as extra bytes.
  for (const Layout layout : kLayouts) {
    check_rounds({.num_experts = 6,
                  .top_k = 3,
                  .hidden = 2880,
                  .max_tokens = 9,
                  .dtype = Dtype::fp4,
                  .scale_bytes = 180,
                  .extra_bytes = 4,
                  .layout = layout},
                 {{9, 2, 5}});
  }
}

}  // namespace
}  // namespace warpwire::test
