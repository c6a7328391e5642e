// Bad input and missing peers end in a clear error on every rank, and never in a hang.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kFailureOptions{.num_experts = 8, .top_k = 2, .hidden = 32, .max_tokens = 128};

void round_trip(MoeRig& rig, int tokens) {
  rig.combine(rig.dispatch(tokens));
  rig.comm.synchronize();
}

TEST(MoeFailure, TooManyTokensGivesBothNumbersAndThePeersAreToldAtOnce) {
  on_ranks(4, [&](Communicator& comm) {
    MoeRig rig(comm, kFailureOptions);
    if (comm.rank() == 1) {
      sleep_seconds(0.05);
      expect_error<InvalidArgument>([&] { rig.dispatch(129); }, {"129 tokens", "max_tokens=128"});
      expect_error<InvalidArgument>([&] { rig.dispatch(1); }, {"129 tokens"});
      return;
    }
    EXPECT_LT(seconds_taken([&] { expect_peer_error([&] { round_trip(rig, 128); }, {1}, {"129 tokens"}); }),
              under_test().seconds(2));
  });
}

TEST(MoeFailure, AnIdOutOfRangeIsNamedAndLeavesNothingToWorkOn) {
  for (const std::int64_t bad : {std::int64_t{8}, std::int64_t{-2}, std::int64_t{1} << 32}) {
    const bool wide = bad > INT32_MAX;
    const Batch good(kFailureOptions, {50, 50, 50}, 1);
    const Batch spoilt(kFailureOptions, {50, 50, 50}, 1, [&](int rank, int token, int slot) {
      return rank == 2 && token == 41 && slot == 1 ? bad : slot;
    });
    on_ranks(3, [&](Communicator& comm) {
      MoeRig rig(comm, kFailureOptions, {.wide_ids = wide});
      const Dispatched got = rig.round(good);
      // From a graph, every kernel runs whatever the host knows.
      const detail::Graph graph = backend_of(comm).capture(comm.stream(), [&] { rig.combine(rig.dispatch(50)); });
      rig.upload_inputs(spoilt);
      comm.barrier();
      const std::vector<std::string> phrases{"dispatch #2", "token 41", "id " + std::to_string(bad), "[0, 8)"};
      const auto replay = [&] { graph(comm.stream()), graph(comm.stream()), comm.synchronize(); };
      EXPECT_LT(seconds_taken([&] {
                  comm.rank() == 2 ? void(expect_error<InvalidArgument>(replay, phrases))
                                   : expect_peer_error(replay, {2}, phrases);
                }),
                under_test().seconds(2));
      const std::size_t experts = rig.moe.local_experts().size();
      const std::size_t id_words = rig.moe.capacity() * 2 * (wide ? 2 : 1);
      EXPECT_EQ(peek(comm, got.count, 1)[0], 0);
      EXPECT_TRUE(same(peek(comm, got.expert_counts, experts), std::vector<std::int32_t>(experts, 0)));
      EXPECT_TRUE(same(peek(comm, got.expert_offsets, experts + 1), std::vector<std::int32_t>(experts + 1, 0)));
      EXPECT_TRUE(same(peek(comm, got.source_offsets, comm.size() + 1), std::vector<std::int32_t>(comm.size() + 1, 0)));
      EXPECT_TRUE(same(peek(comm, got.expert_ids.data, id_words), std::vector<std::int32_t>(id_words, -1)));
    });
  }
}

