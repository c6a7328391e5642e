// Calls in two halves, several buffers, and the counters that show who is waited for.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kHalvesOptions{
    .num_experts = 9, .top_k = 3, .hidden = 128, .max_tokens = 12, .layout = Layout::experts, .buffers = 2};

Batch batch_of(int seed) { return {kHalvesOptions, {12, 5, 9}, static_cast<std::uint64_t>(seed)}; }

PendingDispatch send(MoeRig& rig, const Batch& batch, int buffer, OptionalStream stream = {}) {
  const int tokens = batch.tokens(rig.comm.rank());
  rig.manner.buffer = buffer;
  return rig.moe.dispatch_send({rig.x, tokens}, rig.typed_ids(tokens), rig.dispatch_options(tokens, stream));
}

TEST(MoeHalves, TwoMicroBatchesAreInFlightTogether) {
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kHalvesOptions, {.weighted = true, .biases = 1});
    for (int step = 0; step < 3; ++step) {
      const std::array batches{batch_of(2 * step), batch_of(2 * step + 1)};
      std::array<PendingDispatch, 2> sent;
      for (const int buffer : {0, 1})
        rig.upload_inputs(batches[buffer]), sent[buffer] = send(rig, batches[buffer], buffer);
      const std::array got{rig.moe.dispatch_recv(sent[0]), rig.moe.dispatch_recv(sent[1])};
      std::array<PendingCombine, 2> back;
      for (const int buffer : {1, 0}) {
        rig.expect_received(batches[buffer], got[buffer]);
        rig.upload_results(batches[buffer], got[buffer]);
        back[buffer] =
            rig.moe.combine_send({got[buffer].output, got[buffer].rows}, got[buffer], rig.out, rig.combine_options());
      }
      for (const int buffer : {0, 1}) rig.moe.combine_recv(back[buffer]), rig.expect_sums(batches[buffer]);
    }
  });
}

TEST(MoeHalves, BuffersOnTwoStreamsNeedNoOrder) {
  if (!under_test().is_gpu()) GTEST_SKIP() << "Only a GPU runs two streams at once.";
  MoeOptions options = kHalvesOptions;
  options.hidden = 7168;
  const Batch batch(options, {12, 5, 9}, 1);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, options, {.in_output = false});
    const std::array streams{backend_of(comm).create_stream(), backend_of(comm).create_stream()};
    const View spare = comm.allocate_local(12 * rig.result_bytes);
    rig.upload_inputs(batch);
    rig.upload_results(batch, {});
    comm.barrier();
    for (int call = 0; call < 40; ++call) {
      rig.manner.buffer = (call + comm.rank()) % 2;
      const Stream stream = *streams[rig.manner.buffer];
      const Dispatched got = rig.dispatch(batch.tokens(comm.rank()), stream);
      rig.moe.combine({rig.y, got.rows}, got, rig.manner.buffer == 0 ? rig.out : spare.data(), {.stream = stream});
    }
    for (const auto& stream : streams) comm.synchronize(*stream);
    rig.expect_sums(batch);
    const Bytes sums = batch.sums(comm.rank());
    EXPECT_TRUE(same(download<std::uint8_t>(comm, spare.data(), sums.size()), sums));
  });
}

// The late rank goes on only once the others have finished the work between their halves.
TEST(MoeHalves, WorkBetweenTheHalvesRunsWhileAPeerIsLate) {
  WW_SKIP_ACROSS_NODES("A receive half forwards, so the others need it. See MoeNodes.");
  const Batch batch = batch_of(1);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kHalvesOptions, {.in_output = false, .weighted = true, .biases = 2});
    const View scratch = comm.allocate_local(1 << 20);
    const bool late = comm.rank() == 1;
    std::uint8_t stamp = 0;
    const auto work_and_meet = [&] {
      rig.kernels.fill(scratch.data(), scratch.nbytes(), ++stamp);
      EXPECT_TRUE(same(download<std::uint8_t>(comm, scratch.data(), scratch.nbytes()), Bytes(scratch.nbytes(), stamp)));
      comm.barrier();
    };
    rig.upload_inputs(batch);
    rig.upload_results(batch, {});
    const PendingDispatch sent = send(rig, batch, 0);
    late ? comm.barrier() : work_and_meet();
    // The others get as far as their combine's receive half while it is still between its own.
    if (late) comm.barrier();
    const Dispatched got = rig.moe.dispatch_recv(sent);
    const PendingCombine back = rig.moe.combine_send({rig.y, got.rows}, got, rig.out, rig.combine_options());
    if (!late) work_and_meet();
    rig.moe.combine_recv(back);
    rig.expect_received(batch, got);
    rig.expect_sums(batch);
  });
}

