#include <ctime>

#include "support/device.hpp"

namespace warpwire::test {
namespace {

/// A window with random bytes at its start, and scripts of calls on it.
class ChannelRig {
 public:
  static constexpr std::size_t kPart = 1 << 16;
  // The parts: what this rank sends, what arrives, and what a kernel saw there.
  static constexpr std::size_t kSource = 0, kInbox = kPart, kSeen = 2 * kPart;

  ChannelRig(Communicator& comm, Path path, GroupKind group)
      : comm_(comm),
        kernels_(comm),
        path_(path),
        group_(group),
        window_(comm.allocate(3 * kPart)),
        steps_(comm.allocate_local(kPart)) {
    upload(comm, window_.view().data(), data_of(comm.rank()));
    comm.barrier();
  }

  static Bytes data_of(int rank) { return random_bytes(kPart, rank); }
  int next() const { return (comm_.rank() + 1) % comm_.size(); }
  int previous() const { return (comm_.rank() + comm_.size() - 1) % comm_.size(); }

  void run(const std::vector<Step>& steps) {
    upload(comm_, steps_.data(), steps);
    kernels_.run("channel_steps", {.window = window_.handle(),
                                   .group = group_,
                                   .path = path_,
                                   .rounds = static_cast<int>(steps.size()),
                                   .from = steps_.data()});
    comm_.synchronize();
  }

  Bytes part(std::size_t offset) { return download<std::uint8_t>(comm_, window_.view().data() + offset, kPart); }

  /// For each call, as lanes each make their own.
  std::uint64_t count(int source, int slot) {
    kernels_.run("read_count", {.peer = source, .slot = slot});
    const auto calls =
        static_cast<std::uint64_t>(group_ == GroupKind::lanes ? backend_of(comm_).device().warp_size : 1);
    const std::uint64_t total = kernels_.report();
    EXPECT_EQ(total % calls, 0);
    return total / calls;
  }

 private:
  Communicator& comm_;
  Kernels kernels_;
  Path path_;
  GroupKind group_;
  Window window_;
  View steps_;
};

using Rig = ChannelRig;

void for_every_path_and_scope(int ranks, const std::function<void(Communicator&, Rig&)>& body) {
  for (const Path path : paths_under_test()) {
    for (const GroupKind group : {GroupKind::thread, GroupKind::lanes, GroupKind::warp, GroupKind::block}) {
      on_ranks(ranks,
               [&](Communicator& comm) {
                 SCOPED_TRACE(testing::Message()
                              << "path " << static_cast<int>(path) << ", group " << static_cast<int>(group));
                 Rig rig(comm, path, group);
                 body(comm, rig);
                 // A get over the network needs its peer to be there.
                 comm.barrier();
               },
               {.path = path});
    }
  }
}

/// Ranges of many sizes and both ends' alignments, with gaps between them, and what they leave in a blank part.
struct Ranges {
  explicit Ranges(const Bytes& source) {
    std::size_t at = 0;
    for (const std::size_t bytes : {0, 1, 3, 4, 15, 16, 17, 100, 1024, 4099}) {
      for (const auto& [to, from] : {std::pair(0, 0), {5, 5}, {4, 8}, {3, 7}, {1, 2}}) {
        steps.push_back({.to = at + to, .from = at + from, .bytes = bytes});
        std::copy_n(&source[at + from], bytes, &result[at + to]);
        at += bytes / 16 * 16 + 48;
      }
    }
  }

  std::vector<Step> as(Step like) const {
    std::vector<Step> script;
    for (const Step& range : steps) {
      like.to = Rig::kInbox + range.to, like.from = range.from, like.bytes = range.bytes;
      script.push_back(like);
    }
    return script;
  }