TEST(MoeFailure, ARankThatNeverCallsIsNamedAndTheDeviceStaysUsable) {
  const auto hasty = new_invitation();
  on_ranks(4, [&](Communicator& patient) {
    MoeRig spare(patient, kFailureOptions);
    Communicator comm = connect(hasty, patient.rank(), 4, {.timeout = under_test().seconds(0.2)});
    MoeRig rig(comm, kFailureOptions);
    if (comm.rank() != 2) {
      const double seconds = seconds_taken([&] {
        expect_peer_error([&] { round_trip(rig, 3); }, {2},
                          {"dispatch #1", "rank 2 did not arrive within",
                           under_test().spans_nodes ? "saw 0" : "expected epoch 1, saw 0"});
      });
      EXPECT_GT(seconds, under_test().seconds(0.1));
      EXPECT_LT(seconds, under_test().seconds(2));
    }
    patient.barrier();
    EXPECT_LT(seconds_taken([&] { comm.close(); }), under_test().seconds(1));
    patient.barrier();
    spare.round(Batch(kFailureOptions, {3, 4, 5, 6}, 1));
  });
}

TEST(MoeFailure, ARankThatLeavesBeforeCombineIsNamedAtOnce) {
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kFailureOptions);
    const Dispatched got = rig.dispatch(4);
    comm.barrier();
    if (comm.rank() == 0) return comm.close();
    EXPECT_LT(seconds_taken([&] {
                expect_peer_error([&] { rig.combine(got), comm.synchronize(); }, {0},
                                  {"combine #1", "rank 0 closed or died"});
              }),
              under_test().seconds(2));
  });
}

TEST(MoeFailure, WeightsOnOnlySomeRanksAreAnError) {
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, kFailureOptions, {.weights = comm.rank() == 1});
    expect_disagreement([&] { round_trip(rig, 3); }, "rank 1 passed weights, and rank 0 did not");
  });
}

TEST(MoeFailure, CombiningDifferentRoutingsIsAnError) {
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, kFailureOptions);
    const Routing first = rig.round(Batch(kFailureOptions, {9, 9}, 1)).routing();
    const Routing second = rig.round(Batch(kFailureOptions, {9, 9}, 2)).routing();
    comm.barrier();
    expect_disagreement(
        [&] { rig.moe.combine({rig.y, 18}, comm.rank() == 0 ? first : second, rig.out), comm.synchronize(); },
        "another dispatch");
  });
}

TEST(MoeFailure, ReplayingDifferentRoutingsIsAnError) {
  for (const bool both_replay : {true, false}) {
    on_ranks(2, [&](Communicator& comm) {
      MoeRig rig(comm, kFailureOptions);
      const Routing first = rig.round(Batch(kFailureOptions, {9, 9}, 1)).routing();
      const Routing second = rig.round(Batch(kFailureOptions, {9, 9}, 2)).routing();
      comm.barrier();
      const auto replay = [&] {
        comm.rank() == 0 || both_replay ? rig.moe.dispatch({rig.x, 9}, comm.rank() == 0 ? first : second)
                                        : rig.dispatch(0);
        comm.synchronize();
      };
      expect_disagreement(replay, "the same saved routing");
    });
  }
}

TEST(MoeFailure, RanksThatAskForDifferentShapesAllLearnBothAndCanGoOn) {
  on_ranks(3, [&](Communicator& comm) {
    MoeOptions options = kFailureOptions;
    options.hidden += comm.rank() / 2;
    expect_error<InvalidArgument>([&] { MoeExchange(comm, options); },
                                  {"hidden=32", "ranks 0, 1", "hidden=33", "rank 2"});
    MoeRig(comm, kFailureOptions).round(Batch(kFailureOptions, {3, 4, 5}, 1));
  });
}

