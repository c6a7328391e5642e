// What only the network path has: connections, barriers between nodes, the fence, and peers that leave.
#include <set>

#include "comm/window_memory.hpp"
#include "net/ucx_library.hpp"
#include "support/collective_rig.hpp"
#include "support/moe_rig.hpp"
#include "support/shuffled_network.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kNetworkOptions{.num_experts = 12, .top_k = 3, .hidden = 40, .max_tokens = 8};

RankOptions with(const NetworkOptions& network) {
  return {.customise = [network](detail::CommSetup& setup) { setup.options.network = network; }};
}

TEST(Network, WorldAndRailBarriersSpanUnevenNodes) {
  const ScopedNodes nodes({0, 1, 0, 1, 0});
  for (const GroupKind group : {GroupKind::thread, GroupKind::warp, GroupKind::block}) {
    on_ranks(5, [&](Communicator& comm) {
      Kernels kernels(comm);
      const Window window = comm.allocate(64);
      for (const Team team : {Team::world, Team::rail, Team::local, Team::world}) {
        kernels.run("barrier_rounds_by_channel",
                    {.window = window.handle(), .group = group, .team = team, .rounds = under_test().scaled(30)}, 2);
        comm.barrier();
      }
      EXPECT_EQ(kernels.report(), 0);
    });
  }
}

TEST(Network, RailConnectionsServeTheWorldsBarrierAnExchangeAndCollectives) {
  const ScopedNodes nodes({0, 1, 0, 1, 0});
  on_ranks(
      5,
      [](Communicator& comm) {
        MoeRig(comm, kNetworkOptions).round(Batch(kNetworkOptions, {8, 0, 3, 5, 8}, 1));
        CollectiveRig rig(comm, 1000);
        for (const Op op : kOps) rig.round({.op = op, .count = 100});
        for (int late = 0; late < comm.size(); ++late) {
          comm.barrier();
          const double seconds = seconds_taken([&] {
            if (comm.rank() == late) sleep_seconds(0.2);
            rig.kernels.run("barrier_once", {});
            comm.synchronize();
          });
          EXPECT_GT(seconds, 0.05) << "rank " << late << " was late";
        }
      },
      with({.connections = Connections::rail}));
}

TEST(Network, ConnectionsSayWhomARankReaches) {
  const ScopedNodes nodes({0, 1, 0, 1});
  const std::vector<std::pair<Connections, std::set<int>>> reached_by_rank_0{{Connections::all, {0, 1, 2, 3}},
                                                                             {Connections::nodes, {1, 3}},
                                                                             {Connections::rail, {1}},
                                                                             {Connections::none, {}}};
  for (const auto& policy : reached_by_rank_0) {
    for (int peer = 0; peer < 4; ++peer) {
      const bool reached = policy.second.contains(peer);
      const auto body = [&](Communicator& comm) {
        Kernels kernels(comm);
        const Window window = comm.allocate(8);
        const View step =
            on_device<Step>(comm, {{.action = Action::signal, .peer = peer, .remote_slot = 0, .value = 1}});
        // The host refuses for itself, and the proxy for kernels.
        const auto signal = [&] {
          peer % 2 == 0
              ? comm.put(window, peer, nullptr, 0, {.path = Path::network, .signal = 0})
              : kernels.run("channel_steps",
                            {.window = window.handle(), .path = Path::network, .rounds = 1, .from = step.data()});
          comm.synchronize();
        };
        if (reached) {
          if (comm.rank() == 0) signal();
          if (comm.rank() == peer) comm.wait_signal(0, 0, 1);
          comm.barrier();
        } else if (comm.rank() == 0) {
          sleep_seconds(under_test().seconds(0.02));
          expect_error<Unsupported>(signal,
                                    {"to rank " + std::to_string(peer), std::string(connections_name(policy.first))});
        }
      };
      on_ranks(4, body, with({.connections = policy.first}));
    }
  }
}

TEST(Network, OnlyTheNetworkReachesAnotherNode) {
  const ScopedNodes nodes({0, 1});
  for (const Path path : {Path::direct, Path::copy_engine}) {
    for (const bool from_host : {true, false}) {
      on_ranks(2, [&](Communicator& comm) {
        Kernels kernels(comm);
        const Window window = comm.allocate(64);
        if (comm.rank() == 1) return;
        sleep_seconds(under_test().seconds(0.02));
        const auto put = [&] {
          from_host ? comm.put(window, 1, nullptr, 0, {.path = path})
                    : kernels.run("post_behind_a_put", {.window = window.handle(), .path = path, .peer = 1});
          comm.synchronize();
        };
        expect_error<Unsupported>(put, {"put", "rank 1 is on another node", "network"});
      });
    }
  }
}