  std::vector<Step> steps;
  Bytes result = Bytes(Rig::kPart);
};

std::vector<Step> operator+(std::vector<Step> first, const Step& then) {
  first.push_back(then);
  return first;
}

constexpr Step kKeepInbox{.action = Action::keep, .to = Rig::kSeen, .from = Rig::kInbox, .bytes = Rig::kPart};
constexpr Step kScribbleOnSource{.action = Action::scribble, .to = Rig::kSource, .bytes = Rig::kPart};

Step wait_for(int source, int slot, std::uint64_t count) {
  return {.action = Action::wait_signal, .peer = source, .remote_slot = slot, .value = count};
}

TEST(Channel, PutsOfAnySizeAndAlignmentAreThereWhenTheirSignalsAre) {
  for_every_path_and_scope(3, [](Communicator&, Rig& rig) {
    const Ranges ranges(Rig::data_of(rig.previous()));
    rig.run(ranges.as({.action = Action::put, .peer = rig.next(), .remote_slot = 7}) +
            wait_for(rig.previous(), 7, ranges.steps.size()) + kKeepInbox);
    EXPECT_TRUE(same(rig.part(Rig::kSeen), ranges.result));
    EXPECT_EQ(rig.count(rig.previous(), 7), ranges.steps.size());
  });
}

TEST(Channel, GetsMayBeReadAfterEachWayOfWaiting) {
  for (const Action way : {Action::flush, Action::flush_peer, Action::wait_ticket, Action::wait_signal}) {
    for_every_path_and_scope(2, [&](Communicator& comm, Rig& rig) {
      const Ranges ranges(Rig::data_of(rig.next()));
      Step step{.action = Action::get, .peer = rig.next(), .queue = kQueues - 1, .local_slot = 2, .deferred = true};
      std::vector<Step> script = ranges.as(step);
      if (way == Action::wait_ticket || way == Action::wait_signal) {
        step.action = way == Action::wait_ticket ? Action::take_ticket : Action::commit;
        script.push_back(step);
      }
      step.action = way;
      rig.run(script + (way == Action::wait_signal ? wait_for(comm.rank(), 2, ranges.steps.size()) : step) +
              kKeepInbox);
      EXPECT_TRUE(same(rig.part(Rig::kSeen), ranges.result));
    });
  }
}

TEST(Channel, ATicketWaitsForItsOwnQueueOnAnyChannel) {
  for_every_path_and_scope(2, [&](Communicator& comm, Rig& rig) {
    const int peer = rig.next();
    rig.run({{.action = Action::get, .peer = peer, .queue = 1, .to = Rig::kInbox, .bytes = Rig::kPart},
             {.action = Action::take_ticket, .peer = peer, .queue = 1},
             {.action = Action::wait_ticket, .peer = comm.rank(), .queue = 2},
             kKeepInbox});
    EXPECT_TRUE(same(rig.part(Rig::kSeen), Rig::data_of(peer)));
  });
}

TEST(Channel, TheSourceMayBeReusedAfterAFlushOrALocalSignal) {
  for (const bool flush : {true, false}) {
    for_every_path_and_scope(2, [&](Communicator& comm, Rig& rig) {
      const int peer = rig.next();
      rig.run({{.action = Action::put, .peer = peer, .local_slot = 1, .to = Rig::kInbox, .bytes = Rig::kPart},
               flush ? Step{.action = Action::flush, .peer = peer} : wait_for(comm.rank(), 1, 1),
               kScribbleOnSource});
      comm.barrier();
      EXPECT_TRUE(same(rig.part(Rig::kInbox), Rig::data_of(peer)));
    });
  }
}

TEST(Channel, ASignalCoversTheDeferredPutsAndValuesBeforeIt) {
  for_every_path_and_scope(2, [](Communicator&, Rig& rig) {
    constexpr std::uint64_t kValue = 0xfedcba9876543210;
    constexpr std::uint64_t kAmount = (std::uint64_t{1} << 40) + 5;
    constexpr std::size_t kBytes = 64 * 512;
    const int peer = rig.next();
    std::vector<Step> script;
    // These follow each other at both ends, so the proxy merges them.
    for (std::size_t at = 0; at < kBytes; at += 512) {
      script.push_back({.action = Action::put,
                        .peer = peer,
                        .queue = 3,
                        .deferred = true,
                        .to = Rig::kInbox + at,
                        .from = at,
                        .bytes = 512});
    }
    const std::size_t end = Rig::kInbox + kBytes;
    rig.run(script +
            Step{.action = Action::put_value8, .peer = peer, .queue = 3, .to = end, .bytes = 8, .value = kValue} +
            Step{.action = Action::put_value4,
                 .peer = peer,
                 .queue = 3,
                 .remote_slot = 1,
                 .to = end + 12,
                 .bytes = 4,
                 .value = kValue} +
            Step{.action = Action::signal, .peer = peer, .queue = 3, .remote_slot = 0, .value = kAmount} +
            wait_for(peer, 0, kAmount) + kKeepInbox);

    Bytes expected = Rig::data_of(peer);
    std::fill(expected.begin() + kBytes, expected.end(), 0);
    std::memcpy(&expected[kBytes], &kValue, 8);
    std::memcpy(&expected[kBytes + 12], &kValue, 4);
    EXPECT_TRUE(same(rig.part(Rig::kSeen), expected));
    EXPECT_EQ(rig.count(peer, 0), kAmount);
    EXPECT_EQ(rig.count(peer, 1), 1);
  });
}

TEST(Channel, APostComesAfterThePutsBeforeIt) {
  for (const Path path : paths_under_test()) {
    on_ranks(2,
             [&](Communicator& comm) {
               constexpr std::size_t kBytes = 100'000;
               Kernels kernels(comm);
               const Window window = comm.allocate(8 + 2 * kBytes);
               const int peer = 1 - comm.rank();
               for (std::uint64_t round = 1; round <= 5; ++round) {
                 upload(comm, window.view().data() + 8, random_bytes(kBytes, 2 * round + comm.rank()));
                 kernels.run("post_behind_a_put",
                             {.window = window.handle(), .path = path, .peer = peer, .value = round, .bytes = kBytes});
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data() + 8 + kBytes, kBytes),
                                  random_bytes(kBytes, 2 * round + peer)));
                 EXPECT_EQ(kernels.report(), 100 + peer);
                 comm.barrier();
               }
             },
             {.path = path});
  }
}

