// Exchanges that share a window, and bounds on the rows.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kDecode{.num_experts = 12,
                         .top_k = 4,
                         .hidden = 256,
                         .max_tokens = 8,
                         .layout = Layout::experts_padded,
                         .quantize = Quantize::fp8_block128,
                         .buffers = 2};
const MoeOptions kPrefill{.num_experts = 12, .top_k = 4, .hidden = 2048, .max_tokens = 60, .dtype = Dtype::f32};
const MoeOptions kDraft{
    .num_experts = 5, .top_k = 2, .hidden = 96, .max_tokens = 4, .dtype = Dtype::f16, .expert_ranks = {2, 2, 0, 2, 0}};

MoeOptions in(const Window& window, MoeOptions options) {
  options.memory = &window;
  return options;
}

Window window_for(Communicator& comm, const MoeOptions& largest = kPrefill) {
  return comm.allocate(bytes_needed(comm, largest));
}

TEST(MoeMemory, DecodePrefillAndADraftLayerShareOneWindow) {
  on_ranks(3, [&](Communicator& comm) {
    const Window window = window_for(comm);
    std::array rigs{MoeRig(comm, in(window, kDecode), {.weighted = true}),
                    MoeRig(comm, in(window, kPrefill), {.in_output = false}),
                    MoeRig(comm, in(window, kDraft), {.wide_ids = true, .halves = true, .biases = 1})};
    int seed = 0;
    for (const int which : {0, 1, 2, 0, 0, 2, 1, 0, 1, 1, 2}) {
      MoeRig& rig = rigs[which];
      if (which == 0) rig.manner.buffer = 1 - rig.manner.buffer;
      const int most = rig.options.max_tokens;
      ++seed;
      const Dispatched got = rig.round(Batch(rig.options, {under_test().is_fiber() ? 3 : most, seed % 4, 2}, seed));
      const std::byte* start = window.view().data();
      EXPECT_TRUE(got.tokens >= start && got.output < start + window.nbytes());
    }
  });
}

TEST(MoeMemory, CreationInAWindowIsLocalAndLegalDuringCapture) {
  const Batch batch(kDraft, {4, 1, 3}, 1);
  on_ranks(3, [&](Communicator& comm) {
    const Window window = window_for(comm);
    MoeRig rig(comm, in(window, kDraft), {.in_output = false});
    // More than there is room for at once, and on one rank alone.
    for (int i = 0; comm.rank() == 1 && i < 2000; ++i) MoeExchange(comm, in(window, kDecode));
    Dispatched got;
    const auto graph = backend_of(comm).capture(comm.stream(), [&] {
      rig.moe = MoeExchange(comm, in(window, kDraft));
      rig.combine(got = rig.dispatch(batch.tokens(comm.rank())));
    });
    comm.barrier();
    for (int replay = 1; replay <= 2; ++replay) {
      rig.upload_inputs(batch);
      rig.upload_results(batch, got);
      graph(comm.stream());
      rig.expect_received(batch, got);
      rig.expect_sums(batch);
    }
    const std::vector<std::int32_t> counts = batch.received(comm.rank()).expert_counts;
    for (std::size_t i = 0; i < counts.size(); ++i)
      EXPECT_EQ(download<std::int64_t>(comm, rig.moe.expert_totals() + i, 1)[0], 2 * counts[i]);
    comm.barrier();
  });
}

TEST(MoeMemory, AWindowThatWillNotDoIsRefusedAndNothingIsLost) {
  on_ranks(2, [&](Communicator& comm) {
    const Window small = comm.allocate(4096);
    expect_error<InvalidArgument>([&] { MoeExchange(comm, in(small, kDecode)); },
                                  {"4096 bytes", std::to_string(bytes_needed(comm, kDecode))});
    Communicator other = comm.split(0);
    const Window foreign = window_for(other, kDecode);
    expect_error<InvalidArgument>([&] { MoeExchange(comm, in(foreign, kDecode)); }, {"another communicator"});
    const Window window = window_for(comm, kDecode);
    std::vector<MoeExchange> many;
    expect_error<OutOfMemory>(
        [&] {
          while (many.size() < 100000) many.emplace_back(comm, in(window, kDecode));
        },
        {"tables need", "Close some"});
    many.clear();
    MoeRig(comm, in(window, kDecode)).round(Batch(kDecode, {3, 4}, 1));
  });
}