TEST(Network, OneNodeOpensNoTransport) {
  const ScopedNodes nodes({0, 0, 0});
  const auto forbid = [](detail::CommSetup& setup) {
    setup.open_transport = [](const detail::TransportChoice&) -> std::unique_ptr<detail::Transport> {
      throw Error("It was opened.");
    };
  };
  on_ranks(3,
           [](Communicator& comm) {
             MoeRig(comm, kNetworkOptions).round(Batch(kNetworkOptions, {8, 0, 3}, 1));
             expect_all_gathers_to_work(comm);
           },
           {.customise = forbid});
}

TEST(Network, RanksMayHaveDifferentNumbersOfProxyThreads) {
  const ScopedNodes nodes({0, 1, 2, 3, 0});
  const auto threads = [](detail::CommSetup& setup) { setup.options.network.proxy_threads = 1 + (setup.rank + 2) % 3; };
  on_ranks(5,
           [](Communicator& comm) {
             MoeRig rig(comm, kNetworkOptions);
             for (int round = 0; round < 3; ++round) rig.round(Batch(kNetworkOptions, {8, round, 3, 5, 8}, round));
             // The threads all add to one local signal.
             const Window window = comm.allocate(64);
             std::vector<Step> gets;
             gets.reserve(6);
             for (int peer = 0; peer < 5; ++peer)
               gets.push_back(
                   {.action = Action::get, .peer = peer, .local_slot = 3, .to = 8 + std::size_t{8} * peer, .bytes = 8});
             gets.push_back({.action = Action::wait_signal, .peer = comm.rank(), .remote_slot = 3, .value = 5});
             const View steps = on_device(comm, gets);
             upload<std::uint64_t>(comm, window.view().data(), {std::uint64_t{7} + comm.rank()});
             comm.barrier();
             rig.kernels.run("channel_steps",
                             {.window = window.handle(), .path = Path::network, .rounds = 6, .from = steps.data()});
             EXPECT_TRUE(same(download<std::uint64_t>(comm, window.view().data() + 8, 5), {7, 8, 9, 10, 11}));
             comm.barrier();
           },
           {.customise = threads});
}

constexpr int kRaces = 50;

/// The rounds in which a signal overtook its data, over two links.
void count_overtakings(bool fenced, const std::function<void(std::uint64_t)>& judge) {
  const ScopedNodes nodes({0, 1});
  const auto two_links = [&](detail::CommSetup& setup) {
    if (!under_test().links.empty()) setup.options.network.devices = {under_test().links};
    const detail::TransportFactory open = setup.open_transport ? setup.open_transport : detail::open_ucx;
    setup.open_transport = [open, fenced](detail::TransportChoice choice) {
      // Two connections over one interface are two links as well.
      if (!choice.cards.front().rdma) choice.cards.resize(2, detail::Card(choice.cards.front()));
      return fenced ? open(choice) : without_fences(open(choice));
    };
  };
  on_ranks(2,
           [&](Communicator& comm) {
             // More than the sockets hold, so that the links fall far apart.
             const std::size_t bytes = under_test().slow ? 1 << 20 : 16 << 20;
             Kernels kernels(comm);
             const Window window = comm.allocate(bytes);
             kernels.run("race_the_signal", {.window = window.handle(), .rounds = kRaces, .bytes = bytes});
             comm.barrier();
             if (comm.rank() == 1) judge(kernels.report());
           },
           {.customise = two_links});
}

TEST(TwoLinks, ASignalIsNeverSeenBeforeItsData) {
  count_overtakings(true, [](std::uint64_t rounds) { EXPECT_EQ(rounds, 0); });
}

TEST(TwoLinks, WithoutTheFenceItIs) {
  if (under_test().links.empty()) GTEST_SKIP() << "Over loopback it is rare. `make test-network` gives --links.";
  count_overtakings(false, [](std::uint64_t rounds) {
    std::cout << "The signal came first in " << rounds << " rounds of " << kRaces << ".\n";
    EXPECT_GT(rounds, 0);
  });
}