TEST(Channel, SignalsFromAllPathsAndAllQueuesAddUp) {
  on_ranks(2,
           [](Communicator& comm) {
             std::uint64_t total = 0;
             for (const Path path : paths_under_test()) {
               Rig rig(comm, path, GroupKind::thread);
               std::vector<Step> script;
               script.reserve(kQueues);
               for (int queue = 0; queue < kQueues; ++queue) {
                 script.push_back(
                     {.action = Action::signal, .peer = rig.next(), .queue = queue, .remote_slot = 9, .value = 3});
               }
               total += 3 * kQueues;
               rig.run(script + wait_for(rig.next(), 9, total));
               EXPECT_EQ(rig.count(rig.next(), 9), total);
             }
           },
           {.path = Path::network});
}

TEST(Channel, ABadPeerQueueOrRangeIsReportedWithItsValues) {
  const std::vector<std::pair<Step, std::vector<std::string>>> cases{
      {{.action = Action::put, .peer = 5}, {"put", "rank 5 is not in [0, 1)"}},
      {{.action = Action::flush, .peer = -1}, {"flush", "rank -1"}},
      {{.action = Action::commit, .queue = kQueues}, {"commit", "queue 8"}},
      {{.action = Action::get, .remote_slot = -1}, {"get", "slot -1"}},
      {{.action = Action::signal, .remote_slot = kSignalSlots}, {"signal", "slot 256"}},
      {{.action = Action::put, .to = 196600, .bytes = 9}, {"9 bytes at offset 196600", "196608"}},
      {{.action = Action::get, .from = std::size_t{1} << 62, .bytes = 1}, {"offset 4611686018427387904"}},
      {{.action = Action::put, .to = 64, .bytes = 8, .value = 1}, {"has 8 bytes", "has 9"}},
      {{.action = Action::put, .to = 71, .from = 64, .bytes = 8}, {"overlap", "offsets 71 and 64"}},
      {{.action = Action::get, .to = 71, .from = 64, .bytes = 8}, {"overlap", "offsets 64 and 71"}},
      {{.action = Action::put_value8, .to = 4, .bytes = 8}, {"put_value", "8 bytes at offset 4"}}};
  for (const Path path : paths_under_test()) {
    for (const auto& bad : cases) {
      on_ranks(1,
               [&](Communicator& comm) {
                 Rig rig(comm, path, GroupKind::block);
                 expect_error<InvalidArgument>([&] { rig.run({bad.first}); }, bad.second);
               },
               {.path = path});
    }
  }
  on_ranks(1, [&](Communicator& comm) {
    Rig rig(comm, static_cast<Path>(7), GroupKind::warp);  // NOLINT(*EnumCastOutOfRange)
    expect_error<InvalidArgument>([&] { rig.run({{.action = Action::put}}); }, {"put", "7 is not a Path"});
  });
}

TEST(Channel, TheProxyChecksWhatItIsAskedFor) {
  if (under_test().kernels_drive_engines()) GTEST_SKIP() << "It needs the proxy on the copy-engine path: --by-proxy.";
  const auto expect_refusal = [](const std::function<void(Window&, detail::WindowHandle&)>& spoil,
                                 const std::string& phrase) {
    for (const Path path : {Path::copy_engine, Path::network}) {
      on_ranks(1,
               [&](Communicator& comm) {
                 Kernels kernels(comm);
                 Window window = comm.allocate(4096);
                 detail::WindowHandle handle = window.handle();
                 spoil(window, handle);
                 kernels.run("channel_amid_a_crowd",
                             {.window = handle, .path = path, .value = 1, .bytes = handle.nbytes / 2});
                 expect_error<InvalidArgument>([&] { comm.synchronize(); }, {phrase});
               },
               {.path = path});
    }
  };
  expect_refusal([](Window&, detail::WindowHandle& handle) { handle.nbytes *= 2; }, "1024 bytes at offset 5120");
  expect_refusal([](Window& window, detail::WindowHandle&) { window.close(); }, "window that is closed");
  expect_refusal([](Window&, detail::WindowHandle& handle) { ++handle.communicator; }, "another communicator");
}

