// Experts may lie anywhere, and move between steps.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

MoeOptions options_of(Layout layout) {
  return {.num_experts = 9,
          .top_k = 3,
          .hidden = 64,
          .max_tokens = 10,
          .layout = layout,
          .alignment = layout == Layout::experts ? 2 : 1,
          .expert_ranks = {3, 0, 3, 3, 2, 0, 3, 3, 0},
          .local_ids = layout == Layout::tokens};
}

std::vector<std::int64_t> totals_of(MoeRig& rig) {
  return download<std::int64_t>(rig.comm, rig.moe.expert_totals(), rig.moe.local_experts().size());
}

TEST(MoePlacement, ExpertsMayLieUnevenlyAndARankMayHaveNone) {
  for (const Layout layout : kLayouts)
    check_rounds(options_of(layout), {{10, 7, 0, 3}, {1, 10, 10, 0}}, {.weighted = layout != Layout::tokens});
}

TEST(MoePlacement, ACapturedGraphFollowsTheExpertsAsTheyMove) {
  const std::vector<std::vector<int>> moves{
      {1, 1, 1, 1, 1, 2, 2, 0, 3}, {3, 2, 1, 0, 3, 2, 1, 0, 0}, {0, 0, 0, 0, 2, 2, 2, 2, 2}};
  for (const Layout layout : kLayouts) {
    const MoeOptions options = options_of(layout);
    on_ranks(4, [&](Communicator& comm) {
      const int me = comm.rank();
      MoeRig rig(comm, options, {.in_output = false});
      Dispatched got;
      const auto graph = backend_of(comm).capture(comm.stream(), [&] {
        got = rig.dispatch(10);
        // An engine that lets the number of a rank's experts grow has room for the most.
        if (layout == Layout::experts_padded) got.rows = 5 * got.capacity;
        rig.combine(got);
      });
      comm.barrier();
      std::size_t most = rig.moe.local_experts().size();
      for (std::size_t step = 0; step < moves.size(); ++step) {
        const Batch batch = Batch(options, {10, 10, 10, 10}, step).placed(moves[step]);
        rig.moe.set_expert_ranks(moves[step]);
        const std::size_t experts = batch.experts_of(me).size();
        EXPECT_EQ(rig.moe.local_experts(), batch.experts_of(me));
        rig.upload_inputs(batch);
        rig.upload_results(batch, got);
        graph(comm.stream());
        if (layout == Layout::experts_padded) got.rows = static_cast<std::int64_t>(experts) * got.capacity;
        rig.expect_received(batch, got);
        rig.expect_sums(batch);
        // A graph that was captured with more experts finds none of their tokens.
        most = std::max(most, experts);
        EXPECT_TRUE(same(download<std::int32_t>(comm, got.expert_counts + experts, most - experts),
                         std::vector<std::int32_t>(most - experts)));
        const std::vector<std::int32_t> counts = batch.received(me).expert_counts;
        EXPECT_TRUE(same(totals_of(rig), {counts.begin(), counts.end()}));
      }
      comm.barrier();
    });
  }
}

TEST(MoePlacement, TotalsAddUpOverBuffersButNotOverReplays) {
  for (const Layout layout : kLayouts) {
    MoeOptions options = options_of(layout);
    options.buffers = 2;
    on_ranks(4, [&](Communicator& comm) {
      MoeRig rig(comm, options);
      std::vector<std::int64_t> expected(rig.moe.local_experts().size());
      for (int round = 0; round < 4; ++round) {
        const Batch batch(options, {10, 4, 4, 4}, round);
        rig.manner.buffer = round % 2;
        rig.manner.halves = round >= 2;
        const Routing saved = rig.round(batch).routing();
        rig.moe.dispatch({rig.x, batch.tokens(comm.rank())}, saved);
        for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += batch.received(comm.rank()).expert_counts[i];
        EXPECT_TRUE(same(totals_of(rig), expected));
      }
      comm.barrier();
    });
  }
}

TEST(MoePlacement, ABadTableIsRefusedAndTheOldOneStays) {
  const MoeOptions options = options_of(Layout::experts_padded);
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options);
    expect_error<InvalidArgument>([&] { rig.moe.set_expert_ranks({0, 1}); }, {"2 entries"});
    expect_error<InvalidArgument>([&] { rig.moe.set_expert_ranks(std::vector(9, -1)); }, {"expert_ranks[0]=-1"});
    expect_error<InvalidArgument>([&] { rig.moe.set_expert_ranks(std::vector(9, 1)); }, {"9 experts", "room for 5"});
    rig.round(Batch(options, {3, 3, 3, 3}, 1));
  });
}

TEST(MoePlacement, AMoveIsRefusedBetweenHalvesAndWidensACallsBound) {
  const MoeOptions options{
      .num_experts = 4, .top_k = 3, .hidden = 8, .max_tokens = 8, .layout = Layout::experts, .capacity = 100};
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.max_tokens = 3});
    const PendingDispatch sent = rig.moe.dispatch_send({}, nullptr);
    expect_error<InvalidArgument>([&] { rig.moe.set_expert_ranks({0, 0, 0, 1}); }, {"between the halves"});
    rig.moe.dispatch_recv(sent);
    rig.moe.set_expert_ranks({0, 0, 0, 1});
    MoeOptions moved = options;
    moved.expert_ranks = {0, 0, 0, 1};
    rig.round(Batch(moved, {3, 3}, 1, [](int, int, int slot) { return slot; }).bounded(3));
  });
}

TEST(MoePlacement, RanksWithDifferentTablesFailAtTheDispatch) {
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options_of(Layout::tokens));
    if (comm.rank() == 2) rig.moe.set_expert_ranks(std::vector(9, 1));
    comm.barrier();
    expect_disagreement([&] { rig.dispatch(2), comm.synchronize(); }, "other expert_ranks");
  });
}

TEST(MoePlacement, ARoutingFromBeforeAMoveStillCombinesButIsNotReplayed) {
  const MoeOptions options = options_of(Layout::experts);
  const Batch batch(options, {10, 4, 4, 4}, 1);
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const Routing saved = rig.round(batch).routing();
    rig.moe.set_expert_ranks(std::vector(9, 1));
    rig.upload_results(batch, {});
    rig.moe.combine({rig.y, rig.moe.capacity()}, saved, rig.out);
    rig.expect_sums(batch);
    comm.barrier();
    try {
      rig.moe.dispatch({rig.x, batch.tokens(comm.rank())}, saved), comm.synchronize();
      ADD_FAILURE() << "Nothing was thrown.";
    } catch (const Error& error) {
      expect_mentions(error.what(), {"saved under other expert_ranks"});
    }
  });
}

}  // namespace
}  // namespace warpwire::test