TEST(MoeMemory, RanksThatDisagreeFailAtTheDispatch) {
  const std::vector<std::pair<std::function<void(MoeOptions&)>, std::string>> differences{
      {[](MoeOptions& o) { o.num_experts = 24; }, "has other"},
      {[](MoeOptions& o) { o.layout = Layout::tokens; }, "other options"},
      {[](MoeOptions& o) { o.expert_ranks = {0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1}; }, "other expert_ranks"}};
  for (const auto& difference : differences) {
    on_ranks(2, [&](Communicator& comm) {
      const Window window = window_for(comm);
      MoeOptions options = in(window, kDecode);
      if (comm.rank() == 1) difference.first(options);
      MoeRig rig(comm, options);
      expect_disagreement([&] { rig.dispatch(2), comm.synchronize(); }, difference.second);
    });
  }
}

TEST(MoeMemory, WhatAnotherExchangeHasOverwrittenIsStale) {
  MoeOptions prefill = kPrefill;
  prefill.max_tokens = 200;
  for (const int buffer : {0, 1}) {
    on_ranks(1, [&](Communicator& comm) {
      const Window window = window_for(comm, prefill);
      MoeRig decode(comm, in(window, kDecode), {.buffer = buffer});
      MoeRig large(comm, in(window, prefill));
      const Dispatched got = decode.dispatch(2);
      large.dispatch(2);
      expect_error<InvalidArgument>([&] { decode.combine(got), comm.synchronize(); }, {"stale", "another exchange"});
    });
  }
  on_ranks(1, [&](Communicator& comm) {
    const Window window = window_for(comm, prefill);
    MoeOptions draft = kDraft;
    draft.expert_ranks.clear();
    MoeRig decode(comm, in(window, kDecode), {.buffer = 1});
    MoeRig small(comm, in(window, draft));
    MoeRig large(comm, in(window, prefill));
    const PendingDispatch sent =
        decode.moe.dispatch_send({decode.x, 2}, decode.typed_ids(2), decode.dispatch_options(2));
    small.round(Batch(draft, {3}, 1));
    expect_error<InvalidArgument>([&] { large.dispatch(2), comm.synchronize(); },
                                  {"lies over a buffer of another exchange"});
  });
}

TEST(MoeMemory, ACombineByAnExchangeJustLikeItMakesADispatchStaleToo) {
  on_ranks(1, [&](Communicator& comm) {
    const Window window = window_for(comm);
    MoeRig first(comm, in(window, kPrefill));
    MoeRig twin(comm, in(window, kPrefill));
    const Dispatched got = first.dispatch(2);
    twin.moe.combine({twin.y, 2}, got.routing(), twin.out);
    expect_error<InvalidArgument>([&] { first.combine(got), comm.synchronize(); }, {"stale", "another exchange"});
  });
}

TEST(MoeMemory, AGraphThatOutlivesItsExchangeIsRefused) {
  on_ranks(1, [&](Communicator& comm) {
    const Window window = window_for(comm);
    MoeRig rig(comm, in(window, kPrefill));
    const auto graph = backend_of(comm).capture(comm.stream(), [&] { rig.dispatch(2); });
    rig.moe.close();
    comm.synchronize();
    const MoeExchange heir(comm, in(window, kDecode));
    expect_error<InvalidArgument>([&] { graph(comm.stream()), comm.synchronize(); }, {"exchange has been closed"});
  });
}