// Two links are ordered by a flush, and one TCP link by itself. An RDMA card has only this fence.
TEST(Network, UcxGetsAFenceBetweenAPutAndItsSignal) {
  if (under_test().shuffled || under_test().rank_per_process) GTEST_SKIP() << "It watches this process's UCX.";
  namespace ucx = detail::ucx;
  static const ucx::Library real = ucx::library();
  static std::string calls;
  static std::mutex mutex;
  static constexpr auto kNote = [](const std::string& call) {
    const std::lock_guard lock(mutex);
    calls += call + ", ";
  };
  calls.clear();
  auto& watched = const_cast<ucx::Library&>(ucx::library());
  watched.ucp_put_nbx = [](ucx::Handle endpoint, const void* from, std::size_t bytes, auto... rest) {
    kNote("put " + std::to_string(bytes));
    return real.ucp_put_nbx(endpoint, from, bytes, rest...);
  };
  watched.ucp_worker_fence = [](ucx::Handle worker) {
    kNote("fence");
    return real.ucp_worker_fence(worker);
  };
  const ScopedNodes nodes({0, 1});
  bool over_tcp = false;
  on_ranks(2, [&](Communicator& comm) {
    const Window window = comm.allocate(64);
    comm.rank() == 0 ? comm.put(window, 1, window.view().data(), 40, {.signal = 0}) : comm.wait_signal(0, 0, 1);
    comm.barrier();
    if (comm.rank() == 0) over_tcp = detail::state_of(comm)->network().medium().starts_with("TCP");
  });
  watched = real;
  if (over_tcp) GTEST_SKIP() << "Transfers cross TCP as messages. `make test-network` runs it over RDMA.";
  // On a GPU each rank begins with a put to itself.
  EXPECT_EQ(calls, std::string(under_test().has_gpu_backend() ? "put 8, put 8, " : "") + "put 40, fence, put 8, ");
}

TEST(Network, ALinkThatDropsAllPacketsIsNamedAndHoldsUpNoClose) {
  if (under_test().dead_link.empty()) GTEST_SKIP() << "It needs --dead-link, which `make test-network` gives.";
  const ScopedNodes nodes({0, 1});
  RankOptions options = with({.devices = {under_test().dead_link}});
  options.timeout = 3;
  on_ranks(
      2,
      [](Communicator& comm) {
        const Window window = comm.allocate(64);
        const auto put = [&] { comm.put(window, 1 - comm.rank(), window.view().data(), 8), comm.synchronize(); };
        expect_error<PeerError>(put, {"cannot reach rank", under_test().dead_link});
        EXPECT_LT(seconds_taken([&] { comm.close(); }), 3);
      },
      options);
}

TEST(Network, AWindowIsRegisteredWhenItIsMade) {
  const ScopedNodes nodes({0, 1});
  // It passes all on, but refuses to register on a proxy's thread, or a window of 13 bytes.
  class Picky : public detail::Transport {
   public:
    explicit Picky(std::unique_ptr<detail::Transport> real) : real_(std::move(real)) {}
    std::unique_ptr<detail::Worker> create_worker() override { return real_->create_worker(); }
    std::unique_ptr<detail::Region> expose(std::byte* data, std::size_t bytes) override {
      if (bytes == 13) throw Error("It is unlucky.");
      if (std::this_thread::get_id() != owner_) throw Error("It is too late.");
      return real_->expose(data, bytes);
    }

   private:
    std::unique_ptr<detail::Transport> real_;
    std::thread::id owner_ = std::this_thread::get_id();
  };
  const auto picky = [](detail::CommSetup& setup) {
    const detail::TransportFactory open = setup.open_transport ? setup.open_transport : detail::open_ucx;
    setup.open_transport = [open](const auto& choice) { return std::make_unique<Picky>(open(choice)); };
  };
  on_ranks(2,
           [](Communicator& comm) {
             const Window refused = comm.allocate(13);
             MoeRig(comm, kNetworkOptions).round(Batch(kNetworkOptions, {8, 3}, 1));
             CollectiveRig(comm, 1000).round({.op = kOps[0], .count = 100});
             comm.barrier();
             if (comm.rank() == 1) return;
             expect_error<Error>([&] { comm.put(refused, 1, refused.view().data(), 8), comm.synchronize(); },
                                 {"It is unlucky."});
           },
           {.customise = picky});
}

