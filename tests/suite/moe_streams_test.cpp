// The exchange stays exact when calls are queued far ahead, replayed from graphs, or put on other streams.
#include <numeric>

#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

/// With experts that return their input, a token's sum is its row times the number of ranks that it reached.
std::vector<float> echoed_sums(const Batch& batch, int rank, const std::vector<float>& x) {
  std::vector<float> sums = x;
  const std::size_t hidden = batch.token_bytes() / sizeof(float);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i] *= static_cast<float>(batch.destinations(rank, static_cast<int>(i / hidden)).size());
  }
  return sums;
}

TEST(MoeStreams, RoundsWithNoBarrierAndALateRankAreAllExact) {
  constexpr int kRanks = 4;
  constexpr int kRoundsAhead = 25;
  constexpr std::size_t kHidden = 32;
  constexpr std::size_t kTokens = 6;
  const MoeOptions options{.num_experts = 8, .top_k = 3, .hidden = kHidden, .max_tokens = kTokens, .dtype = Dtype::f32};
  const auto batch_of = [&](int round) {
    return Batch(options, {round % 7, round / 2 % 7, kTokens, round / 3 % 7}, round);
  };
  const auto stamped = [&](int round, int rank, int token) {
    std::vector<float> row(kHidden);
    std::iota(row.begin(), row.end(), static_cast<float>(((round * kRanks + rank) * kTokens + token) * kHidden + 1));
    return row;
  };
  on_ranks(kRanks, [&](Communicator& comm) {
    const int me = comm.rank();
    Kernels kernels(comm);
    MoeExchange moe(comm, options);
    struct Arrays {
      float x[kTokens * kHidden];
      float out[kTokens * kHidden];
      float received[kRanks * kTokens * kHidden];
      std::int64_t ids[kTokens * 3];
    };
    const View memory = comm.allocate_local(kRoundsAhead * sizeof(Arrays));
    std::minstd_rand random(me + 1);
    const auto maybe_delay = [&] {
      if (me == 2 && random() % 8 == 0) kernels.delay(1e-6 * static_cast<double>(random() % 300));
    };
    comm.barrier();

    for (int first = 0; first < under_test().scaled(1000); first += kRoundsAhead) {
      std::vector<Arrays> host(kRoundsAhead);
      for (int i = 0; i < kRoundsAhead; ++i) {
        const Batch batch = batch_of(first + i);
        for (int token = 0; token < batch.tokens(me); ++token)
          std::ranges::copy(stamped(first + i, me, token), &host[i].x[token * kHidden]);
        std::ranges::copy(batch.ids(me), host[i].ids);
      }
      upload(comm, memory.data(), host);
      for (int i = 0; i < kRoundsAhead; ++i) {
        Arrays& arrays = memory.data<Arrays>()[i];
        maybe_delay();
        const Dispatched got = moe.dispatch({arrays.x, batch_of(first + i).tokens(me)}, arrays.ids);
        maybe_delay();
        kernels.copy(arrays.received, got.tokens, sizeof arrays.received);
        const bool in_output = random() % 2 == 0;
        if (in_output) kernels.copy(got.output, got.tokens, sizeof arrays.received);
        maybe_delay();
        // Some rounds have no combine, and some have two.
        for (int repeat = 0; repeat < (first + i) % 3; ++repeat) {
          moe.combine({in_output ? got.output : got.tokens, moe.capacity()}, got, arrays.out);
        }
      }
      host = download<Arrays>(comm, memory.data(), kRoundsAhead);
      for (int i = 0; i < kRoundsAhead; ++i) {
        const Batch batch = batch_of(first + i);
        const std::vector<std::int32_t> source = batch.received(me).source;
        for (std::size_t row = 0; row < source.size() / 2; ++row) {
          const float* received = &host[i].received[row * kHidden];
          ASSERT_TRUE(
              same<float>({received, received + kHidden}, stamped(first + i, source[2 * row], source[2 * row + 1])))
              << "round " << first + i;
        }
        const std::size_t values = (first + i) % 3 == 0 ? 0 : batch.tokens(me) * kHidden;
        ASSERT_TRUE(
            same<float>({host[i].out, host[i].out + values}, echoed_sums(batch, me, {host[i].x, host[i].x + values})))
            << "round " << first + i;
      }
    }
  });
}