TEST(MoeFailure, OptionsOutOfRangeAreRefusedWithTheirValues) {
  const std::vector<std::pair<std::function<void(MoeOptions&)>, std::string>> mistakes{
      {[](MoeOptions& o) { o.num_experts = 0; }, "num_experts=0"},
      {[](MoeOptions& o) { o.top_k = 33; }, "top_k=33 is not in [1, 32]"},
      {[](MoeOptions& o) { o.hidden = -4; }, "hidden=-4"},
      {[](MoeOptions& o) { o.max_tokens = 1 << 21; }, "max_tokens=2097152"},
      {[](MoeOptions& o) { o.scale_bytes = -1; }, "scale_bytes=-1"},
      {[](MoeOptions& o) { o.blocks = 0; }, "blocks=0"},
      {[](MoeOptions& o) { o.combine_dtype = Dtype::fp8_e4m3; }, "combine_dtype is fp8_e4m3"},
      {[](MoeOptions& o) { o.dtype = Dtype::fp4, o.hidden = 7; }, "hidden=7 is odd"},
      {[](MoeOptions& o) { o.quantize = Quantize::mxfp4, o.hidden = 7; }, "hidden=7 is odd"},
      {[](MoeOptions& o) { o.extra_bytes = -1; }, "extra_bytes=-1"},
      {[](MoeOptions& o) { o.buffers = 5; }, "buffers=5 is not in [1, 4]"},
      {[](MoeOptions& o) { o.capacity = 0; }, "capacity=0"},
      {[](MoeOptions& o) { o.alignment = 16; }, "alignment=16 is for layout"},
      {[](MoeOptions& o) { o.layout = Layout::experts, o.local_ids = true; }, "local_ids is for layout"},
      {[](MoeOptions& o) { o.layout = Layout::experts, o.num_experts = 1537; }, "at most 1536"},
      {[](MoeOptions& o) { o.layout = Layout::experts_padded, o.capacity = 1 << 30; }, "4294967296 rows"},
      {[](MoeOptions& o) { o.quantize = Quantize::fp8_cast; }, "only for combine_quantize"},
      {[](MoeOptions& o) { o.quantize = Quantize::mxfp8, o.dtype = Dtype::u8; }, "dtype is u8"},
      {[](MoeOptions& o) { o.quantize = Quantize::mxfp8, o.scale_bytes = 4; }, "makes its own scales"},
      {[](MoeOptions& o) { o.combine_quantize = Quantize::mxfp8; }, "combine_quantize is mxfp8"},
      {[](MoeOptions& o) { o.scale_order = ScaleOrder::column, o.scale_bytes = 6; }, "scale_bytes=6"},
      {[](MoeOptions& o) { o.expert_ranks = {0, 1}; }, "2 entries, but num_experts=8"},
      {[](MoeOptions& o) { o.expert_ranks = {0, 1, 0, 1, 0, 2, 0, 1}; }, "expert_ranks[5]=2 is not in [0, 2)"}};
  on_ranks(2, [&](Communicator& comm) {
    for (const auto& [spoil, phrase] : mistakes) {
      MoeOptions options = kFailureOptions;
      spoil(options);
      expect_error<InvalidArgument>([&] { MoeExchange(comm, options); }, {phrase});
      expect_error<InvalidArgument>([&] { MoeExchange::bytes_needed(2, options); }, {phrase});
    }
  });
}

TEST(MoeFailure, AnExchangeThatDoesNotFitGivesTheBytes) {
  const MoeOptions huge{.num_experts = 8, .top_k = 2, .hidden = 1 << 20, .max_tokens = 1 << 20};
  on_ranks(2, [&](Communicator& comm) {
    expect_error<OutOfMemory>([&] { MoeExchange(comm, huge); },
                              {std::to_string(bytes_needed(comm, huge)) + " bytes are needed", "free"});
    MoeRig(comm, kFailureOptions).round(Batch(kFailureOptions, {3, 4}, 1));
  });
}

TEST(MoeFailure, UseAfterClosingIsAnError) {
  on_ranks(1, [&](Communicator& comm) {
    MoeRig closed(comm, kFailureOptions);
    MoeRig orphan(comm, kFailureOptions);
    closed.moe.close();
    closed.moe.close();
    expect_error<InvalidArgument>([&] { closed.dispatch(1); }, {"exchange has been closed"});
    comm.close();
    expect_error<InvalidArgument>([&] { orphan.dispatch(1); }, {"communicator has been closed"});
  });
}

}  // namespace
}  // namespace warpwire::test
