// The expert layouts, at awkward shapes, and what a combine may add.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

constexpr std::array kExpertLayouts{Layout::experts, Layout::experts_padded};

TEST(MoeLayouts, AnyTopKRankCountAndHiddenSizeWorks) {
  int turn = 0;
  for (const auto& [ranks, top_k, hidden] : {std::tuple(1, 1, 1), {3, 9, 7}, {6, 16, 2880}, {2, 32, 64}, {8, 6, 33}}) {
    for (const Layout layout : kExpertLayouts) {
      ++turn;
      check_rounds({.num_experts = 60,
                    .top_k = top_k,
                    .hidden = hidden,
                    .max_tokens = 5,
                    .scale_bytes = turn,
                    .layout = layout,
                    .alignment = layout == Layout::experts ? turn : 1},
                   {std::vector(ranks, 5), std::vector(ranks, 0), std::vector(ranks, 1)},
                   {.in_output = turn % 4 < 2, .weighted = turn % 3 != 0, .biases = top_k == 32 ? 2 : 0});
    }
  }
}

TEST(MoeLayouts, BatchesOfSeveralTilesKeepTheirOrder) {
  // A tile holds 320 tokens with 256 experts, and 32 with the most.
  check_rounds({.num_experts = 256,
                .top_k = 2,
                .hidden = 8,
                .max_tokens = 700,
                .layout = Layout::experts,
                .alignment = 4,
                .blocks = 3},
               {{700, 320}, {641, 1}});
  check_rounds({.num_experts = 1536, .top_k = 3, .hidden = 8, .max_tokens = 100, .layout = Layout::experts},
               {{100, 33, 64}});
}

TEST(MoeLayouts, EveryTokenMayGoToTheSameExperts) {
  // Rank 0 then arranges more rows than a block lists at once.
  const int tokens = under_test().is_fiber() ? 70 : 300;
  for (const Layout layout : kExpertLayouts) {
    check_rounds({.num_experts = 32,
                  .top_k = 8,
                  .hidden = 32,
                  .max_tokens = tokens,
                  .scale_bytes = 8,
                  .layout = layout,
                  .scale_order = ScaleOrder::column,
                  .blocks = 2},
                 {std::vector(4, tokens)}, {.weighted = true}, [](int, int, int slot) { return slot; });
  }
}

TEST(MoeLayouts, TheStandardShapeIsExact) {
  const int tokens = under_test().is_gpu() && !under_test().slow ? 128 : 2;
  check_rounds({.num_experts = 256,
                .top_k = 8,
                .hidden = 7168,
                .max_tokens = tokens,
                .layout = Layout::experts,
                .alignment = 16,
                .quantize = Quantize::fp8_block128,
                .scale_order = ScaleOrder::column},
               {std::vector(8, tokens)}, {.in_output = false, .weighted = true, .biases = 1});
}

TEST(MoeLayouts, AnyBoundOnBlocksGivesTheSameBits) {
  for (const int blocks : {1, 2, 7, 1000}) {
    const MoeOptions options{.num_experts = 9,
                             .top_k = 4,
                             .hidden = under_test().is_fiber() ? 512 : 4096,
                             .max_tokens = 40,
                             .dtype = Dtype::f32,
                             .layout = Layout::experts,
                             .alignment = 2,
                             .zero_unused = true,
                             .blocks = blocks};
    const auto roomy = [](detail::CommSetup& setup) { setup.make_backend = make_roomy_backend; };
    on_ranks(3,
             [&](Communicator& comm) {
               MoeRig(comm, options, {.in_output = false, .halves = blocks % 2 == 0, .weighted = true, .biases = 1})
                   .round(Batch(options, {40, 0, 33}, 1));
             },
             {.customise = roomy});
  }
}

TEST(MoeLayouts, ATokenWithNoSlotsGetsItsBiases) {
  check_rounds({.num_experts = 4, .top_k = 2, .hidden = 96, .max_tokens = 4}, {{4, 3}}, {.biases = 2},
               [](int, int, int) { return -1; });
}

TEST(MoeLayouts, ABiasMayBeOutItself) {
  const MoeOptions options{.num_experts = 4, .top_k = 2, .hidden = 96, .max_tokens = 4};
  const Batch batch(options, {4, 3}, 1);
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.biases = 2});
    const Dispatched got = rig.round(batch);
    for (const int turn : {0, 1, 2, 3}) {
      upload(comm, rig.out, batch.bias(comm.rank(), turn % 2));
      CombineOptions with = rig.combine_options();
      with.bias[turn % 2] = rig.out;
      const Rows y{got.output, got.rows};
      turn < 2 ? rig.moe.combine(y, got, rig.out, with)
               : rig.moe.combine_recv(rig.moe.combine_send(y, got, rig.out, with));
      rig.expect_sums(batch);
    }
  });
}