TEST(MoeHalves, HalvesMayLieInDifferentGraphs) {
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kHalvesOptions);
    PendingDispatch sent;
    Dispatched got;
    const auto first = backend_of(comm).capture(comm.stream(), [&] { sent = send(rig, batch_of(0), 1); });
    const auto second = backend_of(comm).capture(comm.stream(), [&] { got = rig.moe.dispatch_recv(sent); });
    comm.barrier();
    for (const int seed : {1, 2, 3}) {
      rig.upload_inputs(batch_of(seed));
      first(comm.stream());
      second(comm.stream());
      rig.expect_received(batch_of(seed), got);
    }
    comm.barrier();
  });
}

TEST(MoeHalves, HalvesOutOfTurnAreRefused) {
  const Batch batch(kHalvesOptions, {3}, 1);
  using Misuse = std::function<void(MoeRig&, const PendingDispatch&)>;
  const auto combine_send = [](MoeRig& rig, const PendingDispatch& sent) {
    const Dispatched got = rig.moe.dispatch_recv(sent);
    return rig.moe.combine_send({got.output, got.rows}, got, rig.out);
  };
  const std::vector<std::pair<Misuse, std::string>> misuses{
      {[](MoeRig& rig, auto&) { rig.dispatch(3); }, "buffer 0 is between the halves"},
      {[](MoeRig& rig, auto& sent) { rig.moe.dispatch_recv(sent), rig.moe.dispatch_recv(sent); }, "received already"},
      {[&](MoeRig& rig, auto& sent) { combine_send(rig, sent), rig.dispatch(3); }, "buffer 0 is between the halves"},
      {[&](MoeRig& rig, auto& sent) {
         const PendingCombine back = combine_send(rig, sent);
         rig.moe.combine_recv(back), rig.moe.combine_recv(back);
       },
       "received already"},
      {[](MoeRig& rig, auto&) { rig.moe.dispatch_recv({}); }, "did not come from this exchange"},
      {[](MoeRig& rig, auto&) { rig.moe.combine_recv({}); }, "did not come from this exchange"},
      {[](MoeRig& rig, auto&) { rig.manner.buffer = 2, rig.dispatch(3); },
       "buffer=2, but this exchange was created with buffers=2"}};
  for (const auto& misuse : misuses) {
    on_ranks(1, [&](Communicator& comm) {
      MoeRig rig(comm, kHalvesOptions);
      rig.upload_inputs(batch);
      expect_error<InvalidArgument>([&] { misuse.first(rig, send(rig, batch, 0)), comm.synchronize(); },
                                    {misuse.second});
    });
  }
}

TEST(MoeCounters, CountEachTokenOnceForARankAndShowTheSlowOne) {
  WW_SKIP_ACROSS_NODES("MoeNodes tests the counters between nodes.");
  for (const Layout layout : {Layout::tokens, Layout::experts}) {
    const MoeOptions options{.num_experts = 9,
                             .top_k = 5,
                             .hidden = 256,
                             .max_tokens = 12,
                             .extra_bytes = 3,
                             .layout = layout,
                             .quantize = Quantize::fp8_block128,
                             .counters = true};
    const Batch batch(options, {12, 5, 9}, 1);
    on_ranks(3, [&](Communicator& comm) {
      const int me = comm.rank();
      const double delay = under_test().slow ? 1.0 : 0.2;
      MoeRig rig(comm, options, {.in_output = false});
      rig.upload_inputs(batch);
      comm.barrier();
      if (me == 2) rig.kernels.delay(delay);
      const Dispatched got = rig.dispatch(batch.tokens(me));
      if (me == 2) rig.kernels.delay(delay);
      rig.combine(got);
      const std::vector<PeerCounters> counters = rig.moe.counters();
      ASSERT_EQ(counters.size(), 3);
      for (int peer = 0; peer < 3; ++peer) {
        std::uint64_t tokens = 0;
        for (int token = 0; token < batch.tokens(me); ++token)
          tokens += std::ranges::count(batch.destinations(me, token), peer);
        const std::uint64_t rows = std::ranges::count(batch.arrivals(peer), me, &RowInUse::source);
        EXPECT_EQ(counters[peer].dispatch_rows, tokens);
        EXPECT_EQ(counters[peer].dispatch_bytes, tokens * (256 + 8 + 3));
        EXPECT_EQ(counters[peer].combine_rows, rows);
        EXPECT_EQ(counters[peer].combine_bytes, rows * 512);
        const double waited = static_cast<double>(counters[peer].wait_ns) * 1e-9;
        EXPECT_TRUE(peer == 2 && me != 2 ? waited > 1.2 * delay : waited < delay) << waited << " s for rank " << peer;
      }
    });
  }
}

TEST(MoeCounters, AreKeptOnlyWhenAskedFor) {
  on_ranks(1, [&](Communicator& comm) {
    expect_error<InvalidArgument>([&] { MoeExchange(comm, kHalvesOptions).counters(); }, {"keeps none"});
  });
}

}  // namespace
}  // namespace warpwire::test
