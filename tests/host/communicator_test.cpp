#include <sys/socket.h>

#include <latch>

#include "bootstrap/connection.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const CommunicatorOptions kOnCpu{.backend = "cpu", .timeout = 20};
const CommunicatorOptions kHasty{.backend = "cpu", .timeout = 0.3};

TEST(Rendezvous, RanksMayComeInAnyOrderAndAnIdMayBeUsedAgain) {
  const UniqueId id = unique_id({.interface = "lo"});
  EXPECT_TRUE(detail::Invitation::decode(id).root.is_loopback());
  in_threads(4, [&](int rank) {
    for (const int late : {0, 3}) {
      if (rank == late) sleep_seconds(0.05);
      Communicator comm(id, rank, 4, kOnCpu);
      EXPECT_EQ(comm.rank(), rank);
      EXPECT_EQ(comm.size(), 4);
      EXPECT_EQ(comm.backend(), "cpu");
      EXPECT_EQ(comm.local_ranks(), (std::vector{0, 1, 2, 3}));
      comm.barrier();
    }
  });
}

TEST(Rendezvous, StrangersAreDroppedAndDisturbNothing) {
  const UniqueId id = unique_id();
  const detail::Invitation invitation = detail::Invitation::decode(id);
  in_threads(2, [&](int rank) {
    std::vector<detail::Connection> strangers;
    if (rank == 1) {
      const detail::Deadline deadline(10);
      // One says nothing, one talks nonsense, one promises a huge frame, and one stops halfway through a header.
      for (const std::string& words :
           {std::string(), std::string("GET / HTTP/1.1\r\n\r\n"), std::string(8, '\xff'), std::string("\x01w")}) {
        int error = 0;
        detail::Connection connection;
        while (!connection && !deadline.passed())
          connection = detail::Connection::open(invitation.root, deadline, error);
        EXPECT_EQ(send(connection.socket(), words.data(), words.size(), MSG_NOSIGNAL), std::ssize(words));
        strangers.push_back(std::move(connection));
      }
      EXPECT_FALSE(strangers[2].receive(deadline));
      EXPECT_TRUE(strangers[2].ended());
      detail::Invitation forged = invitation;
      forged.secret.back() ^= 1;
      expect_peer_error([&] { Communicator(forged.encode(), 1, 2, kHasty); }, {0},
                        {"dropped the connection", "same unique id"});
    }
    Communicator(id, rank, 2, kOnCpu).barrier();
  });
}

TEST(Rendezvous, AMissingRankIsNamedOnEveryOther) {
  for (const int missing : {0, 2}) {
    const UniqueId id = unique_id();
    in_threads(4, [&](int rank) {
      if (rank == missing) return;
      expect_peer_error([&] { Communicator(id, rank, 4, {.backend = "cpu", .timeout = 0.5}); }, {missing},
                        {"rank " + std::to_string(missing), "within 0.5 s"});
    });
  }
}

TEST(Rendezvous, RanksThatDisagreeAreAllTold) {
  const UniqueId sizes = unique_id();
  in_threads(3, [&](int rank) {
    expect_error<InvalidArgument>([&] { Communicator(sizes, rank, rank == 1 ? 4 : 3, kOnCpu); },
                                  {"size=3 on rank 0", "size=4 on rank 1"});
  });
  const UniqueId twins = unique_id();
  in_threads(3, [&](int rank) {
    expect_error<InvalidArgument>([&] { Communicator(twins, std::min(rank, 1), 3, kOnCpu); }, {"both given rank=1"});
  });
}

TEST(Rendezvous, BadArgumentsAreRefusedWithTheirValues) {
  const UniqueId id = unique_id();
  expect_error<InvalidArgument>([&] { Communicator(UniqueId{}, 0, 1); }, {"not made by unique_id()"});
  expect_error<InvalidArgument>([&] { Communicator(id, 2, 2); }, {"rank=2", "[0, 2)"});
  expect_error<InvalidArgument>([&] { Communicator(id, 0, 0); }, {"size=0"});
  expect_error<InvalidArgument>([&] { Communicator(id, 0, 1, {.timeout = -1}); }, {"timeout=-1"});
  expect_error<InvalidArgument>([&] { Communicator(id, 0, 1, {.backend = "gpu"}); }, {"\"gpu\""});
  expect_error<InvalidArgument>([&] { Communicator(id, 0, 1, {.backend = "cpu", .device = 3}); }, {"device=3"});
  expect_error<Unsupported>([&] { Communicator(id, 0, 1, {.backend = "hip"}); }, {"HIP"});
  expect_error<InvalidArgument>([] { unique_id({.interface = "nosuch9"}); }, {"\"nosuch9\"", "lo"});
}