TEST(MoeLayouts, ABiasThatOnlyOverlapsOutIsRefused) {
  on_ranks(1, [&](Communicator& comm) {
    MoeRig rig(comm, {.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 4});
    const Dispatched got = rig.dispatch(2);
    expect_error<InvalidArgument>(
        [&] { rig.moe.combine({got.output, got.rows}, got, rig.out, {.bias = {rig.out + 2}}); },
        {"bias", "overlaps out"});
  });
}

TEST(MoeLayouts, WeightsInACombineOfLayoutTokensAreRefused) {
  on_ranks(1, [&](Communicator& comm) {
    MoeRig rig(comm, {.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 4}, {.weighted = true});
    expect_error<InvalidArgument>([&] { rig.combine(rig.dispatch(1)); }, {"weights are for the expert layouts"});
  });
}

TEST(MoeLayouts, ASavedRoutingCarriesRowsAndSlotValuesInEveryLayout) {
  for (const Layout layout : kExpertLayouts) {
    const MoeOptions options{.num_experts = 7,
                             .top_k = 4,
                             .hidden = 48,
                             .max_tokens = 20,
                             .layout = layout,
                             .alignment = layout == Layout::experts ? 4 : 1};
    MoeOptions wider = options;
    wider.hidden = 80;
    wider.dtype = Dtype::f32;
    const std::vector<int> counts{9, 0, 6};
    on_ranks(3, [&](Communicator& comm) {
      const int me = comm.rank();
      MoeRig rig(comm, options, {.max_tokens = 9});
      MoeRig other(comm, wider, {.in_output = false, .weighted = true});
      const Routing saved = rig.round(Batch(options, counts, 1).bounded(9)).routing();
      rig.round(Batch(options, {3, 9, 9}, 2).bounded(9));

      const Batch batch = Batch(wider, counts, 1).bounded(9).with_new_rows(3);
      other.upload_inputs(batch);
      const Dispatched got = other.moe.dispatch({other.x, counts[me]}, saved, other.dispatch_options(counts[me]));
      other.expect_received(batch, got);
      other.upload_results(batch, got);
      other.moe.combine({other.y, got.rows}, saved, other.out, other.combine_options());
      other.expect_sums(batch);

      // Each row's value is its expert's id.
      Floats values(got.rows, NAN);
      for (const RowInUse& row : batch.arrivals(me)) values[row.row] = static_cast<float>(row.group + 1);
      upload(comm, other.y, values);
      other.moe.combine_weights({other.y, got.rows}, saved, reinterpret_cast<float*>(other.out));
      Floats expected;
      for (const std::int64_t id : batch.ids(me)) expected.push_back(static_cast<float>(id + 1));
      EXPECT_TRUE(same(download<float>(comm, other.out, expected.size()), expected));
    });
  }
}

TEST(MoeLayouts, AReplayPutsItsRowsWhereTheRoutingHasThemOrIsRefused) {
  const MoeOptions padded{.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 4, .layout = Layout::experts_padded};
  on_ranks(1, [&](Communicator& comm) {
    MoeOptions options = padded;
    const Routing narrow = MoeRig(comm, options).dispatch(2).routing();
    options.max_tokens = 16;
    MoeRig wide(comm, options);
    EXPECT_EQ(wide.moe.dispatch({wide.x, 2}, narrow).capacity, 4);
    options.layout = Layout::experts;
    const Routing packed = MoeRig(comm, options).dispatch(2).routing();
    options.alignment = 8;
    MoeRig aligned(comm, options);
    expect_error<InvalidArgument>([&] { aligned.moe.dispatch({aligned.x, 2}, packed), comm.synchronize(); },
                                  {"alignment=1", "has 8"});
  });
}

TEST(MoeLayouts, ARoutingOfAnotherLayoutIsRefused) {
  on_ranks(1, [&](Communicator& comm) {
    MoeRig tokens(comm, {.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 4});
    MoeRig experts(comm, {.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 4, .layout = Layout::experts});
    const Routing saved = tokens.dispatch(2).routing();
    expect_error<InvalidArgument>([&] { experts.moe.dispatch({experts.x, 2}, saved); },
                                  {R"(layout "tokens")", R"("experts")"});
  });
}

}  // namespace
}  // namespace warpwire::test
