#include <filesystem>
#include <fstream>
#include <set>

#include "support/device.hpp"

namespace warpwire::test {
namespace {

/// Each rank's kernel writes to the next rank, and then every view shows it.
void expect_working(Communicator& comm, Kernels& kernels, const Window& window) {
  const std::size_t bytes = window.nbytes();
  const View mine = on_device(comm, random_bytes(bytes, comm.rank()));
  comm.barrier();
  kernels.run(
      "put", {.window = window.handle(), .peer = (comm.rank() + 1) % comm.size(), .bytes = bytes, .from = mine.data()});
  comm.barrier();
  for (int rank = 0; rank < comm.size(); ++rank) {
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view(rank).data(), bytes),
                     random_bytes(bytes, (rank + comm.size() - 1) % comm.size())));
  }
  comm.barrier();
}

TEST(Windows, AreZeroFilledAndReachEveryPeer) {
  on_ranks(3, [](Communicator& comm) {
    Kernels kernels(comm);
    for (const std::size_t bytes : {1, 4097, 100000, 100000}) {
      const Window window = comm.allocate(bytes);
      EXPECT_EQ(window.view().nbytes(), bytes);
      EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data(), bytes), Bytes(bytes, 0)));
      expect_working(comm, kernels, window);
    }
  });
}

TEST(Windows, OneOnTwoRanksAndThenOneOnAllThreeBothWork) {
  on_ranks(3, [](Communicator& comm) {
    Communicator part = comm.split(comm.rank() / 2);
    Kernels kernels(comm);
    Kernels part_kernels(part);
    std::optional<Window> on_two;
    if (comm.rank() < 2) on_two = part.allocate(500);
    expect_working(comm, kernels, comm.allocate(700));
    if (on_two) expect_working(part, part_kernels, *on_two);
  });
}

TEST(Windows, ARegisteredRangeIsExactlyWhatPeersSee) {
  constexpr std::size_t kBytes = 1000;
  on_ranks(3, [](Communicator& comm) {
    Kernels kernels(comm);
    // The allocations differ in size too.
    const std::size_t offset = 0x2400 + std::size_t{0x200101} * comm.rank();
    Bytes expected(offset + kBytes + 256, 0xa5);
    const View memory = on_device(comm, expected);
    const Window window = comm.register_memory(memory.data() + offset, kBytes);
    EXPECT_EQ(window.view().data(), memory.data() + offset);
    expect_working(comm, kernels, window);
    std::ranges::copy(random_bytes(kBytes, (comm.rank() + 2) % 3), &expected[offset]);
    EXPECT_TRUE(same(download<std::uint8_t>(comm, memory.data(), expected.size()), expected));
  });
}

TEST(Windows, PartOfAWindowCanBeRegisteredOnAnotherCommunicator) {
  on_ranks(2, [](Communicator& comm) {
    Window whole = comm.allocate(5000);
    Communicator reversed = comm.split(0, -comm.rank());
    Kernels kernels(reversed);
    const Window part = reversed.register_memory(whole.view().data() + 3, 77);
    whole.close();
    expect_working(reversed, kernels, part);
  });
}

TEST(Windows, MemoryThatCannotBeSharedIsRefusedOnEveryRank) {
  on_ranks(2, [](Communicator& comm) {
    const View shareable = comm.allocate_local(64);
    const auto unshareable = backend_of(comm).allocate_private(64, comm.stream());
    if (comm.rank() == 1) {
      expect_error<InvalidArgument>([&] { comm.register_memory(unshareable.get(), 64); },
                                    {"not in shareable memory", "allocate_local"});
    } else {
      expect_peer_error([&] { comm.register_memory(shareable.data(), 64); }, {1}, {"not in shareable memory"});
    }
    expect_error<InvalidArgument>([&] { comm.register_memory(shareable.data() + 8, 57); },
                                  {"57 bytes at offset 8", "of 64"});
    expect_error<InvalidArgument>([&] { comm.register_memory(nullptr, 8); }, {"not in shareable memory"});
  });
}

TEST(Windows, DifferentSizesAreAnErrorOnEveryRankAndLeaveNothingBehind) {
  on_ranks(3, [](Communicator& comm) {
    Kernels kernels(comm);
    expect_error<InvalidArgument>([&] { comm.allocate(comm.rank() == 1 ? 2048 : 1024); },
                                  {"nbytes=1024 on ranks 0, 2", "nbytes=2048 on rank 1"});
    expect_error<InvalidArgument>([&] { comm.allocate(0); }, {"nbytes=0"});
    expect_error<InvalidArgument>([&] { comm.allocate(SIZE_MAX); }, {std::to_string(SIZE_MAX)});
    expect_error<OutOfMemory>([&] { comm.allocate(std::size_t{1} << 44); },
                              {"17592186044416 bytes are needed", "are free"});
    expect_working(comm, kernels, comm.allocate(1024));
  });
}

TEST(Windows, CreationDuringCaptureIsRefusedPlainlyAndSparesTheCapture) {
  on_ranks(2, [](Communicator& comm) {
    Kernels kernels(comm);
    const Window window = comm.allocate(8);
    const detail::Graph graph = backend_of(comm).capture(comm.stream(), [&] {
      expect_error<InvalidArgument>([&] { comm.allocate(64); },
                                    {"allocate cannot be called while a graph is being captured"});
      expect_error<InvalidArgument>(
          [&] { MoeExchange(comm, {.num_experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 1}); },
          {"MoeExchange cannot be called while a graph is being captured"});
      kernels.fill(window.view().data(), 8, 3);
    });
    graph(comm.stream());
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data(), 8), Bytes(8, 3)));
    expect_working(comm, kernels, comm.allocate(64));
  });
}