TEST(MoeMemory, AnOverflowOverwritesNothingAndEveryRankIsTold) {
  // Each layout's capacity just holds 3 tokens from each rank, which all go to experts 2 and 3, on rank 1.
  for (const auto& [layout, alignment, capacity, need] :
       {std::tuple(Layout::tokens, 1, 9, 10), {Layout::experts, 3, 18, 24}, {Layout::experts_padded, 1, 9, 10}}) {
    const MoeOptions options{.num_experts = 6,
                             .top_k = 2,
                             .hidden = 64,
                             .max_tokens = 8,
                             .layout = layout,
                             .alignment = alignment,
                             .capacity = capacity,
                             .zero_unused = true};
    const Router router = [](int, int, int slot) { return 2 + slot; };
    const std::vector<std::string> phrases{"rank 1 needs " + std::to_string(need) + " rows",
                                           "room for " + std::to_string(capacity)};
    on_ranks(3, [&](Communicator& comm) {
      MoeRig rig(comm, options);
      EXPECT_EQ(rig.moe.capacity(), options.capacity);
      const Dispatched got = rig.round(Batch(options, {3, 3, 3}, 1, router));
      const Bytes before = download<std::uint8_t>(comm, got.tokens, got.rows * 128);
      const Batch batch(options, {3, 3, 4}, 2, router);
      rig.upload_inputs(batch);
      comm.barrier();
      // A rank that is slow to look is told the same as the others.
      if (comm.rank() == 0) rig.kernels.delay(0.05);
      expect_error<CapacityExceeded>([&] { rig.dispatch(batch.tokens(comm.rank())), comm.synchronize(); }, phrases);
      EXPECT_TRUE(same(peek<std::uint8_t>(comm, got.tokens, before.size()), before));
      EXPECT_EQ(peek(comm, got.count, 1)[0], 0);
      EXPECT_TRUE(same(peek(comm, got.expert_counts, 2), {0, 0}));
      EXPECT_TRUE(same(peek(comm, got.expert_offsets, 3), {0, 0, 0}));
    });
  }
}

TEST(MoeMemory, AnOutThatIsTooShortOverflowsOnEveryRank) {
  const MoeOptions options{.num_experts = 2, .top_k = 1, .hidden = 8, .max_tokens = 8};
  const Batch batch(options, {4, 3}, 1, [](int, int, int) { return 1; });
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.into_out = true});
    rig.upload_inputs(batch);
    const int tokens = batch.tokens(comm.rank());
    const auto into = [&](int rows) {
      const RowBuffer out = comm.rank() == 0 ? RowBuffer{} : RowBuffer{rig.taken, rows};
      rig.moe.dispatch({rig.x, tokens}, rig.typed_ids(tokens), {.out = out});
      comm.synchronize();
    };
    into(7);
    const Bytes rows = batch.received(comm.rank()).tokens;
    EXPECT_TRUE(same(download<std::uint8_t>(comm, rig.taken, rows.size()), rows));
    expect_error<CapacityExceeded>([&] { into(6); }, {"rank 1 needs 7 rows", "room for 6"});
  });
}

TEST(MoeMemory, ACallsMaxTokensMustHoldItsBatchAndBeTheSameOnAllRanks) {
  for (const auto& mistake :
       {std::pair(2, "3 tokens, but this call has max_tokens=2"), {9, "max_tokens=9 is not in [1, 8]"}}) {
    on_ranks(1, [&](Communicator& comm) {
      expect_error<InvalidArgument>([&] { MoeRig(comm, kDecode, {.max_tokens = mistake.first}).dispatch(3); },
                                    {mistake.second});
    });
  }
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, kDecode, {.max_tokens = 4 + comm.rank()});
    expect_disagreement([&] { rig.dispatch(2), comm.synchronize(); }, "max_tokens=5");
  });
}

}  // namespace
}  // namespace warpwire::test
