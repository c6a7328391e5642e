// What is particular to an exchange between nodes. With --nodes, all other tests of the exchange run there too.
#include "support/collective_rig.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

/// The tokens of `source` that have an expert on a node.
std::uint64_t tokens_for(const Batch& batch, int source, const std::vector<int>& node) {
  std::uint64_t tokens = 0;
  for (int token = 0; token < batch.tokens(source); ++token) {
    const std::vector<int> reached = batch.destinations(source, token);
    tokens += std::ranges::find_first_of(reached, node) != reached.end() ? 1 : 0;
  }
  return tokens;
}

TEST(MoeNodes, ATokenCrossesOnceForEachNodeAndWayInAFewTransfers) {
  const ScopedNodes nodes({0, 1, 0, 1, 0, 1, 0, 1});
  for (const Layout layout : kLayouts) {
    // With less room than the worst case, the nodes also tell each other whether the rows fit.
    const MoeOptions options{.num_experts = 32,
                             .top_k = 4,
                             .hidden = under_test().is_fiber() ? 512 : 2048,
                             .max_tokens = 128,
                             .layout = layout,
                             .quantize = Quantize::fp8_block128,
                             .capacity = 1000,
                             .counters = true};
    const std::uint64_t out_bytes = options.hidden + options.hidden / 128 * 4;
    const std::uint64_t back_bytes = std::uint64_t{2} * options.hidden;
    const Batch batch(options, {128, 128, 128, 0, 1, 128, 77, 128}, 1);
    on_ranks(8, [&](Communicator& comm) {
      const int me = comm.rank();
      const int partner = me ^ 1;
      const std::uint64_t sent = tokens_for(batch, me, comm.nodes()[partner % 2]);
      const std::uint64_t served = tokens_for(batch, partner, comm.nodes()[me % 2]);
      const detail::Network& network = detail::state_of(comm)->network();
      MoeRig rig(comm, options);
      rig.upload_inputs(batch);
      const Dispatched got = rig.dispatch(batch.tokens(me));
      const PeerCounters out = rig.moe.counters()[partner];
      EXPECT_EQ(out.dispatch_bytes, sent * out_bytes);
      // A shared window can add one.
      EXPECT_LE(out.network_transfers, 7);
      // Beside the rows: a header, and for each token its index and its slots.
      EXPECT_GE(out.network_bytes, sent * (out_bytes + 80));
      EXPECT_LE(out.network_bytes, sent * (out_bytes + 80) + 300);

      rig.expect_received(batch, got);
      rig.upload_results(batch, got);
      rig.combine(got);
      rig.expect_sums(batch);
      const std::vector<PeerCounters> counters = rig.moe.counters();
      EXPECT_EQ(counters[partner].combine_bytes, sent * back_bytes);
      EXPECT_GE(counters[partner].network_bytes - out.network_bytes, served * back_bytes + sent * 64);
      EXPECT_LE(counters[partner].network_bytes - out.network_bytes, served * back_bytes + sent * 64 + 160);
      // The proxy has seen just what the kernels counted.
      for (int peer = 0; peer < 8; ++peer) {
        EXPECT_EQ(network.traffic_to(peer).transfers, counters[peer].network_transfers);
        EXPECT_EQ(network.traffic_to(peer).bytes, counters[peer].network_bytes);
        EXPECT_EQ(counters[peer].network_bytes != 0, peer == partner);
      }
    });
  }
}

TEST(MoeNodes, NodesMayHaveAnyNumbersOfRanksInAnyOrder) {
  for (const std::vector<int>& spread : {std::vector{0, 1, 1, 1, 1}, {0, 0, 1, 0, 2, 1, 0}, {0, 1, 2}}) {
    const ScopedNodes nodes(spread);
    for (const Layout layout : kLayouts) {
      const MoeOptions options{
          .num_experts = 20, .top_k = 5, .hidden = 70, .max_tokens = 70, .extra_bytes = 3, .layout = layout};
      std::vector<std::vector<int>> counts(2);
      for (int rank = 0; rank < std::ssize(spread); ++rank)
        counts[0].push_back(70 - rank), counts[1].push_back(rank % 3);
      check_rounds(options, counts, {.weighted = layout != Layout::tokens, .biases = 1});
    }
  }
}

TEST(MoeNodes, SendersWaitForARingOfEightAndNothingIsLost) {
  const ScopedNodes nodes({0, 1, 0, 1});
  const int tokens = under_test().is_fiber() ? 900 : 2304;
  for (const Layout layout : {Layout::tokens, Layout::experts}) {
    const MoeOptions options{.num_experts = 16, .top_k = 4, .hidden = 64, .max_tokens = tokens, .layout = layout};
    const Router same_experts = [](int, int, int slot) { return 2 + slot; };
    on_ranks(4,
             [&](Communicator& comm) {
               MoeRig rig(comm, options);
               for (int round = 0; round < 2; ++round)
                 rig.round(Batch(options, std::vector(4, tokens), round, same_experts));
               EXPECT_GT(detail::state_of(comm)->network().traffic_to(comm.rank() ^ 1).transfers, 8 * 8);
             },
             {.customise = [](detail::CommSetup& setup) { setup.ring_depth = 8; }});
  }
}

