#include "support/device.hpp"

namespace warpwire::test {
namespace {

constexpr std::array kGroups{GroupKind::thread, GroupKind::warp, GroupKind::block};

/// Ranks 0, 2 and 4 are one node, and 1 and 3 another.
void interleave_nodes(detail::CommSetup& setup) { setup.options.node = setup.rank % 2 == 0 ? "even" : "odd"; }

TEST(DeviceApi, GroupsVoteCountAndFindTheLastBlock) {
  on_ranks(1, [](Communicator& comm) {
    Kernels kernels(comm);
    const View words = comm.allocate_local(64);
    for (const int blocks : {1, 5, 3})
      kernels.run("group_calls", {.value = static_cast<std::uint64_t>(blocks), .to = words.data()}, blocks);
    EXPECT_EQ(kernels.report(2), (std::vector<std::uint64_t>{0, 3}));
  });
}

TEST(DeviceApi, ABulkMoverWorksWithAnyAmountOfStaging) {
  on_ranks(1, [](Communicator& comm) {
    Kernels kernels(comm);
    constexpr std::size_t kBytes = 20000;
    for (const std::size_t staging : {0, 100, 700, 16384}) {
      const Bytes data = random_bytes(kBytes * kernels.warps(), staging);
      const View from = on_device(comm, data);
      const View to = comm.allocate_local(data.size());
      kernels.run("bulk_copy", {.bytes = kBytes, .staging_bytes = staging, .from = from.data(), .to = to.data()});
      EXPECT_TRUE(same(download<std::uint8_t>(comm, to.data(), data.size()), data));
    }
  });
}

TEST(DeviceApi, ASignalIsNeverSeenBeforeTheGroupsWrites) {
  WW_SKIP_ACROSS_NODES("It stores to its peers.");
  for (const GroupKind group : kGroups) {
    on_ranks(3, [&](Communicator& comm) {
      Kernels kernels(comm);
      const Window window = comm.allocate(1200);
      kernels.run("signal_ring", {.window = window.handle(), .group = group, .rounds = under_test().scaled(500)});
      comm.synchronize();
      EXPECT_EQ(kernels.report(), 0);
    });
  }
}

TEST(DeviceApi, BlocksMeetOnBarrierSlotsOfTheirOwn) {
  WW_SKIP_ACROSS_NODES("It loads from its peers.");
  for (const GroupKind group : kGroups) {
    on_ranks(5, [&](Communicator& comm) {
      Kernels kernels(comm);
      const Window window = comm.allocate(64);
      for (const Team team : {Team::world, Team::local, Team::world}) {
        kernels.run("barrier_rounds",
                    {.window = window.handle(), .group = group, .team = team, .rounds = under_test().scaled(100)}, 3);
      }
      comm.synchronize();
      EXPECT_EQ(kernels.report(), 0);
    });
  }
}

TEST(DeviceApi, TeamsFollowNodesAndNotRankOrder) {
  on_ranks(5,
           [](Communicator& comm) {
             Kernels kernels(comm);
             const Window window = comm.allocate(64);
             const int me = comm.rank();
             const std::vector<int> local = me % 2 == 0 ? std::vector{0, 2, 4} : std::vector{1, 3};
             const std::vector<int> rail = me == 4 ? std::vector{4} : std::vector{me / 2 * 2, me / 2 * 2 + 1};
             EXPECT_EQ(comm.local_ranks(), local);
             for (const auto& [team, members] :
                  {std::pair(Team::local, local), {Team::rail, rail}, {Team::world, {0, 1, 2, 3, 4}}}) {
               std::vector<std::uint64_t> expected{
                   members.size(), static_cast<std::uint64_t>(std::ranges::find(members, me) - members.begin())};
               for (const int member : members)
                 expected.insert(expected.end(), {static_cast<std::uint64_t>(member), member % 2 == me % 2});
               kernels.run("describe_team", {.window = window.handle(), .team = team});
               EXPECT_EQ(kernels.report(expected.size()), expected);
             }
             Kernels meeting(comm);
             comm.barrier();
             meeting.run("barrier_rounds", {.window = window.handle(), .team = Team::local, .rounds = 10});
             comm.synchronize();
             EXPECT_EQ(meeting.report(), 0);
           },
           {.customise = interleave_nodes});
}

TEST(DeviceApi, AWaitThatTimesOutSaysWhatItSawAndFailsInEveryThread) {
  const auto hasty = new_invitation();
  on_ranks(2, [&](Communicator& patient) {
    Kernels loaded(patient);
    patient.barrier();
    Communicator comm = connect(hasty, patient.rank(), 2, {.timeout = under_test().seconds(0.2)});
    Kernels kernels(comm);
    comm.barrier();
    if (comm.rank() == 1) {
      kernels.run("signal_once", {.peer = 0, .slot = 4, .value = 2});
    } else {
      kernels.run("wait_once", {.group = GroupKind::warp, .peer = 1, .slot = 4, .value = 3});
      expect_peer_error([&] { comm.synchronize(); }, {1},
                        {"wait_signal on rank 0: rank 1 did not arrive", "expected 3, saw 2"});
      EXPECT_EQ(kernels.report(), backend_of(comm).device().warp_size);
      expect_peer_error([&] { comm.check(); }, {1}, {"expected 3, saw 2"});
    }
    patient.barrier();
  });
}

TEST(DeviceApi, ASignalSentBeforeAPeerClosedStillCounts) {
  on_ranks(2, [](Communicator& comm) {
    Kernels kernels(comm);
    comm.barrier();
    if (comm.rank() == 1) return kernels.run("signal_once", {.peer = 0, .value = 1}), comm.synchronize();
    sleep_seconds(0.1);
    kernels.run("wait_once", {.peer = 1, .value = 1});
    comm.synchronize();
    kernels.run("wait_once", {.peer = 1, .value = 2});
    expect_peer_error([&] { comm.synchronize(); }, {1}, {"rank 1 closed or died"});
  });
}

TEST(DeviceApi, AMailboxsEpochMayWrapRound) {
  on_ranks(1,
           [](Communicator& comm) {
             Kernels kernels(comm);
             const Window window = comm.allocate(8);
             const auto outcome = [&](std::uint64_t posted, std::uint64_t awaited) {
               kernels.run("post_and_wait", {.window = window.handle(), .value = posted, .bytes = awaited});
               return kernels.report();
             };
             constexpr std::uint64_t kWrap = std::uint64_t{1} << 32;
             EXPECT_EQ(outcome(kWrap, kWrap), 770);
             EXPECT_EQ(outcome(kWrap + 1, kWrap - 1), 771);
             EXPECT_EQ(outcome(kWrap - 1, kWrap + 1), 0);
             expect_peer_error([&] { comm.synchronize(); }, {0}, {"test #5", "expected epoch 1, saw 4294967295"});
           },
           {.timeout = 0.1});
}

TEST(DeviceApi, ABadPeerOrSlotIsReportedWithItsValue) {
  const std::vector<std::tuple<const char*, Arguments, std::string>> mistakes{
      {"signal_once", {.peer = 1}, "signal on rank 0: rank 1 is not in [0, 1)"},
      {"signal_once", {.slot = 256}, "signal slot 256 is not in [0, 256)"},
      {"wait_once", {.peer = -1}, "wait_signal on rank 0: rank -1 is not in [0, 1)"},
      {"barrier_once", {.slot = -3}, "barrier slot -3 is not in [0, 256)"}};
  for (const auto& mistake : mistakes) {
    on_ranks(1, [&](Communicator& comm) {
      Kernels kernels(comm);
      kernels.run(std::get<0>(mistake), std::get<1>(mistake));
      expect_error<InvalidArgument>([&] { comm.synchronize(); }, {std::get<2>(mistake)});
    });
  }
}

}  // namespace
}  // namespace warpwire::test