TEST(Channel, AThousandThreadsShareARingOfSixteen) {
  for (const Path path : paths_under_test()) {
    for (const GroupKind group : {GroupKind::thread, GroupKind::lanes}) {
      on_ranks(2,
               [&](Communicator& comm) {
                 Kernels kernels(comm);
                 const int block_threads = kernels.warps() * backend_of(comm).device().warp_size;
                 // The CPU runs them on 256 threads, in turn.
                 const int threads = under_test().slow && block_threads == 1 ? 32 : 1024;
                 constexpr int kRounds = 2;
                 const std::size_t bytes = sizeof(std::uint64_t) * threads * kRounds;
                 const int peer = 1 - comm.rank();
                 const Window window = comm.allocate(2 * bytes);
                 upload(comm, window.view().data(), random_bytes(bytes, comm.rank()));
                 kernels.run("channel_flood",
                             {.window = window.handle(),
                              .group = group,
                              .path = path,
                              .peer = peer,
                              .slot = 4,
                              .rounds = kRounds,
                              .bytes = bytes},
                             threads / block_threads);
                 comm.wait_signal(peer, 4, threads * kRounds);
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data() + bytes, bytes),
                                  random_bytes(bytes, peer)));
                 comm.barrier();
                 kernels.run("read_count", {.peer = peer, .slot = 4});
                 EXPECT_EQ(kernels.report(), threads * kRounds);
               },
               {.customise = [](detail::CommSetup& setup) { setup.ring_depth = 16; }, .path = path});
    }
  }
}

TEST(Channel, TheProxyWorksFromAGraphWhileTheKernelFillsTheDevice) {
  for (const Path path : {Path::copy_engine, Path::network}) {
    on_ranks(1,
             [&](Communicator& comm) {
               constexpr std::size_t kBytes = 1 << 20;
               detail::Backend& backend = backend_of(comm);
               Kernels kernels(comm, backend.device().max_warps);
               const Window window = comm.allocate(2 * kBytes);
               const int blocks = under_test().is_gpu() ? 2 * backend.device().compute_units : 3;
               const auto launch = [&](std::uint64_t count) {
                 kernels.run("channel_amid_a_crowd",
                             {.window = window.handle(), .path = path, .value = count, .bytes = kBytes}, blocks);
               };
               const detail::Graph graph = backend.capture(comm.stream(), [&] { launch(0); });
               for (std::uint64_t round = 1; round <= 6; ++round) {
                 const Bytes data = random_bytes(kBytes, round);
                 upload(comm, window.view().data(), data);
                 round % 2 == 0 ? graph(comm.stream()) : launch(round);
                 comm.synchronize();
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data() + kBytes, kBytes), data));
               }
             },
             {.path = path});
  }
}

TEST(Channel, WhatWasPostedArrivesThoughItsRankClosesAtOnce) {
  for (const Path path : paths_under_test()) {
    on_ranks(2,
             [&](Communicator& comm) {
               Kernels kernels(comm);
               Window window = comm.allocate(8192);
               if (comm.rank() == 1) {
                 comm.wait_signal(0, 0, 1);
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data(), 8192), random_bytes(8192, 1)));
                 return;
               }
               upload(comm, window.view().data(), random_bytes(8192, 1));
               const View steps = on_device<Step>(
                   comm, {{.action = Action::put, .peer = 1, .remote_slot = 0, .deferred = true, .bytes = 8192}});
               kernels.run("channel_steps",
                           {.window = window.handle(), .path = path, .rounds = 1, .from = steps.data()});
               window.close();
               comm.close();
             },
             {.path = path});
  }
}

TEST(Channel, AnIdleProxyUsesUnderAHundredthOfACore) {
  if (under_test().slow || under_test().is_fiber())
    GTEST_SKIP() << "It measures time, and has nothing to do with lanes.";
  for (const Path path : {Path::copy_engine, Path::network}) {
    on_ranks(1,
             [&](Communicator& comm) {
               const auto load = [] {
                 const std::clock_t start = std::clock();
                 const double seconds = seconds_taken([] { sleep_seconds(1); });
                 return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / seconds;
               };
               Rig rig(comm, path, GroupKind::thread);
               rig.run({{.action = Action::signal, .remote_slot = 0, .value = 1}});
               sleep_seconds(0.3);
               // Of the whole process, since the control thread watches the ring while the proxy sleeps.
               const double used = std::min(load(), load());
               std::cout << "The idle rank used " << 100 * used << "% of a core.\n";
               EXPECT_LT(used, 0.01);
             },
             {.path = path});
  }
}

}  // namespace
}  // namespace warpwire::test
