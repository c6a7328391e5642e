// The KFD topology of captured and made-up machines, as the reader and `warpwire doctor` give it.
#include "topology/kfd.hpp"

#include <map>
#include <set>

#include "host/doctor_rig.hpp"

namespace warpwire::test {
namespace {

using detail::KfdGpu;
using detail::KfdTopology;

/// The expected values were taken from the files with awk.
class CapturedTree : public MadeUpMachine {
 protected:
  using LinkCounts = std::map<std::string, int>;

  struct Package {
    std::string slot;
    int partitions;
    std::uint64_t hive;
  };

  void SetUp() override {
    MadeUpMachine::SetUp();
    if (!std::filesystem::exists(archive_)) GTEST_SKIP() << "The captured trees are not at " << archive_;
  }

  void unpack(const std::string& tree) {
    const Outcome outcome = Process({"tar", "-xzf", archive_, "-C", root, "--exclude=caches", tree}).wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    sysfs = root / tree;
    topology = KfdTopology::read(sysfs);
    examine();
  }

  void expect_gpus(int first_node, const std::string& arch, std::pair<int, int> engines,
                   const std::vector<Package>& packages) const {
    int index = 0;
    for (const Package& package : packages) {
      for (int partition = 0; partition < package.partitions; ++partition, ++index) {
        const int node = first_node + index;
        const std::string pci = fmt::format("{}.{}", package.slot, partition);
        const KfdGpu& gpu = topology.gpus.at(index);
        EXPECT_EQ(std::tie(gpu.node, gpu.place, gpu.pci_address, gpu.arch, gpu.hive, gpu.partition, gpu.partitions),
                  std::tie(node, node, pci, arch, package.hive, partition, package.partitions));
        EXPECT_EQ(std::pair(gpu.general_engines, gpu.xgmi_engines), engines);
        const nlohmann::json expected{{"vendor", "amd"},  {"pci", pci},           {"arch", arch},
                                      {"kfd_node", node}, {"hive", package.hive}, {"partition", partition}};
        for (const auto& [key, value] : expected.items())
          EXPECT_EQ(report["gpus"].at(index).at(key).dump(), value.dump());
      }
    }
    EXPECT_EQ(topology.gpus.size(), index);
    EXPECT_EQ(report["gpus"].size(), index);
    EXPECT_EQ(topology.readable_nodes, first_node + index);
    EXPECT_EQ(finding("hidden_nodes"), "");
  }

  /// By "kind weight mask", and whether the ends are in one hive and one package.
  LinkCounts count_links() const {
    LinkCounts counts;
    for (const auto& gpu : report["gpus"]) {
      for (const auto& link : gpu.at("links")) {
        const auto& peer = report["gpus"].at(link.value("to", -1));
        const bool one_package = peer.value("pci", "").starts_with(gpu.value("pci", "").substr(0, 10));
        ++counts[fmt::format("{} {} {} in {}", link.value("kind", ""), link.value("weight", -1),
                             link.value("engine_mask", -1),
                             one_package ? "package" : (peer["hive"] == gpu["hive"] ? "hive" : "host"))];
      }
    }
    return counts;
  }

  KfdTopology topology;