TEST(Network, AWindowStaysMappedUntilThoseWhoUsedItHaveClosedItToo) {
  const ScopedNodes nodes({0, 1});
  on_ranks(2, [](Communicator& comm) {
    Window window = comm.allocate(8192);
    std::byte* data = window.view().data();
    const std::weak_ptr<const void> memory = detail::state_of(window).memory->own;
    if (comm.rank() == 0) comm.put(window, 1, data, 8);
    comm.barrier();
    if (comm.rank() == 1) window.close();
    comm.barrier();
    if (comm.rank() == 0) {
      upload(comm, data, random_bytes(4096, 1));
      comm.put(window, 1, data, 4096);
      comm.get(window, 1, data + 4096, 4096);
      EXPECT_TRUE(same(download<std::uint8_t>(comm, data + 4096, 4096), random_bytes(4096, 1)));
    }
    EXPECT_FALSE(memory.expired());
    comm.barrier();
    window.close();
    comm.barrier();
    comm.synchronize();
    EXPECT_TRUE(memory.expired());
  });
}

TEST(Network, AWindowThatWasClosedBeforeItsFirstUseIsNamed) {
  const ScopedNodes nodes({0, 1});
  on_ranks(2, [](Communicator& comm) {
    Window window = comm.allocate(64);
    if (comm.rank() == 1) window.close();
    comm.barrier();
    const auto put = [&] {
      comm.rank() == 0 ? comm.put(window, 1, window.view().data(), 8) : comm.wait_signal(0, 0, 1);
      comm.synchronize();
    };
    expect_peer_error(put, {1}, {"cannot reach a window of rank 1", "closed"});
  });
}

TEST(Network, APutToAPeerThatHasLeftIsNoErrorButAGetIs) {
  const ScopedNodes nodes({0, 1});
  for (const bool connected : {false, true}) {
    on_ranks(2, [&](Communicator& comm) {
      const Window window = comm.allocate(64);
      if (connected) comm.put(window, 1 - comm.rank(), window.view().data(), 8, {.offset = 8});
      comm.barrier();
      if (comm.rank() == 1) return;
      sleep_seconds(under_test().seconds(0.05));
      comm.put(window, 1, window.view().data(), 8, {.signal = 0});
      comm.synchronize();
      expect_peer_error([&] { comm.get(window, 1, window.view().data(), 8), comm.synchronize(); }, {1},
                        {"get", "rank 1 closed or died"});
    });
  }
}

TEST(Network, BadOptionsAreRefusedWithTheirValues) {
  const ScopedNodes nodes({0, 1});
  const auto expect_refusal = [](const std::function<NetworkOptions(int)>& options_of,
                                 const std::vector<std::string>& phrases) {
    const auto invitation = detail::Invitation::on_this_host();
    in_threads(2, [&](int rank) {
      expect_error<InvalidArgument>([&] { connect(invitation, rank, 2, with(options_of(rank))); }, phrases);
    });
  };
  expect_refusal([](int) { return NetworkOptions{.devices = {"mlx9_9"}}; }, {"mlx9_9", "lo"});
  expect_refusal([](int) { return NetworkOptions{.service_level = 16}; }, {"service_level=16", "[0, 15]"});
  expect_refusal([](int) { return NetworkOptions{.traffic_class = -1}; }, {"traffic_class=-1", "[0, 255]"});
  expect_refusal([](int) { return NetworkOptions{.proxy_threads = 0}; }, {"proxy_threads=0"});
  expect_refusal(
      [](int rank) { return NetworkOptions{.connections = rank == 0 ? Connections::rail : Connections::nodes}; },
      {"disagree", "connections=rail on rank 0", "connections=nodes on rank 1"});
}

TEST(Network, TheTransportGetsTheChosenCardsAndClasses) {
  const ScopedNodes nodes({0, 1});
  const ScopedSetting level("WARPWIRE_SERVICE_LEVEL", "3");
  const ScopedSetting overridden("WARPWIRE_TRAFFIC_CLASS", "9");
  const auto watch = [](detail::CommSetup& setup) {
    setup.options.network = {.devices = {"lo"}, .traffic_class = 106};
    setup.open_transport = [](const detail::TransportChoice& choice) -> std::unique_ptr<detail::Transport> {
      throw Unsupported(choice.cards.at(0).name + " " + std::to_string(choice.service_level.value()) + " " +
                        std::to_string(choice.traffic_class.value()));
    };
  };
  const auto invitation = detail::Invitation::on_this_host();
  in_threads(2, [&](int rank) {
    expect_error<Unsupported>([&] { connect(invitation, rank, 2, {.customise = watch}); }, {"lo 3 106"});
  });
}

}  // namespace
}  // namespace warpwire::test
