// The exchange gives the reference's rows, whatever the shape.
#include "comm/shareable.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

std::vector<int> each(int ranks, int tokens) { return std::vector<int>(ranks, tokens); }  // NOLINT(*-braced-init-list)

TEST(MoeShapes, EveryTopKAndAwkwardTokenCount) {
  for (const int top_k : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 31, 32}) {
    check_rounds({.num_experts = 48, .top_k = top_k, .hidden = 40, .max_tokens = 65, .scale_bytes = 4},
                 {each(3, 65), each(3, 1), each(3, 10), each(3, 11)},
                 {.wide_ids = top_k % 2 == 0, .in_output = top_k % 3 != 0});
  }
}

TEST(MoeShapes, AnyHiddenSizeTopKAndRankCountWorksUnpadded) {
  const std::array top_ks{1, 6, 9, 16};
  std::size_t turn = 0;
  for (const int hidden : {1, 7, 2880, 3584, 7168, 16384}) {
    for (const int ranks : {1, 3, 6}) {
      ++turn;
      check_rounds({.num_experts = 60, .top_k = top_ks[turn % 4], .hidden = hidden, .max_tokens = 5},
                   {each(ranks, 5), each(ranks, 2)}, {.in_output = turn % 5 != 0});
    }
  }
}

TEST(MoeShapes, ExpertsNeedNotDivideAmongRanks) {
  for (const int experts : {60, 5, 1}) {
    check_rounds({.num_experts = experts, .top_k = 6, .hidden = 64, .max_tokens = 9}, {{9, 3, 0, 9, 1, 8, 2, 9}});
  }
}

TEST(MoeShapes, ThousandsOfExpertsAreAllCounted) {
  check_rounds({.num_experts = 5003, .top_k = 32, .hidden = 8, .max_tokens = 70, .blocks = 2}, {{70, 41}, {3, 70}});
}

TEST(MoeShapes, EveryDtypeTravelsAndIsSummedExactly) {
  const std::vector<std::pair<Dtype, int>> dtypes_and_scales{
      {Dtype::f32, 0},          {Dtype::f16, 0},      {Dtype::bf16, 0}, {Dtype::fp8_e4m3, 224},
      {Dtype::fp8_e4m3fnuz, 4}, {Dtype::fp8_e5m2, 7}, {Dtype::fp4, 90}};
  for (const auto& [dtype, scale_bytes] : dtypes_and_scales) {
    for (const int hidden : {1024, 330}) {
      check_rounds({.num_experts = 16,
                    .top_k = 8,
                    .hidden = hidden,
                    .max_tokens = 6,
                    .dtype = dtype,
                    .scale_bytes = scale_bytes},
                   {{6, 5, 6, 1}});
    }
  }
  check_rounds(
      {.num_experts = 8, .top_k = 4, .hidden = 96, .max_tokens = 6, .dtype = Dtype::fp4, .combine_dtype = Dtype::f32},
      {{6, 5, 6}});
}

TEST(MoeShapes, CallersRowsNeedOnlyTheAlignmentOfTheirElements) {
  for (const std::size_t skew : {2, 4, 8}) {
    check_rounds({.num_experts = 8, .top_k = 3, .hidden = 512, .max_tokens = 7, .scale_bytes = 16}, {{7, 4, 7}},
                 {.in_output = false, .skew = skew});
  }
}

TEST(MoeShapes, BatchesOfSeveralTilesKeepTheirOrder) {
  for (const int blocks : {1, 5}) {
    check_rounds({.num_experts = 8, .top_k = 2, .hidden = 8, .max_tokens = 17000, .blocks = blocks},
                 {{17000, 8193}, {7, 8192}});
  }
}

// The bulk path gathers them for 32 tokens at a time, if they are few, and whole units at aligned addresses.
TEST(MoeShapes, SideBytesFollowTheirRowsInBatchesOfAnyLength) {
  struct Sides {
    int scale_bytes;
    int extra_bytes;
    std::size_t skew;
  };
  const int longest = under_test().is_fiber() ? 100 : 8300;
  for (const Sides sides : {Sides{224, 0, 0}, {16, 512, 0}, {0, 48, 0}, {16, 528, 0}, {32, 4, 0}, {32, 16, 4}}) {
    check_rounds({.num_experts = 9,
                  .top_k = 3,
                  .hidden = 8,
                  .max_tokens = longest,
                  .scale_bytes = sides.scale_bytes,
                  .extra_bytes = sides.extra_bytes,
                  .local_ids = sides.extra_bytes == 0,
                  .blocks = 3},
                 {{31, 32, 33}, {97, 0, longest}}, {.skew = sides.skew});
  }
}

TEST(MoeShapes, TheStandardShapeIsExact) {
  const int tokens = under_test().scaled(128);
  check_rounds({.num_experts = 256,
                .top_k = 8,
                .hidden = 7168,
                .max_tokens = tokens,
                .dtype = Dtype::fp8_e4m3,
                .scale_bytes = 224},
               {each(8, tokens)}, {.in_output = false});
}

