// The kernels' side of an SDMA ring, in waves of 64 and of 32. Ranks are threads, each on a GPU of its own.
#include <latch>

#include "amd/engine_rig.hpp"
#include "warpwire/detail/engine_ring.hpp"

namespace warpwire::test {
namespace {

constexpr std::uint64_t kRingBytes = detail::kLeastEngineRingBytes;

class Rings : public ::testing::TestWithParam<const char*> {
 protected:
  static void in_a_process(const std::function<void()>& body) {
    in_processes(1, {.arch = GetParam()}, [&](int) { body(); });
  }
};

INSTANTIATE_TEST_SUITE_P(, Rings, ::testing::Values("gfx942", "gfx1250"), name_of_arch);

/// They fill a ring several times over. Their packets differ in length, so its end falls at different places in them.
struct ManyPuts {
  static constexpr int kCount = 1500;
  static constexpr std::size_t kEach = 24;
  static constexpr std::size_t kBytes = kCount * kEach;
  static constexpr int kSignals = kCount / 3;

  static std::vector<Step> to(int peer, const EngineRig& rig) {
    std::vector<Step> script;
    for (int put = 0; put < kCount; ++put) {
      script.push_back(rig.put(peer, put * kEach, kEach, put % 3 == 2 ? 0 : detail::kNoSlot));
      script.back().deferred = put % 7 == 0;
    }
    return script;
  }