TEST(MoeStreams, OneBusyRankSendingToTwoExpertsIsExactEveryTime) {
  const int tokens = under_test().is_fiber() ? 64 : 1024;
  const MoeOptions options{
      .num_experts = 16, .top_k = 2, .hidden = under_test().is_gpu() ? 2048 : 64, .max_tokens = tokens};
  const Batch batch(options, {tokens, tokens, tokens, tokens}, 1,
                    [](int rank, int, int slot) { return rank == 0 ? 5 + 4 * slot : -1; });
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const Dispatched got = rig.round(batch);
    const View rows = on_device(comm, batch.received(comm.rank()).tokens);
    const View sums = on_device(comm, batch.sums(comm.rank()));
    comm.barrier();
    for (int repeat = 0; repeat < under_test().scaled(under_test().spans_nodes ? 100 : 1000); ++repeat) {
      rig.kernels.fill(got.tokens, rows.nbytes(), 0xee);
      rig.kernels.fill(rig.out, sums.nbytes(), 0xee);
      const Dispatched again = rig.dispatch(tokens);
      rig.kernels.compare(again.tokens, rows.data(), rows.nbytes());
      rig.kernels.fill(again.output, rows.nbytes(), 0xee);
      rig.combine(again);
      rig.kernels.compare(rig.out, sums.data(), sums.nbytes());
      if (repeat % 50 == 0) comm.synchronize();
    }
    comm.synchronize();
    EXPECT_EQ(rig.kernels.report(), 0);
  });
}

TEST(MoeStreams, ARepeatedCombineWaitsForTheLastOnesReaders) {
  const MoeOptions options{.num_experts = 4, .top_k = 4, .hidden = 2048, .max_tokens = 24};
  // Rank 0 has nothing to sum, so it is ready with new results while rank 1 still reads the old.
  const std::array batches{Batch(options, {0, 24}, 1), Batch(options, {0, 24}, 1).with_new_rows(2)};
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const Dispatched got = rig.round(batches[0]);
    const int me = comm.rank();
    const std::array results{on_device(comm, batches[0].results(me)), on_device(comm, batches[1].results(me))};
    const std::array sums{on_device(comm, batches[0].sums(me)), on_device(comm, batches[1].sums(me))};
    comm.barrier();
    for (int repeat = 0; repeat < under_test().scaled(200); ++repeat) {
      const View& y = results[repeat % 2];
      rig.moe.combine({y.data(), static_cast<std::int64_t>(y.nbytes() / rig.result_bytes)}, got, rig.out);
      rig.kernels.compare(rig.out, sums[repeat % 2].data(), sums[repeat % 2].nbytes());
    }
    comm.synchronize();
    EXPECT_EQ(rig.kernels.report(), 0);
  });
}

TEST(MoeStreams, GraphsOfAnySizeMixWithEagerCalls) {
  const MoeOptions options{.num_experts = 12, .top_k = 4, .hidden = 64, .max_tokens = 128, .scale_bytes = 8};
  const std::array sizes{1, 8, 128};
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    // These are the first calls that the exchange ever sees. Each graph has three.
    std::array<Dispatched, 3> captured;
    std::array<detail::Graph, 3> graphs;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      graphs[i] = backend_of(comm).capture(comm.stream(), [&] {
        rig.dispatch(sizes[i]);
        captured[i] = rig.dispatch(sizes[i]);
        rig.combine(captured[i]);
      });
    }
    comm.barrier();
    int seed = 0;
    for (const int choice : {2, 0, 0, -1, 1, 2, -1, -1, 1, 0}) {
      if (choice < 0) {
        rig.round(Batch(options, {5, 0, 40}, ++seed));
        continue;
      }
      const Batch batch(options, std::vector<int>(3, sizes[choice]), ++seed);
      rig.upload_inputs(batch);
      rig.upload_results(batch, captured[choice]);
      graphs[choice](comm.stream());
      rig.expect_received(batch, captured[choice]);
      rig.expect_sums(batch);
      // What a capture returned is current again after its replay.
      rig.upload_results(batch, captured[choice]);
      rig.combine(captured[choice]);
      rig.expect_sums(batch);
    }
    comm.barrier();
  });
}

TEST(MoeStreams, CombineComesAfterASlowFillOnTheCallersStream) {
  const MoeOptions options{.num_experts = 4, .top_k = 2, .hidden = 256, .max_tokens = 8};
  const Batch batch(options, {8, 8}, 1);
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const auto stream = backend_of(comm).create_stream();
    rig.upload_inputs(batch);
    rig.upload_results(batch, {});
    comm.barrier();
    const Dispatched got = rig.dispatch(8, *stream);
    rig.kernels.delay(0.05, *stream);
    rig.kernels.fill(rig.out, 8 * rig.result_bytes, 0x55, *stream);
    rig.combine(got, *stream);
    comm.synchronize(*stream);
    rig.expect_sums(batch);
  });
}

TEST(MoeStreams, AnExchangeMayBeDroppedWhileItsKernelWaits) {
  const MoeOptions options{.num_experts = 4, .top_k = 2, .hidden = 256, .max_tokens = 8};
  const Batch batch(options, {8, 8}, 1);
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const auto stream = backend_of(comm).create_stream();
    rig.upload_inputs(batch);
    rig.upload_results(batch, {});
    comm.barrier();
    if (comm.rank() == 1) sleep_seconds(0.1);
    rig.combine(rig.dispatch(8, *stream), *stream);
    EXPECT_LT(seconds_taken([&] { rig.moe.close(); }), under_test().seconds(0.09));
    comm.synchronize(*stream);
    rig.expect_sums(batch);
  });
}

}  // namespace
}  // namespace warpwire::test
