// The doctor's trials and findings, and the warning of unknown variables.
#include <sys/socket.h>
#include <sys/un.h>

#include <set>

#include "base/variables.hpp"
#include "host/doctor_rig.hpp"
#include "net/ucx_library.hpp"

namespace warpwire::test {
namespace {

using Doctor = MadeUpMachine;

TEST_F(Doctor, WithNoGpuItTriesBothPathsOnTheCpu) {
  const Outcome outcome = run({"doctor", "--json"}, {"CUDA_VISIBLE_DEVICES=-1", "WARPWIRE_ROCM=" + root.string(),
                                                     "WARPWIRE_UCX=" + detail::setting("WARPWIRE_UCX").value_or("")});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.err, "");
  report = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(report.at("paths"), nlohmann::json::parse(R"([
      {"backend": "cpu", "from": 0, "to": 0, "path": "direct", "works": true, "error": null},
      {"backend": "cpu", "from": 0, "to": 0, "path": "copy_engine", "works": true, "error": null}])"));
  EXPECT_NE(runtime("cuda", "error"), "");
  EXPECT_EQ(runtime("ucx", "file"), detail::ucx::is_installed() ? detail::ucx::library().file : "");
  EXPECT_EQ(runtime("ucx", "version").starts_with("1."), detail::ucx::is_installed());
}

TEST_F(Doctor, AFailedTrialIsAFailedRunAndAMissingFolderAWrongCall) {
  const Outcome outcome = run({"doctor"}, {"WARPWIRE_PROXY_THREADS=many"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(says(outcome.out, {"FAILS", "0>0", "WARPWIRE_PROXY_THREADS"}));
  EXPECT_EQ(run({"doctor", "--sysfs-root", root / "nowhere"}).status, 2);
}

TEST_F(Doctor, AnEmptySysfsHasNoGpuAndNothingIsTried) {
  write(sysfs / "class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE");
  examine({"CUDA_MPS_PIPE_DIRECTORY=", "WARPWIRE_ROCM=" + root.string()});
  for (const char* list : {"gpus", "paths"}) EXPECT_EQ(report.at(list).dump(), "[]");
  ASSERT_EQ(report.at("findings").size(), 1);
  EXPECT_EQ(report.at("findings").at(0).at("topic"), "no_topology");
  EXPECT_EQ(report.at("cards").at(0).at("name"), "mlx5_0:1");
}

TEST_F(Doctor, AdvisesOnSvmForTheFaultyDriversAlone) {
  for (const auto& [version, is_faulty] :
       {std::pair("6.8.5", false), {"6.14.14", true}, {"6.16.6", false}, {"6.16.13", false}}) {
    write(sysfs / "module/amdgpu/version", version);
    examine();
    EXPECT_EQ(static_cast<bool>(says(finding("svm"), {"advice", version, "HSA_USE_SVM=0"})), is_faulty) << version;
  }
  examine({"HSA_USE_SVM=0"});
  EXPECT_TRUE(says(finding("svm"), {"slower", "Unset it"}));
}

TEST_F(Doctor, FindsTheTrapsOfAnAmdMachine) {
  add_gpu(1, 0x100, "gfx_target_version 120500");
  std::filesystem::create_directory(root / "dev");
  examine({"WARPWIRE_ROCM=" + root.string(), "WARPWIRE_FREE_ADDRESSES=1", "ROCR_VISIBLE_DEVICES=2,3",
           "HIP_VISIBLE_DEVICES=3", "CUDA_VISIBLE_DEVICES=0"});
  EXPECT_TRUE(says(finding("no_runtime"), {"problem"}));
  EXPECT_TRUE(says(finding("dev_kfd"), {"problem", "ENOENT", "--device /dev/kfd"}));
  EXPECT_TRUE(says(finding("teardown"), {"advice", "may hang"}));
  EXPECT_TRUE(says(finding("visibility"), {"advice", "ROCR_VISIBLE_DEVICES=\"2,3\"", "just one", "they differ"}));

  write(root / "dev/kfd", "");
  examine({"HIP_VISIBLE_DEVICES="});
  EXPECT_EQ(finding("dev_kfd"), "");
  EXPECT_TRUE(says(finding("teardown"), {"note", "stay reserved"}));
  EXPECT_TRUE(says(finding("visibility"), {"note", "HIP_VISIBLE_DEVICES=\"\""}));

  add_gpu(1, 0x100);
  examine();
  EXPECT_EQ(finding("teardown") + finding("visibility"), "");
}

TEST_F(Doctor, ReportsBadAmdSettingsWithNoAmdGpu) {
  examine({"WARPWIRE_COPY_ENGINE=dma", "WARPWIRE_FREE_ADDRESSES=2"});
  EXPECT_TRUE(
      says(finding("setting"), {"problem: WARPWIRE_COPY_ENGINE=\"dma\"", "problem: WARPWIRE_FREE_ADDRESSES=2"}));
  examine({"WARPWIRE_COPY_ENGINE=sdma", "WARPWIRE_FREE_ADDRESSES=yes"});
  EXPECT_EQ(finding("setting"), "problem: WARPWIRE_FREE_ADDRESSES=\"yes\" is not an integer.");
  examine({"WARPWIRE_COPY_ENGINE=proxy", "WARPWIRE_FREE_ADDRESSES=0"});
  EXPECT_EQ(finding("setting"), "");
}

TEST_F(Doctor, TellsAnMpsDaemonFromTheSocketThatOneLeft) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  (root / "control").string().copy(address.sun_path, sizeof address.sun_path - 1);
  {
    const detail::Descriptor daemon(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    ASSERT_EQ(bind(daemon.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ASSERT_EQ(listen(daemon.get(), 1), 0);
    examine({"CUDA_DEVICE_MAX_CONNECTIONS=32"});
    EXPECT_TRUE(says(finding("mps"), {root}));
    EXPECT_TRUE(says(finding("mps_connections"), {"Unset it"}));
  }
  examine();
  EXPECT_EQ(finding("mps"), "");
  EXPECT_TRUE(says(finding("no_mps"), {root, "take turns", "nvidia-cuda-mps-control -d"}));
}

using Variables = MadeUpMachine;

TEST_F(Variables, AnUnknownOneIsWarnedOfOnceWithTheNearestName) {
  const Words settings{"WARPWIRE_ROCM_PATH=/x", "WARPWIRE_net_device=eth0",
                       "WARPWIRE_EMPTY=", "WARPWIRE_ROW_PATH=auto"};
  const Outcome outcome = run({"bench", "barrier", "--backend=cpu", "--ranks=3", "--threads", "-n1"}, settings);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 2) << outcome.err;
  EXPECT_TRUE(
      says(outcome.err, {"WARPWIRE_ROCM_PATH is set", "WARPWIRE_net_device is set", "is WARPWIRE_NET_DEVICES."}));
  examine({"WARPWIRE_COPY_ENGINES=sdma"});
  EXPECT_TRUE(says(finding("unknown_variable"), {"WARPWIRE_COPY_ENGINES is set", "is WARPWIRE_COPY_ENGINE."}));
}

/// The names that stand between two `quote`s.
void collect_variables(const std::string& text, char quote, std::set<std::string>& names) {
  const std::string start = quote + std::string("WARPWIRE_");
  for (auto at = text.find(start); at != std::string::npos; at = text.find(start, at + 1)) {
    const auto end = text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_", at + 1);
    if (end > at + start.size() && text.at(end) == quote) names.insert(text.substr(at + 1, end - at - 1));
  }
}

TEST_F(Variables, TheListTheGuideAndTheSourceAgree) {
  const std::set<std::string> known(detail::known_variables().begin(), detail::known_variables().end());
  std::set<std::string> documented;
  std::ifstream guide(WW_SOURCE_PATH "/docs/guide.md");
  std::string line;
  while (std::getline(guide, line) && line != "| Variable | Meaning |") continue;
  while (std::getline(guide, line) && !line.empty())
    collect_variables(line.substr(0, line.find('|', 1)), '`', documented);
  EXPECT_EQ(documented, known);

  std::set<std::string> used = known;
  for (const char* folder : {WW_SOURCE_PATH "/src", WW_SOURCE_PATH "/cli", WW_SOURCE_PATH "/python"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (const auto kind = entry.path().extension(); kind != ".cpp" && kind != ".hpp" && kind != ".py") continue;
      std::ifstream source(entry.path());
      while (std::getline(source, line)) collect_variables(line, '"', used);
    }
  }
  EXPECT_EQ(used, known);
}

}  // namespace
}  // namespace warpwire::test