TEST(MoeShapes, ATokenCanReachThirtyTwoOfManyRanks) {
  // A GPU runs at most 32 streams of one process at once.
  const int most_threads = under_test().is_gpu() ? 32 : kMaxLocalRanks;
  const int ranks = under_test().rank_per_process ? 8 : most_threads;
  std::vector<int> tokens(ranks, under_test().is_fiber() ? 0 : 2);
  tokens.front() = tokens.back() = 3;
  check_rounds({.num_experts = 2 * ranks, .top_k = 32, .hidden = 16, .max_tokens = 3}, {tokens}, {},
               [&](int rank, int token, int slot) { return 2 * (ranks - 1 - (rank + token * 17 + slot * 5) % ranks); });
}

TEST(MoeShapes, IdleRanksAndEmptyRoundsFinish) {
  const MoeOptions options{.num_experts = 8, .top_k = 2, .hidden = 32, .max_tokens = 4, .scale_bytes = 4};
  for (const bool in_output : {true, false}) {
    check_rounds(options, {{1, 0, 0, 0}, {0, 0, 0, 0}, {4, 4, 4, 4}, {0, 0, 0, 0}, {2, 4, 1, 3}},
                 {.in_output = in_output});
  }
  check_rounds(options, {{4, 4, 4, 4}, {3, 0, 1, 2}}, {},
               [](int rank, int token, int slot) { return (rank + token + slot) % 6; });
}

TEST(MoeShapes, EveryTokenMayGoToTheSameExperts) {
  check_rounds({.num_experts = 64, .top_k = 8, .hidden = 128, .max_tokens = 33}, {each(8, 33), each(8, 33)}, {},
               [](int, int, int slot) { return 7 - slot; });
}

TEST(MoeShapes, CombineOfAllSkippedSlotsIsZero) {
  check_rounds({.num_experts = 4, .top_k = 3, .hidden = 256, .max_tokens = 6}, {{6, 6}}, {},
               [](int, int token, int slot) { return token % 2 == 0 ? -1 : slot; });
}

TEST(MoeShapes, WeightsAreOptional) {
  check_rounds({.num_experts = 4, .top_k = 2, .hidden = 16, .max_tokens = 6}, {{6, 0, 2}}, {.weights = false});
}

TEST(MoeShapes, EachRankGetsIdsOfItsOwnWidth) {
  const MoeOptions options{.num_experts = 9, .top_k = 4, .hidden = 16, .max_tokens = 12};
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, options);
    for (int round = 0; round < 6; ++round) {
      rig.manner.wide_ids = (comm.rank() + round / 2) % 2 == 0;
      rig.round(Batch(options, each(3, 12 - 2 * round), round));
    }
  });
}

TEST(MoeShapes, AnyBoundOnBlocksGivesTheSameBits) {
  for (const int blocks : {1, 2, 3, 7, 21, 100000}) {
    const int hidden = under_test().name == "cpu" ? 16384 : 1024;  // A CPU adds a thread for each megabyte.
    const MoeOptions options{
        .num_experts = 8, .top_k = 4, .hidden = hidden, .max_tokens = 40, .dtype = Dtype::f32, .blocks = blocks};
    // Two ranks' share of a small CPU is one block, so it gets as many units as a GPU has.
    const auto roomy = [](detail::CommSetup& setup) { setup.make_backend = make_roomy_backend; };
    for (const std::vector<int>& tokens : {std::vector{40}, std::vector{40, 29}}) {
      on_ranks(static_cast<int>(tokens.size()),
               [&](Communicator& comm) {
                 MoeRig(comm, options, {.in_output = blocks % 2 == 0}).round(Batch(options, tokens, 1));
               },
               {.customise = roomy});
    }
  }
}

TEST(MoeShapes, TheStandardShapeTakesAtMost24MiB) {
  WW_SKIP_ACROSS_NODES("Between nodes, staging takes more.");
  const MoeOptions options{
      .num_experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 128, .dtype = Dtype::fp8_e4m3, .scale_bytes = 224};
  const std::size_t needed = MoeExchange::bytes_needed(8, options);
  EXPECT_LE(needed, std::size_t{24} << 20);
  on_ranks(8, [&](Communicator& comm) {
    MoeExchange moe(comm, options);
    const Dispatched got = moe.dispatch({}, nullptr);
    const auto memory = detail::Shareable::find(backend_of(comm), got.tokens);
    EXPECT_EQ(memory->allocation.bytes, needed);
    EXPECT_LE(static_cast<std::byte*>(got.output) + moe.capacity() * 7168 * 2, memory->base + needed);
    comm.barrier();
  });
}

}  // namespace
}  // namespace warpwire::test