  static void expect_from(int source, Communicator& comm, EngineRig& rig) {
    comm.wait_signal(source, 0, kSignals);
    EXPECT_TRUE(same(rig.inbox(), rig.data_of(source)));
    EXPECT_EQ(rig.signals_from(source, 0), kSignals);
  }
};

std::uint64_t most_waiting_bytes() {
  std::uint64_t most = 0;
  for (const pretended::QueueReport& queue : pretended::report_queues()) most = std::max(most, queue.waiting_bytes);
  return most;
}

TEST_P(Rings, PacketsGoRoundAndNoneCrossesTheEnd) {
  in_a_process([] {
    on_ranks(2, [](Communicator& comm) {
      EngineRig rig(comm, ManyPuts::kBytes);
      rig.post(ManyPuts::to(1 - comm.rank(), rig));
      ManyPuts::expect_from(1 - comm.rank(), comm, rig);
      comm.barrier();
    });
    const pretended::PacketCounts served = pretended::packets_served();
    EXPECT_EQ(served.copies, 2 * ManyPuts::kCount);
    EXPECT_GE(served.laps, 2 * 6);
    EXPECT_GT(served.nops, 0);
  });
}

TEST_P(Rings, AFullRingHoldsTheKernelUntilTheEngineMoves) {
  in_a_process([] {
    std::optional<pretended::HeldEngines> held(std::in_place);
    std::atomic<bool> all_posted = false;
    on_ranks(2, [&](Communicator& comm) {
      EngineRig rig(comm, ManyPuts::kBytes);
      if (comm.rank() == 0) {
        rig.post(ManyPuts::to(1, rig));
        all_posted = true;
      } else {
        constexpr std::uint64_t kNearlyFull = kRingBytes - 200;
        for (const detail::Deadline deadline(10); most_waiting_bytes() < kNearlyFull && !deadline.passed();)
          sleep_seconds(0.001);
        sleep_seconds(0.05);
        EXPECT_GE(most_waiting_bytes(), kNearlyFull);
        EXPECT_FALSE(all_posted);
        EXPECT_TRUE(same(rig.inbox(), Bytes(ManyPuts::kBytes)));
        held.reset();
        ManyPuts::expect_from(0, comm, rig);
      }
      comm.barrier();
    });
  });
}

/// The wait must end and be named, and the next communicator must find the rings whole.
void expect_stuck_engine_to_time_out(const std::function<void(EngineRig&)>& post, const std::string& wait) {
  on_ranks(1,
           [&](Communicator& comm) {
             EngineRig rig(comm, ManyPuts::kBytes);
             const pretended::HeldEngines held;
             post(rig);
             expect_peer_error([&] { comm.check(); }, {0}, {wait, "within 0.2 s"});
           },
           {.timeout = 0.2});
  on_ranks(1, expect_all_to_all);
}

TEST_P(Rings, APostToAnEngineThatNeverMovesTimesOut) {
  in_a_process([] {
    expect_stuck_engine_to_time_out([](EngineRig& rig) { rig.post(ManyPuts::to(0, rig)); },
                                    "post, waiting for the engine");
  });
}

TEST_P(Rings, AFlushOfAnEngineThatNeverMovesTimesOut) {
  in_a_process([] {
    expect_stuck_engine_to_time_out([](EngineRig& rig) { rig.post({rig.put(0, 0, 8), {.action = Action::flush}}); },
                                    "flush, waiting for the engine");
  });
}

TEST_P(Rings, AClosedWindowStaysMappedForThePacketsThatNameIt) {
  in_a_process([] {
    on_ranks(2, [](Communicator& comm) {
      EngineRig rig(comm, 4096);
      if (comm.rank() == 0) {
        const pretended::HeldEngines held;
        rig.post({rig.put(1, 0, 4096, 0)});
        rig.window.close();
        // It first frees what is no longer in use.
        comm.allocate_local(8);
      } else {
        comm.wait_signal(0, 0, 1);
        EXPECT_TRUE(same(rig.inbox(), rig.data_of(0)));
      }
      comm.barrier();
    });
  });
}

TEST_P(Rings, ALongCopyIsSplitAndSignalledOnce) {
  static constexpr std::size_t kMostInPacket = 0x3fffe0;
  in_a_process([] {
    for (const auto& [bytes, packets] :
         {std::pair{kMostInPacket, 1}, {kMostInPacket + 1, 2}, {2 * kMostInPacket + 5, 3}}) {
      const std::uint64_t before = pretended::packets_served().copies;
      on_ranks(2, [bytes = bytes](Communicator& comm) {
        EngineRig rig(comm, bytes);
        if (comm.rank() == 0) rig.post({rig.put(1, 0, bytes, 0)});
        comm.barrier();
        if (comm.rank() == 0) return;
        EXPECT_TRUE(same(rig.inbox(), rig.data_of(0)));
        EXPECT_EQ(rig.signals_from(0, 0), 1);
      });
      EXPECT_EQ(pretended::packets_served().copies - before, packets);
    }
  });
}

/// Thread t of each rank sends to the rank that is 1 + t % peers further on.
void expect_flood(Communicator& comm, GroupKind group, int peers) {
  constexpr int kThreads = 384;
  constexpr int kRounds = 3;
  constexpr std::size_t kThreadBytes = 8 * kRounds;
  const auto source = [&](int thread) { return (comm.rank() + 2 * comm.size() - 1 - thread % peers) % comm.size(); };
  EngineRig rig(comm, kThreads * kThreadBytes);
  rig.kernels.run("channel_flood",
                  {.window = rig.window.handle(),
                   .group = group,
                   .path = Path::copy_engine,
                   .peer = comm.rank() + 1,
                   .rounds = kRounds,
                   .value = static_cast<std::uint64_t>(peers),
                   .bytes = kThreads * kThreadBytes},
                  kThreads / (rig.kernels.warps() * backend_of(comm).device().warp_size));
  comm.barrier();
  Bytes expected(kThreads * kThreadBytes);
  for (int first = 0; first < peers; ++first) {
    const Bytes theirs = rig.data_of(source(first));
    for (int thread = first; thread < kThreads; thread += peers)
      std::copy_n(&theirs[thread * kThreadBytes], kThreadBytes, &expected[thread * kThreadBytes]);
    EXPECT_EQ(rig.signals_from(source(first), 0), kThreads / peers * kRounds);
  }
  EXPECT_TRUE(same(rig.inbox(), expected));
}

TEST_P(Rings, HundredsOfThreadsOrLanesPostToOnePeerOrToSeveral) {
  in_a_process([] {
    for (const GroupKind group : {GroupKind::thread, GroupKind::lanes}) {
      for (const int peers : {1, 3}) on_ranks(3, [&](Communicator& comm) { expect_flood(comm, group, peers); });
    }
  });
}

TEST_P(Rings, TwoCommunicatorsShareThemAtOnce) {
  in_a_process([] {
    std::latch all_ready(4);
    in_threads(2, [&](int which) {
      on_ranks(2, [&](Communicator& comm) {
        EngineRig rig(comm, ManyPuts::kBytes, which);
        const std::vector<Step> script = ManyPuts::to(1 - comm.rank(), rig);
        all_ready.arrive_and_wait();
        rig.post(script);
        ManyPuts::expect_from(1 - comm.rank(), comm, rig);
        comm.barrier();
      });
    });
    // Each of the two GPUs has a link to itself and one to the other.
    EXPECT_EQ(pretended::report_queues().size(), 4 * detail::kRingsPerLink);
    EXPECT_EQ(pretended::packets_served().copies, 4 * ManyPuts::kCount);
  });
}

}  // namespace
}  // namespace warpwire::test