// Python's collector runs when it likes.
TEST(Windows, DroppingOneDuringCaptureSparesTheCapture) {
  on_ranks(2, [](Communicator& comm) {
    Kernels kernels(comm);
    const Window window = comm.allocate(8);
    Window of_this_one = comm.allocate(8);
    Communicator earlier = comm.split(0, 0);
    Window of_a_closed_one = earlier.allocate(8);
    earlier.close();
    const auto stream = backend_of(comm).create_stream();
    comm.barrier();
    const detail::Graph graph = backend_of(comm).capture(*stream, [&] {
      of_this_one.close();
      of_a_closed_one.close();
      kernels.fill(window.view().data(), 8, 3, *stream);
    });
    graph(*stream);
    comm.synchronize(*stream);
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data(), 8), Bytes(8, 3)));
  });
}

TEST(Windows, APutAfterAHostBarrierSurvivesAFillQueuedBeforeIt) {
  for (const bool own_stream : {true, false}) {
    on_ranks(2, [&](Communicator& comm) {
      Kernels kernels(comm);
      const auto other = backend_of(comm).create_stream();
      const OptionalStream stream = own_stream ? OptionalStream{} : *other;
      const View data = on_device(comm, random_bytes(256, 1));
      const Window window = comm.allocate(256);
      if (comm.rank() == 0) kernels.delay(0.05, stream), kernels.fill(window.view().data(), 256, 0, stream);
      comm.barrier(stream);
      if (comm.rank() == 1)
        kernels.run("put", {.window = window.handle(), .peer = 0, .bytes = 256, .from = data.data()});
      comm.barrier(stream);
      comm.synchronize(*other);
      EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view(0).data(), 256), random_bytes(256, 1)));
    });
  }
}

TEST(Windows, OnlyOneRankNeedDropItsObjects) {
  std::atomic<bool> dropped = false;
  on_ranks(2, [&](Communicator& comm) {
    Window window = comm.allocate(64);
    upload(comm, window.view().data(), Bytes(64, 7 + comm.rank()));
    comm.barrier();
    if (comm.rank() == 0) {
      window.close(), window.close(), comm.close(), comm.close();
      dropped = true;
      expect_error<InvalidArgument>([&] { window.view(); }, {"window has been closed"});
      expect_error<InvalidArgument>([&] { comm.barrier(); }, {"communicator has been closed"});
      return;
    }
    while (!dropped) sleep_seconds(0.001);
    sleep_seconds(0.05);
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view(0).data(), 64), Bytes(64, 7)));
  });
}

TEST(Windows, AViewOutlivesItsWindowAndCommunicator) {
  View survivor;
  on_ranks(2, [&](Communicator& comm) {
    const Window window = comm.allocate(64);
    upload(comm, window.view().data(), Bytes(64, 7 + comm.rank()));
    expect_error<InvalidArgument>([&] { window.view(2); }, {"rank=2", "ranks 0, 1"});
    if (comm.rank() == 0) survivor = window.view(1);
  });
  on_ranks(1, [&](Communicator& comm) {
    EXPECT_TRUE(same(download<std::uint8_t>(comm, survivor.data(), 64), Bytes(64, 8)));
  });
}

struct Holdings {
  static std::ptrdiff_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  Holdings() { std::ifstream("/proc/self/statm") >> address_pages; }

  std::ptrdiff_t descriptors = entries("/proc/self/fd");
  std::ptrdiff_t threads = entries("/proc/self/task");
  std::int64_t address_pages = 0;
};

TEST(Windows, AHundredCyclesLeakNoDescriptorThreadOrAddressSpace) {
  constexpr std::size_t kBytes = 8 << 20;
  std::set<const std::byte*> bases;
  const auto cycle = [&] {
    const auto invitation = detail::Invitation::decode(unique_id());
    in_threads(2, [&](int rank) {
      Communicator comm = connect(invitation, rank, 2);
      const Window window = comm.allocate(kBytes);
      const Window part = comm.register_memory(window.view().data() + 1, 5);
      MoeExchange moe(comm, {.num_experts = 2, .top_k = 1, .hidden = 8, .max_tokens = 1});
      const Dispatched got = moe.dispatch({}, nullptr);
      comm.barrier();
      got.routing();
      comm.synchronize();
      if (rank == 0) bases.insert(window.view().data());
    });
  };
  for (int i = 0; i < 5; ++i) cycle();
  sleep_seconds(0.02);
  const Holdings before;
  const int cycles = under_test().slow && under_test().is_gpu() ? 10 : 100;
  for (int i = 0; i < cycles; ++i) cycle();
  sleep_seconds(0.02);
  const Holdings after;
  EXPECT_EQ(after.descriptors, before.descriptors);
  EXPECT_EQ(after.threads, before.threads);
  // A GPU's addresses come out of a large reservation, so there it is their reuse that shows they were given back.
  if (under_test().is_gpu()) {
    EXPECT_LT(std::ssize(bases), cycles);
  } else if (!under_test().slow && under_test().name != "gfx1250") {  // That one keeps its addresses by design.
    // The windows alone would be 1,600 MiB. The rest allows for malloc's arenas.
    EXPECT_LT((after.address_pages - before.address_pages) * getpagesize(), std::int64_t{400} << 20);
  }
  std::ifstream maps("/proc/self/maps");
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(maps), {}).find("memfd:warpwire"), std::string::npos);
}

}  // namespace
}  // namespace warpwire::test
