// The host's put, get and wait_signal, and transfers far into a window.
#include <set>

#include "support/device.hpp"

namespace warpwire::test {
namespace {

std::set<Path> host_paths() {
  const std::vector<Path> named = paths_under_test();
  std::set<Path> paths(named.begin(), named.end());
  paths.insert(Path::automatic);
  return paths;
}

TEST(Transfer, PutsAndGetsOfAnySizeAreOrderedOnTheStream) {
  on_ranks(3,
           [](Communicator& comm) {
             const std::size_t most = under_test().is_fiber() ? 100'003 : 3'000'003;
             const int next = (comm.rank() + 1) % 3;
             const int previous = (comm.rank() + 2) % 3;
             Kernels kernels(comm);
             const Window source = comm.allocate(most + 16);
             const Window inbox = comm.allocate(most + 16);
             const Window fetched = comm.allocate(most + 16);
             std::uint64_t round = 0;
             for (const Path path : host_paths()) {
               for (const std::size_t bytes : {std::size_t{0}, std::size_t{1}, std::size_t{8192}, most}) {
                 const std::size_t offset = ++round % 2 == 0 ? 0 : 5;
                 upload(comm, source.view().data(), random_bytes(bytes, round + comm.rank()));
                 kernels.fill(fetched.view().data(), bytes + 1, 0);
                 comm.barrier();
                 kernels.delay(0.002 * comm.rank());
                 comm.put(inbox, next, source.view().data(), bytes, {.offset = offset, .path = path, .signal = 3});
                 comm.wait_signal(previous, 3, round);
                 // Once it is there, read it back both from this rank and from its sender.
                 comm.get(inbox, comm.rank(), fetched.view().data(), bytes, {.offset = offset, .path = path});
                 Bytes expected = random_bytes(bytes, round + previous);
                 expected.push_back(0);
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, fetched.view().data(), bytes + 1), expected));
                 kernels.fill(fetched.view().data(), bytes, 0);
                 comm.get(source, previous, fetched.view().data(), bytes, {.path = path});
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, fetched.view().data(), bytes + 1), expected));
                 comm.barrier();
               }
             }
           },
           {.path = Path::network});
}

TEST(Transfer, APutMayBeCaptured) {
  for (const Path path : host_paths()) {
    on_ranks(2,
             [&](Communicator& comm) {
               const int peer = 1 - comm.rank();
               const Window window = comm.allocate(2000);
               const detail::Graph graph = backend_of(comm).capture(comm.stream(), [&] {
                 comm.put(window, peer, window.view().data(), 1000, {.offset = 1000, .path = path, .signal = 0});
               });
               for (std::uint64_t round = 1; round <= 3; ++round) {
                 upload(comm, window.view().data(), random_bytes(1000, round + comm.rank()));
                 comm.barrier();
                 graph(comm.stream());
                 comm.wait_signal(peer, 0, round);
                 EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data() + 1000, 1000),
                                  random_bytes(1000, round + peer)));
               }
             },
             {.path = path});
  }
}

TEST(Transfer, BadArgumentsAreRefusedWithTheirValues) {
  using Call = std::function<void(Communicator&, const Window&, std::byte*)>;
  const auto expect_refusal = [](const Call& call, const std::vector<std::string>& phrases) {
    on_ranks(1, [&](Communicator& comm) {
      const Window window = comm.allocate(100);
      expect_error<InvalidArgument>([&] { call(comm, window, window.view().data()); }, phrases);
    });
  };
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.put(window, 1, data, 8); }, {"put", "rank 1"});
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.get(window, 0, data, 8, {.offset = 93}); },
                 {"get", "8 bytes at offset 93", "100"});
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.put(window, 0, data + 95, 8); }, {"8 local bytes"});
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.put(window, 0, data + 4, 8); }, {"overlap"});
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.put(window, 0, data + 8, 8, {.signal = 256}); },
                 {"slot 256"});
  expect_refusal([](auto& comm, auto& window, auto* data) { comm.split(0).put(window, 0, data, 0); },
                 {"another communicator"});
  expect_refusal([](auto& comm, auto&, auto*) { comm.wait_signal(0, -1, 1); }, {"slot=-1"});
}

TEST(Transfer, ASignalThatNeverComesNamesItsSource) {
  on_ranks(2,
           [](Communicator& comm) {
             if (comm.rank() == 1) return sleep_seconds(under_test().seconds(1));
             comm.wait_signal(1, 6, 2);
             expect_peer_error([&] { comm.synchronize(); }, {1},
                               {"wait_signal", "did not arrive", "expected 2, saw 0"});
           },
           {.timeout = under_test().seconds(0.5)});
}

TEST(Transfer, OffsetsPastFourGibibytesReachTheRightBytes) {
  if (under_test().slow) GTEST_SKIP() << "A checker's shadow memory would not fit.";
  on_ranks(1,
           [](Communicator& comm) {
             constexpr std::size_t kSize = std::size_t{6} << 30;
             constexpr std::size_t kBytes = 4096;
             Kernels kernels(comm);
             const Window window = comm.allocate(kSize);
             std::byte* base = window.view().data();
             const View steps = comm.allocate_local(sizeof(Step));
             const auto post = [&](Path path, const Step& step) {
               upload<Step>(comm, steps.data(), {step});
               kernels.run("channel_steps",
                           {.window = window.handle(), .path = path, .rounds = 1, .from = steps.data()});
             };
             std::uint64_t signals = 0;
             for (const Path path : {Path::direct, Path::copy_engine, Path::network}) {
               const Bytes data = random_bytes(kBytes, signals);
               const std::size_t near = std::size_t{1} << 31;
               const std::size_t far = (std::size_t{1} << 32) + 16;
               upload(comm, base + kSize - kBytes, data);
               comm.put(window, 0, base + kSize - kBytes, kBytes, {.offset = near, .path = path, .signal = 0});
               post(path, {.action = Action::put, .remote_slot = 0, .to = far, .from = near, .bytes = kBytes});
               comm.wait_signal(0, 0, signals += 2);
               EXPECT_TRUE(same(download<std::uint8_t>(comm, base + far, kBytes), data));
               EXPECT_TRUE(same(download<std::uint8_t>(comm, base, 2 * kBytes), Bytes(2 * kBytes)));
             }
             post(Path::copy_engine, {.action = Action::put, .to = kSize - 1, .bytes = 2});
             expect_error<InvalidArgument>([&] { comm.synchronize(); }, {"2 bytes at offset 6442450943", "6442450944"});
           },
           {.path = Path::network});
}

}  // namespace
}  // namespace warpwire::test
