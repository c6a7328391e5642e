// Ranks as processes. Each test starts itself again, once for each rank.
#include "support/process.hpp"

#include <unistd.h>

#include <csignal>

#include "bootstrap/environment.hpp"
#include "support/collective_rig.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kProcessOptions{.num_experts = 10, .top_k = 3, .hidden = 200, .max_tokens = 16, .scale_bytes = 8};

/// `statuses` is how each process must end.
void on_processes(const std::vector<int>& statuses, const std::function<void(Communicator&)>& body,
                  int ranks_in_each = 1, const RankOptions& options = {}) {
  if (is_rank_process()) {
    const detail::JobPlace place = detail::place_from_environment();
    const auto run_rank = [&](int index) {
      Communicator comm =
          connect(place.invitation, place.rank * ranks_in_each + index, place.size * ranks_in_each, options);
      body(comm);
    };
    return ranks_in_each == 1 ? run_rank(0) : in_threads(ranks_in_each, run_rank);
  }
  const std::vector<Outcome> outcomes = rerun_as_processes(static_cast<int>(statuses.size()));
  for (std::size_t rank = 0; rank < statuses.size(); ++rank) {
    EXPECT_EQ(outcomes[rank].status, statuses[rank]) << "rank " << rank << '\n'
                                                     << outcomes[rank].out << outcomes[rank].err;
  }
}

TEST(Processes, ExchangeAndShareRegisteredMemory) {
  WW_SKIP_ACROSS_NODES("It loads from its peers.");
  on_processes({0, 0, 0}, [](Communicator& comm) {
    MoeRig rig(comm, kProcessOptions);
    for (int round = 0; round < 3; ++round) rig.round(Batch(kProcessOptions, {16, round, 9}, round));

    const std::size_t offset = std::size_t{0x2400} * (comm.rank() + 1);
    const View memory = on_device(comm, random_bytes(0x10000, comm.rank()));
    const Window window = comm.register_memory(memory.data() + offset, 100);
    const int peer = (comm.rank() + 1) % 3;
    const Bytes theirs = random_bytes(0x10000, peer);
    const auto start = theirs.begin() + std::ptrdiff_t{0x2400} * (peer + 1);
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view(peer).data(), 100), {start, start + 100}));
  });
}

TEST(Processes, SeveralThreadsInEachGatherOnBothPaths) {
  WW_SKIP_ACROSS_NODES("It needs copy engines.");
  on_processes({0, 0}, expect_all_gathers_to_work, 3);
}

TEST(Processes, ARankKilledInsideDispatchIsNamedAtOnce) {
  on_processes({0, 0, -SIGKILL, 0}, [](Communicator& comm) {
    MoeRig rig(comm, kProcessOptions);
    rig.round(Batch(kProcessOptions, {16, 16, 16, 16}, 1));
    comm.barrier();
    std::jthread killer;
    if (comm.rank() == 2) killer = std::jthread([] { sleep_seconds(0.2), raise(SIGKILL); });
    // Rank 3 comes late, so rank 2 has posted its counts and is waiting when it dies.
    if (comm.rank() == 3) sleep_seconds(under_test().is_gpu() ? 1.5 : 0.5);
    const double seconds = seconds_taken([&] {
      expect_peer_error([&] { rig.dispatch(16), comm.synchronize(); }, {2}, {"dispatch #2", "rank 2 closed or died"});
    });
    EXPECT_LT(seconds, under_test().seconds(5));
    comm.close();
    check_rounds(kProcessOptions, {{16}});
  });
}

TEST(Processes, AStoppedPeerIsNamedByTheDeadlineOfAPutToIt) {
  if (under_test().is_gfx()) GTEST_SKIP() << "It needs UCX, which cannot carry a pretended GPU's memory.";
  const ScopedNodes nodes({0, 1});
  const auto body = [](Communicator& comm) {
    const Window window = comm.allocate(64);
    const int peer = 1 - comm.rank();
    upload<int>(comm, window.view().data(), {getpid()});
    comm.put(window, peer, window.view().data(), 4, {.offset = 8, .signal = 0});
    comm.wait_signal(peer, 0, 1);
    const int other_process = download<int>(comm, window.view().data() + 8, 1)[0];
    comm.barrier();
    if (comm.rank() == 1) return sleep_seconds(under_test().seconds(1));
    kill(other_process, SIGSTOP);
    sleep_seconds(0.05);
    const double seconds = seconds_taken([&] {
      expect_peer_error([&] { comm.put(window, 1, window.view().data(), 8), comm.synchronize(); }, {1},
                        {"Rank 0 cannot reach rank 1 over", "did not answer within"});
      comm.close();
    });
    EXPECT_LT(seconds, under_test().seconds(1.5));
    kill(other_process, SIGCONT);
  };
  on_processes({0, 0}, body, 1, {.timeout = under_test().seconds(1)});
}

TEST(Processes, ExitWithNothingClosedWaitsForNobody) {
  on_processes({0, 0}, [](Communicator& comm) {
    MoeRig rig(comm, kProcessOptions);
    rig.round(Batch(kProcessOptions, {16, 16}, 1));
    const Window window = comm.allocate(64);
    upload(comm, window.view().data(), Bytes(64, 1 + comm.rank()));
    comm.barrier();
    if (comm.rank() == 1) {
      expect_peer_error([&] { comm.barrier(); }, {0}, {"rank 0 closed or died"});
      if (!under_test().spans_nodes) {
        EXPECT_TRUE(same(peek<std::uint8_t>(comm, window.view(0).data(), 64), Bytes(64, 1)));
      }
    }
    std::exit(::testing::Test::HasFailure() ? 1 : 0);
  });
}

}  // namespace
}  // namespace warpwire::test