 private:
  const std::string archive_ = WW_SOURCE_PATH "/../shared/data/kfd_topologies.tar.gz";
};

TEST_F(CapturedTree, Mi210HasTwoHivesJoinedByPcie) {
  unpack("topo-mi210-xgmi-pcie");
  constexpr std::uint64_t kFirst = 12609507387757274807U;
  constexpr std::uint64_t kSecond = 18091350218769748594U;
  expect_gpus(2, "gfx90a", {2, 3},
              {{"0000:63:00", 1, kFirst},
               {"0000:43:00", 1, kFirst},
               {"0000:03:00", 1, kFirst},
               {"0000:26:00", 1, kFirst},
               {"0000:e3:00", 1, kSecond},
               {"0000:c3:00", 1, kSecond},
               {"0000:83:00", 1, kSecond},
               {"0000:a3:00", 1, kSecond}});
  EXPECT_EQ(count_links(),
            (LinkCounts{{"xgmi 15 28 in hive", 24}, {"pcie 72 0 in host", 16}, {"pcie 72 3 in host", 16}}));
  for (const KfdGpu& gpu : topology.gpus) {
    std::set<int> in_hive;
    std::set<int> beyond;
    for (const KfdGpu& peer : topology.gpus) {
      if (&peer != &gpu) (peer.hive == gpu.hive ? in_hive : beyond).insert(choose_engine(gpu, peer.node, 0)->id);
    }
    EXPECT_EQ(in_hive, (std::set{2, 3, 4}));
    EXPECT_EQ(beyond, (std::set{0, 1}));
  }
}

TEST_F(CapturedTree, Mi300InCpxModeHas63PartitionsThatFitAScreen) {
  unpack("topo-mi300-cpx");
  std::vector<Package> packages;
  for (const char* bus : {"05", "27", "47", "65", "85", "a7", "c7", "e5"})
    packages.push_back({fmt::format("0000:{}:00", bus), 8, 15188982192727901047U});
  packages.back().partitions = 7;
  expect_gpus(2, "gfx942", {2, 0}, packages);
  EXPECT_EQ(count_links(), (LinkCounts{{"xgmi 13 3 in package", 434}, {"xgmi 41 3 in hive", 3472}}));
  const std::string text = run({"doctor", "--sysfs-root", sysfs}).out;
  EXPECT_TRUE(says(text, {"0000:05:00.0", " 2-9 ", " 58-64 ", "15188982192727901047", "7  xgmi  xgmi"}));
  EXPECT_LT(std::ranges::count(text, '\n'), 63);
}

TEST_F(CapturedTree, Mi308HasTwoDomainsAndNoEngineMasks) {
  unpack("topology-parsing-mi308");
  std::vector<Package> packages;
  for (const char* bus : {"0000:0a", "0000:80", "0000:a4", "0000:c8", "0001:0b", "0001:81", "0001:a5", "0001:c9"})
    packages.push_back({fmt::format("{}:00", bus), 4, 2095653680343411291});
  expect_gpus(2, "gfx942", {2, 0}, packages);
  EXPECT_EQ(count_links(), (LinkCounts{{"xgmi 13 0 in package", 96}, {"xgmi 41 0 in hive", 896}}));
  const KfdGpu& gpu = topology.gpus.at(0);
  EXPECT_EQ((std::set{choose_engine(gpu, 33, 0)->id, choose_engine(gpu, 33, 1)->id}), (std::set{0, 1}));
  EXPECT_EQ(topology.at("0001:C9:00.3"), &topology.gpus.back());
}

TEST_F(CapturedTree, OldGpusHaveNoArchitectureHiveOrEngines) {
  unpack("topology-parsing");
  // The capture gives both the same address.
  expect_gpus(1, "", {0, 0}, {{"0000:19:00", 1, 0}, {"0000:19:00", 1, 0}});
  EXPECT_EQ(count_links(), LinkCounts{});
  EXPECT_FALSE(choose_engine(topology.gpus.at(0), 2, 0));
}

using Kfd = MadeUpMachine;

TEST_F(Kfd, EachDirectionOfALinkHasItsOwnEngine) {
  const auto engine = [](int from, int to) { return 2 + (3 * from + to) % 14; };
  for (int from = 0; from < 8; ++from) {
    add_gpu(from, (from + 1) << 8);
    for (int to = 0; to < 8; ++to) {
      if (to != from) add_link(from, to, 11, fmt::format("recommended_sdma_engine_id_mask {}", 1 << engine(from, to)));
    }
  }
  const KfdTopology topology = KfdTopology::read(sysfs);
  ASSERT_EQ(topology.gpus.size(), 8);
  for (const KfdGpu& gpu : topology.gpus) {
    for (int to = 0; to < 8; ++to) {
      for (const int queue : {0, 1}) {
        const auto choice = choose_engine(gpu, to, queue).value();
        EXPECT_EQ(choice.id, to == gpu.node ? queue : engine(gpu.node, to));
        EXPECT_EQ(choice.xgmi, to != gpu.node);
      }
    }
  }
  EXPECT_TRUE(says(run({"doctor", "--sysfs-root", sysfs}).out, {"0  -        xgmi/3 ", "1  xgmi/5   -  "}));
}

TEST_F(Kfd, WithNoUsableMaskTheEngineIsOfTheLinksKind) {
  add_gpu(0, 0x100);
  add_link(0, 1, 11);
  add_link(0, 2, 11, "recommended_sdma_engine_id_mask 65536");
  add_link(0, 3, 2, "flags 17", "p2p_links");
  const KfdGpu gpu = KfdTopology::read(sysfs).gpus.at(0);
  EXPECT_EQ(choose_engine(gpu, 1, 0)->id, 2);
  EXPECT_EQ(choose_engine(gpu, 2, 0)->id, 3);
  EXPECT_EQ(choose_engine(gpu, 2, 13)->id, 2);
  EXPECT_FALSE(choose_engine(gpu, 3, 5)->xgmi);
  EXPECT_TRUE(gpu.link_to(1)->peer_dma);
  EXPECT_FALSE(gpu.link_to(3)->peer_dma);
}

TEST_F(Kfd, MissingUnreadableAndMalformedNodesArePassedOver) {
  write(nodes / "0/properties", "cpu_cores_count 96\nsimd_count 0");
  add_gpu(2, 0x1100, "hive_id 18446744073709551615\nkey_of_a_later_kernel 1");
  // Root can read a file of any mode, but not a folder as a file.
  std::filesystem::create_directories(nodes / "3/properties");
  std::filesystem::create_directories(nodes / "4");
  write(nodes / "5/properties", "\x01 garbage\nsimd_count many");
  add_gpu(9, 0x2200, "location_id -1");
  add_gpu(10, 0xabf8, "gfx_target_version 120500\nhive_id 18446744073709551616\nnum_sdma_engines 2x\ndomain 65536");
  write(nodes / "notes/properties", "simd_count 4\nlocation_id 8");
  for (const int to : {0, 3, 10}) add_link(2, to, 11);
  write(nodes / "2/io_links/11/properties", "type 11");

  const KfdTopology topology = KfdTopology::read(sysfs);
  ASSERT_EQ(topology.gpus.size(), 2);
  const KfdGpu& first = topology.gpus[0];
  const KfdGpu& last = topology.gpus[1];
  EXPECT_EQ(std::tuple(first.node, first.place, first.hive, first.links.size()), std::tuple(2, 1, UINT64_MAX, 3U));
  EXPECT_EQ(std::tuple(last.node, last.place, last.hive, last.general_engines), std::tuple(10, 3, 0U, 0));
  EXPECT_EQ(last.pci_address + " " + last.arch, "10000:ab:1f.0 gfx1250");
  EXPECT_EQ(topology.readable_nodes, 4);
  EXPECT_EQ(topology.unreadable_nodes, (std::vector{3, 4, 5, 9}));
  EXPECT_EQ(topology.at("0000:22:00.0"), nullptr);

  examine();
  ASSERT_EQ(report["gpus"][0]["links"].size(), 1);
  EXPECT_EQ(report["gpus"][0]["links"][0]["to"], 1);
  EXPECT_TRUE(says(finding("hidden_nodes"), {"3, 4, 5, 9"}));
  EXPECT_TRUE(KfdTopology::read(root / "nowhere").gpus.empty());
}

}  // namespace
}  // namespace warpwire::test
