#include "collectives/collectives.hpp"
#include "support/collective_rig.hpp"

namespace warpwire::test {
namespace {

std::vector<Path> paths_of(Op op) {
  if (under_test().spans_nodes) return {Path::automatic};
  if (op == Op::all_gather || op == Op::all_to_all) return {Path::direct, Path::copy_engine};
  return {Path::direct};
}

/// Too many elements to be pushed in one shot by any number of ranks.
std::size_t pulled_count(int ranks) { return under_test().is_gpu() ? 600'001 / ranks : 70'001 / ranks; }

/// So that small arrays take the steps that large ones would with more blocks.
RankOptions with_one_block() {
  return {.customise = [](detail::CommSetup& setup) { setup.inherited.on_device = 1000; }};
}

TEST(Collective, AnySizeAndAlignmentIsExactOnEachPath) {
  for (const int ranks : {1, 2, 3, 8}) {
    on_ranks(ranks, [&](Communicator& comm) {
      const std::size_t large = under_test().is_gpu() || ranks != 8 ? 600'001 / ranks : 20'000;
      CollectiveRig rig(comm, 2 * large * ranks);
      for (const Op op : kOps) {
        for (const Path path : paths_of(op)) {
          for (const std::size_t count : std::vector<std::size_t>{0, 1, 6, 1024, 4099, large}) {
            const std::size_t shift = count == 1024 ? 0 : count % 3;
            rig.round({.op = op, .count = count, .path = path, .in_window = (ranks + count) % 2 == 0, .shift = shift});
          }
        }
      }
    });
  }
}

TEST(Collective, EachDtypeIsSummedInRankOrder) {
  on_ranks(3, [](Communicator& comm) {
    CollectiveRig rig(comm, pulled_count(3) * 3 * 8);
    for (const Dtype dtype : {Dtype::f32, Dtype::f16, Dtype::bf16, Dtype::i32, Dtype::i64}) {
      for (const std::size_t count : {std::size_t{19}, std::size_t{20}, pulled_count(3)}) {
        rig.round({.op = Op::all_reduce, .count = count, .dtype = dtype, .shift = count % 2});
        rig.round({.op = Op::reduce_scatter, .count = count, .dtype = dtype});
      }
    }
  });
}

TEST(Collective, ArraysLargerThanTheStagingGoInStepsInPlaceOrNot) {
  on_ranks(
      2,
      [](Communicator& comm) {
        CollectiveRig rig(comm, 1'200'000);
        for (const Op op : kOps) {
          for (const Path path : paths_of(op)) {
            for (const int variant : {0, 1, 2, 3}) {
              for (const std::size_t bytes : {24, 600'000}) {
                CollectiveCase test{.op = op, .count = bytes, .dtype = Dtype::i32, .path = path};
                test.count = (op == Op::all_reduce ? 2 : 1) * bytes / test.element_bytes();
                test.in_window = variant % 2 == 1;
                test.in_place = variant / 2 == 1;
                rig.round(test);
              }
            }
          }
        }
      },
      with_one_block());
}

TEST(Collective, AnArrayInAWindowIsNotCopied) {
  WW_SKIP_ACROSS_NODES("Between nodes, arrays are staged.");
  on_ranks(2, [](Communicator& comm) {
    const detail::WindowMemory& workspace = detail::state_of(comm)->collectives().workspace();
    const auto bytes_written = [&] {
      comm.barrier();
      const Bytes bytes = download<std::uint8_t>(comm, workspace.local(), workspace.handle.nbytes);
      comm.barrier();
      return bytes.size() - std::ranges::count(bytes, 0);
    };
    const std::size_t count = 300'000;
    CollectiveRig rig(comm, 4 * count);
    for (const Op op : {Op::reduce_scatter, Op::all_gather, Op::all_to_all}) {
      for (const Path path : paths_of(op)) rig.round({.op = op, .count = count, .path = path, .in_window = true});
    }
    rig.round({.op = Op::all_gather, .count = count, .in_window = true, .in_place = true});
    EXPECT_LT(bytes_written(), 2000);
    rig.round({.op = Op::all_gather, .count = count});
    EXPECT_GT(bytes_written(), count / 2);
  });
}

TEST(Collective, RanksMayKeepTheirArraysInDifferentPlaces) {
  on_ranks(3, [](Communicator& comm) {
    const std::size_t count = under_test().is_gpu() ? pulled_count(1) : pulled_count(2);
    const auto rank = static_cast<std::size_t>(comm.rank());
    CollectiveRig rig(comm, 6 * count);
    for (const Op op : kOps) {
      rig.round({.op = op, .count = count, .in_window = rank != 1});
      rig.round({.op = op, .count = count, .in_window = true, .shift = rank});
      rig.round({.op = op, .count = count, .in_window = true, .in_place = rank == 2});
    }
  });
}

TEST(Collective, ARangeThatIsRegisteredInsideAWindowIsOnePlace) {
  WW_SKIP_ACROSS_NODES("It needs copy engines.");
  on_ranks(2, [](Communicator& comm) {
    constexpr std::size_t kBytes = 4096;
    const Window whole = comm.allocate(2 * kBytes);
    std::byte* x = whole.view().data() + kBytes * comm.rank();
    const Window range = comm.register_memory(x, kBytes);
    const View out = comm.allocate_local(2 * kBytes);
    upload(comm, x, random_bytes(kBytes, comm.rank()));
    comm.barrier();
    comm.all_gather(x, out.data(), kBytes, {.path = Path::copy_engine});
    comm.synchronize();
    const int peer = 1 - comm.rank();
    EXPECT_TRUE(same(download<std::uint8_t>(comm, out.data() + peer * kBytes, kBytes), random_bytes(kBytes, peer)));
  });
}

TEST(Collective, CallsOfAllKindsNeedNoBarrierBetweenThem) {
  on_ranks(4, [](Communicator& comm) {
    const std::size_t large = pulled_count(4);
    CollectiveRig rig(comm, 8 * large);
    std::mt19937 shared(7);
    for (int round = 0; round < under_test().scaled(200); ++round) {
      const Op op = kOps[shared() % 4];
      const CollectiveCase test{.op = op,
                                .count = std::array<std::size_t, 4>{2, 30, 3000, large}[shared() % 4],
                                .path = paths_of(op)[shared() % paths_of(op).size()],
                                .in_window = shared() % 2 == 0};
      // Unchecked calls on the old data keep the peers busy up to the checked one.
      const bool late = static_cast<int>(shared() % 8) == comm.rank();
      rig.prepare(test, round);
      for (const Op other : kOps) {
        if (late && other == op) rig.kernels.delay(0.0005);
        rig.call({.op = other, .count = test.count / 2, .path = paths_of(other).back(), .in_window = !test.in_window});
      }
      rig.call(test);
      rig.expect_result(test, round);
    }
  });
}

TEST(Collective, TheFirstCallMayBeCapturedAndGraphsMixWithEagerCalls) {
  on_ranks(3, [](Communicator& comm) {
    const std::size_t large = pulled_count(1);
    CollectiveRig rig(comm, 3 * large);
    const std::vector<CollectiveCase> tests{
        {.op = Op::all_reduce, .count = 10},
        {.op = Op::all_reduce, .count = large, .in_window = true},
        {.op = Op::all_to_all, .count = large},
        {.op = Op::all_gather, .count = large, .path = paths_of(Op::all_gather).back()}};
    std::vector<detail::Graph> graphs;
    graphs.reserve(tests.size());
    for (const auto& test : tests) graphs.push_back(backend_of(comm).capture(comm.stream(), [&] { rig.call(test); }));
    comm.barrier();
    std::uint64_t seed = 100;
    for (const int index : {0, 0, 1, 3, 2, 1, 0, 3, 3, 2}) {
      rig.prepare(tests[index], ++seed);
      graphs[index](comm.stream());
      rig.expect_result(tests[index], seed);
      if (seed % 3 == 0) rig.round(tests[0]);
    }
  });
}

TEST(Collective, AGraphOutlivesTheWindowThatItsArrayWasRegisteredIn) {
  on_ranks(2, [](Communicator& comm) {
    const std::size_t bytes = pulled_count(1);
    const View x = on_device(comm, random_bytes(bytes, comm.rank()));
    const View out = comm.allocate_local(2 * bytes);
    Window window = comm.register_memory(x.data(), bytes);
    const detail::Graph graph =
        backend_of(comm).capture(comm.stream(), [&] { comm.all_gather(x.data(), out.data(), bytes); });
    window.close();
    comm.barrier();
    graph(comm.stream());
    const int peer = 1 - comm.rank();
    EXPECT_TRUE(same(download<std::uint8_t>(comm, out.data() + peer * bytes, bytes), random_bytes(bytes, peer)));
  });
}

TEST(Collective, AWordFromBillionsOfCallsAgoIsNotTakenForANewOne) {
  WW_SKIP_ACROSS_NODES("Between nodes, no word is pushed.");
  on_ranks(
      2,
      [](Communicator& comm) {
        CollectiveRig rig(comm, 256);
        const CollectiveCase wide{.op = Op::all_gather, .count = 100};
        std::byte* epoch = detail::state_of(comm)->collectives().workspace().local();
        for (std::uint64_t jump = 1; jump <= 5; ++jump) {
          upload<std::uint64_t>(comm, epoch, {jump * detail::collectives::kEpochsBetweenStamps - 4});
          for (int call = 0; call < 4; ++call) rig.round({.op = Op::all_gather, .count = 1});
          if (jump % 3 != 0) continue;
          // Twice, so that the next jump keeps the epochs' turns.
          for (int call = 0; call < 2; ++call) {
            if (comm.rank() == 1) sleep_seconds(0.05);
            rig.round(wide);
          }
        }
      },
      with_one_block());
}

TEST(Collective, RanksThatDisagreeGetBothCalls) {
  const auto expect_disagreement = [](const CollectiveCase& first, const CollectiveCase& second,
                                      const std::vector<std::string>& phrases) {
    on_ranks(2, [&](Communicator& comm) {
      CollectiveRig rig(comm, 2'000'000);
      try {
        rig.call(comm.rank() == 0 ? first : second);
        comm.synchronize();
        ADD_FAILURE() << "Nothing was thrown.";
      } catch (const Error& error) {
        expect_mentions(error.what(), phrases);
      }
    });
  };
  expect_disagreement({Op::all_reduce, 4}, {Op::all_reduce, 5}, {"disagree", "of 8 bytes", "of 10 bytes"});
  expect_disagreement({Op::all_reduce, 4}, {Op::all_reduce, 1'000'000}, {"of 8 bytes", "of 2000000 bytes"});
  expect_disagreement({Op::all_reduce, 0}, {Op::all_reduce, 4}, {"of 0 bytes", "of 8 bytes"});
  expect_disagreement({Op::all_reduce, 4}, {Op::all_reduce, 4, Dtype::f16}, {"of bf16", "of f16"});
  expect_disagreement({Op::all_gather, 1'000'000}, {Op::all_to_all, 500'000}, {"all_gather", "all_to_all"});
  if (under_test().spans_nodes) return;
  const CollectiveCase by_engine{.op = Op::all_gather, .count = 8, .path = Path::copy_engine};
  expect_disagreement({Op::all_gather, 8}, by_engine, {"on copy engines"});
  expect_disagreement(by_engine, {.op = Op::all_gather, .count = 8, .path = Path::copy_engine, .in_window = true},
                      {"the same place in one window"});
}

TEST(Collective, ARankThatNeverCallsIsNamed) {
  for (const CollectiveCase& test :
       {CollectiveCase{Op::all_reduce, 4}, CollectiveCase{Op::all_reduce, 500'000},
        CollectiveCase{.op = Op::all_to_all, .count = 8, .path = paths_of(Op::all_to_all).back()}}) {
    on_ranks(2,
             [&](Communicator& comm) {
               CollectiveRig rig(comm, 1'000'000);
               if (comm.rank() == 1) return sleep_seconds(under_test().seconds(0.8));
               expect_peer_error([&] { rig.call(test), comm.synchronize(); }, {1}, {"all_", "did not arrive"});
             },
             {.timeout = under_test().seconds(0.5)});
  }
}

TEST(Collective, BadArgumentsAreRefusedAndThePeerIsTold) {
  using Call = std::function<void(Communicator&, std::byte*)>;
  const auto expect_refusal = []<class E>(E*, const Call& call, const std::vector<std::string>& phrases) {
    on_ranks(2, [&](Communicator& comm) {
      const View memory = comm.allocate_local(256);
      comm.barrier();
      if (comm.rank() == 1) return void(expect_error<E>([&] { call(comm, memory.data()); }, phrases));
      expect_peer_error([&] { comm.all_gather(memory.data(), memory.data(), 8), comm.synchronize(); }, {1}, phrases);
    });
  };
  InvalidArgument* invalid = nullptr;
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_gather(data, data, 8); }, {"overlap", "8 bytes"});
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_to_all(data, data + 8, 8); }, {"overlap"});
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_to_all(data, nullptr, 8); }, {"out", "is null"});
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_to_all(data, data, SIZE_MAX / 2 + 1); },
                 {"9223372036854775808"});
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_reduce(data, data, 8, Dtype::u8); }, {"not u8"});
  expect_refusal(invalid, [](auto& comm, auto* data) { comm.all_reduce(data + 2, data + 64, 8, Dtype::f32); },
                 {"not aligned"});
  expect_refusal(
      static_cast<Unsupported*>(nullptr),
      [](auto& comm, auto* data) { comm.all_reduce(data, data, 8, Dtype::f32, {.path = Path::copy_engine}); },
      {"all_reduce", under_test().spans_nodes ? "network path" : "direct path"});
}

TEST(Collective, MoreRanksThanAWarpHasLanesTakePart) {
  if (under_test().is_gpu() || under_test().rank_per_process) GTEST_SKIP() << "It needs 35 ranks as threads.";
  on_ranks(35, [](Communicator& comm) {
    CollectiveRig rig(comm, 35 * 2000);
    for (const Op op : kOps) {
      for (const std::size_t count : {1, 1000}) rig.round({.op = op, .count = count});
    }
  });
}

}  // namespace
}  // namespace warpwire::test