TEST(Rendezvous, OneRanksFailureToStartIsEveryRanksError) {
  const UniqueId id = unique_id();
  in_threads(3, [&](int rank) {
    const auto start = [&] { Communicator(id, rank, 3, {.backend = rank == 1 ? "hip" : "cpu"}); };
    rank == 1 ? void(expect_error<Unsupported>(start, {"HIP"})) : expect_peer_error(start, {1}, {"rank 1", "HIP"});
  });
}

TEST(Rendezvous, CudaWorksOrSaysWhyNotAndAutoAlwaysWorks) {
  const std::string chosen = Communicator(unique_id(), 0, 1).backend();
  const auto ask_for_cuda = [] { return Communicator(unique_id(), 0, 1, {.backend = "cuda"}).backend(); };
  if (chosen == "cuda") {
    EXPECT_EQ(ask_for_cuda(), "cuda");
  } else {
    EXPECT_EQ(chosen, "cpu");
    expect_error<Unsupported>(ask_for_cuda, {"backend \"cpu\""});
  }
}

TEST(Communicator, NobodyLeavesABarrierBeforeAllHaveCome) {
  std::atomic<int> arrivals = 0;
  on_ranks(5, [&](Communicator& comm) {
    for (int round = 1; round <= 20; ++round) {
      if (comm.rank() == round % 5) sleep_seconds(0.002);
      ++arrivals;
      comm.barrier();
      EXPECT_GE(arrivals, 5 * round);
    }
  });
}

TEST(Communicator, ABarrierNamesTheRankThatDoesNotCome) {
  std::latch done(3);
  on_ranks(3,
           [&](Communicator& comm) {
             if (comm.rank() != 1) {
               expect_peer_error([&] { comm.barrier(); }, {1}, {"barrier", "rank 1 did not arrive within 1 s"});
               expect_peer_error([&] { comm.check(); }, {1}, {"barrier"});
             }
             done.arrive_and_wait();
           },
           {.timeout = 1});
}

TEST(Communicator, DifferentCollectiveCallsAreAnErrorAndNotAMixUp) {
  on_ranks(2, [](Communicator& comm) {
    expect_error<InvalidArgument>([&] { comm.rank() == 0 ? comm.barrier() : void(comm.allocate(8)); },
                                  {"barrier was called on rank 0", "allocate was called on rank 1"});
    comm.barrier();
  });
}

TEST(Communicator, SplitOrdersByKeyAndOutlivesItsParent) {
  const UniqueId id = unique_id();
  in_threads(6, [&](int rank) {
    // Two nodes make the control plane use TCP too.
    Communicator parent(id, rank, 6, {.backend = "cpu", .node = rank < 3 ? "a" : "b"});
    Communicator across = parent.split(rank % 2, -rank);
    Communicator within = parent.split(rank / 3);
    parent.close();
    EXPECT_EQ(across.size(), 3);
    EXPECT_EQ(across.rank(), 2 - rank / 2);
    EXPECT_EQ(across.local_ranks().size(), rank == 1 || rank == 4 ? 1 : 2);
    across.barrier();
    EXPECT_EQ(within.rank(), rank % 3);
    const MoeOptions options{.num_experts = 3, .top_k = 2, .hidden = 8, .max_tokens = 4};
    MoeRig(within, options).round(Batch(options, {4, 2, 3}, rank / 3));
  });
}

TEST(Spawn, RunsEveryRankInItsNode) {
  std::array<std::vector<int>, 4> neighbours;
  spawn([&](Communicator& comm) { neighbours.at(comm.rank()) = comm.local_ranks(); }, 4,
        {.backend = "cpu", .nodes = 2});
  EXPECT_EQ(neighbours, (std::array<std::vector<int>, 4>{{{0, 1}, {0, 1}, {2, 3}, {2, 3}}}));
  expect_error<InvalidArgument>([] { spawn([](Communicator&) {}, 3, {.nodes = 2}); }, {"3 ranks", "2 nodes"});
}

TEST(Spawn, ThrowsTheCauseAndNotItsEffects) {
  const auto body = [](Communicator& comm) {
    if (comm.rank() == 2) throw std::out_of_range("rank 2's own trouble");
    comm.barrier();
  };
  EXPECT_LT(seconds_taken([&] { EXPECT_THROW(spawn(body, 4, {.backend = "cpu"}), std::out_of_range); }), 10);
}

}  // namespace
}  // namespace warpwire::test