TEST(MoeNodes, ASendHalfWaitsForNoRank) {
  const ScopedNodes nodes({0, 1, 0, 1});
  const MoeOptions options{.num_experts = 8, .top_k = 3, .hidden = 50, .max_tokens = 9, .layout = Layout::experts};
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false, .weighted = true});
    // One rank at a time, while the others wait on the host.
    const auto in_turn = [&](const std::function<void()>& half) {
      for (int rank = 0; rank < comm.size(); ++rank) {
        if (rank == comm.rank()) half();
        comm.barrier();
      }
    };
    for (int round = 0; round < 3; ++round) {
      const Batch batch(options, {9, round, 4, 9}, round);
      const int tokens = batch.tokens(comm.rank());
      PendingDispatch sent;
      PendingCombine back;
      rig.upload_inputs(batch);
      in_turn(
          [&] { sent = rig.moe.dispatch_send({rig.x, tokens}, rig.typed_ids(tokens), rig.dispatch_options(tokens)); });
      const Dispatched got = rig.moe.dispatch_recv(sent);
      rig.expect_received(batch, got);
      rig.upload_results(batch, got);
      in_turn([&] { back = rig.moe.combine_send({rig.y, got.rows}, got, rig.out, rig.combine_options()); });
      rig.moe.combine_recv(back);
      rig.expect_sums(batch);
    }
  });
}

TEST(MoeNodes, AnOverflowOnOneNodeIsRaisedOnAll) {
  const ScopedNodes nodes({0, 1, 0, 1});
  const MoeOptions options{.num_experts = 4, .top_k = 1, .hidden = 8, .max_tokens = 5, .capacity = 19};
  const Batch batch(options, {5, 5, 5, 5}, 1, [](int, int, int) { return 3; });
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options);
    rig.upload_inputs(batch);
    Dispatched got;
    expect_error<CapacityExceeded>([&] { got = rig.dispatch(5), comm.synchronize(); },
                                   {"rank 3 needs 20 rows", "room for 19"});
    EXPECT_EQ(peek(comm, got.count, 1)[0], 0);
  });
}

TEST(MoeNodes, AWindowThatIsSizedForOneNodeIsRefused) {
  const ScopedNodes nodes({0, 1});
  const MoeOptions options{.num_experts = 4, .top_k = 2, .hidden = 4096, .max_tokens = 128};
  on_ranks(2, [&](Communicator& comm) {
    const Window window = comm.allocate(MoeExchange::bytes_needed(2, options));
    MoeOptions shared = options;
    shared.memory = &window;
    expect_error<InvalidArgument>([&] { MoeExchange(comm, shared); },
                                  {std::to_string(MoeExchange::bytes_needed_across({1, 1}, options)), "nodes"});
  });
}

TEST(MoeScale, SixtyFourRanksOnEightNodesExchangeExactly) {
  if (under_test().name != "cpu" || under_test().rank_per_process) GTEST_SKIP() << "It needs 64 CPU ranks as threads.";
  std::vector<int> spread(64);
  for (int rank = 0; rank < 64; ++rank) spread[rank] = rank / 8;
  const ScopedNodes nodes(spread);
  on_ranks(64,
           [](Communicator& comm) {
             for (const Layout layout : {Layout::tokens, Layout::experts}) {
               const MoeOptions options{
                   .num_experts = 256, .top_k = 8, .hidden = 128, .max_tokens = 8, .layout = layout};
               MoeRig rig(comm, options, {.weighted = layout == Layout::experts});
               for (int round = 0; round < 2; ++round) rig.round(Batch(options, std::vector(64, 8 - round), round));
             }
             CollectiveRig rig(comm, 64 * 600);
             for (const Op op : kOps) rig.round({.op = op, .count = op == Op::all_reduce ? 19'000U : 300U});
             int connections = 0;
             for (int peer = 0; peer < 64; ++peer)
               connections += detail::state_of(comm)->network().traffic_to(peer).transfers != 0 ? 1 : 0;
             EXPECT_EQ(connections, 7);
           },
           {.timeout = 120});
}

TEST(MoeScale, ARanksMemoryGrowsNoFasterThanTheRanks) {
  for (const Layout layout : {Layout::tokens, Layout::experts}) {
    // Of almost no rows, so that the protocol's own state shows.
    const MoeOptions options{.num_experts = 1024, .top_k = 8, .hidden = 1, .max_tokens = 1, .layout = layout};
    const auto bytes = [&](int nodes) { return MoeExchange::bytes_needed_across(std::vector(nodes, 8), options); };
    EXPECT_LE(bytes(128), 8 * bytes(16));
  }
}

}  // namespace
}  // namespace warpwire::test
