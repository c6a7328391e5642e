// Which HIP runtime a process takes. The first call decides, so each case is a process.
#include "host/doctor_rig.hpp"

namespace warpwire::test {
namespace {

class RocmChoice : public MadeUpMachine {
 protected:
  /// As in ROCm, the stand-in has a RUNPATH, which yields to LD_LIBRARY_PATH.
  std::string install(const std::string& path, const char* stand_in = WW_ROCM_STAND_IN) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::filesystem::copy_file(stand_in, root / path);
    return root / path;
  }

  /// Returns the runtime's file.
  std::string install_rocm(const std::string& prefix) const {
    std::string file = install(prefix + "/lib/libamdhip64.so.7.15.0");
    for (const char* link : {"libamdhip64.so", "libamdhip64.so.7"})
      std::filesystem::create_symlink("libamdhip64.so.7.15.0", root / prefix / "lib" / link);
    install(prefix + "/lib/libhsa-runtime64.so.1");
    install(prefix + "/lib/libamd_comgr.so.3");
    return file;
  }

  std::string set(const std::string& name, const std::string& path) const {
    return name + "=" + (root / path).string();
  }
  bool has_loaded(const std::string& path) const { return says(log, {"loaded " + (root / path).string()}); }

  void expect_refusal(const std::string& prefix, const Words& reason) {
    const Words settings{"WARPWIRE_ROCM=" + prefix, "CUDA_VISIBLE_DEVICES=-1"};
    examine(settings);
    EXPECT_TRUE(says(runtime("hip", "error"), reason));
    const Outcome automatic = run({"bench", "barrier", "--ranks=1", "--threads", "-n1", "--json"}, settings);
    ASSERT_EQ(automatic.status, 0) << automatic.err;
    EXPECT_EQ(automatic.err, "");
    EXPECT_EQ(nlohmann::json::parse(automatic.out).at("backend"), "cpu");
    const Outcome named = run({"bench", "barrier", "--ranks=1", "--threads", "--backend=hip"}, settings);
    EXPECT_NE(named.status, 0);
    EXPECT_TRUE(says(named.err, {"has no HIP backend"}) || says(named.err, reason)) << named.err;
  }
};

TEST_F(RocmChoice, WarpwireRocmComesBeforeRocmPathAndThatBeforeTheLoadersPath) {
  const std::string asked = install_rocm("asked");
  const std::string system = install_rocm("system");
  install("other/libamdhip64.so.7");
  examine({set("WARPWIRE_ROCM", "asked"), set("ROCM_PATH", "system"), set("LD_LIBRARY_PATH", "other")});
  EXPECT_EQ(runtime("hip", "file"), asked);
  EXPECT_EQ(runtime("hip", "version"), "7.15.26333");
  EXPECT_FALSE(has_loaded("system") || has_loaded("other")) << log;
  EXPECT_TRUE(says(finding("rocm_path"), {asked, root / "system"}));
  examine({set("ROCM_PATH", "system"), set("LD_LIBRARY_PATH", "other")});
  EXPECT_EQ(runtime("hip", "file"), system);
  EXPECT_EQ(finding("rocm_path") + finding("mixed_rocm"), "");
}

TEST_F(RocmChoice, TheSearchPassesOldAndBrokenRuntimesAndEndsAtThePipSdkOrTheLoadersPath) {
  if (std::filesystem::exists("/opt/rocm")) GTEST_SKIP() << "This machine's /opt/rocm would come first.";
  install("old/lib/libamdhip64.so.6.4.0");
  std::filesystem::create_symlink("libamdhip64.so.6.4.0", root / "old/lib/libamdhip64.so");
  write(root / "broken/libamdhip64.so.7", "no library");
  const std::string last = install("last/libamdhip64.so.7");
  Words settings{set("ROCM_PATH", "old"), set("LD_LIBRARY_PATH", "broken") + ":" + (root / "last").string()};
  examine(settings);
  EXPECT_EQ(runtime("hip", "file"), last);
  EXPECT_FALSE(has_loaded("old"));

  const std::string sdk = install_rocm("site-packages/_rocm_sdk_core");
  std::filesystem::create_directories(root / "site-packages/warpwire/lib");
  std::filesystem::create_symlink(WW_LIBRARY_PATH, root / "site-packages/warpwire/lib/libwarpwire.so");
  const std::string hsakmt = install("site-packages/warpwire/lib/libwarpwire_hsakmt.so");
  settings.push_back(set("LD_PRELOAD", "site-packages/warpwire/lib/libwarpwire.so"));
  examine(settings);
  EXPECT_EQ(runtime("hip", "file"), sdk);
  EXPECT_EQ(runtime("hsakmt", "file"), hsakmt);
  EXPECT_EQ(finding("mixed_rocm"), "");
}

TEST_F(RocmChoice, ACopyThatIsLoadedWinsAndItsBundleIsNoMixture) {
  install_rocm("system");
  const std::string torchs = install("torch/lib/libamdhip64.so", WW_BUNDLED_STAND_IN);
  install("torch/lib/libamd_comgr.so.3");
  examine({"LD_PRELOAD=" + torchs + ":" + install("torch/lib/libhsa-runtime64.so"), set("ROCM_PATH", "system"),
           set("LD_LIBRARY_PATH", "system/lib")});
  EXPECT_EQ(runtime("hip", "file"), torchs);
  EXPECT_FALSE(has_loaded("system"));
  EXPECT_EQ(finding("mixed_rocm"), "");
}

TEST_F(RocmChoice, ALoadedCopyMustBeTheOneAskedForOnceLinksAreResolved) {
  const std::string asked = install_rocm("rocm-10.0");
  const std::string torchs = install("torch/lib/libamdhip64.so");
  std::filesystem::create_directory_symlink("rocm-10.0", root / "rocm");
  examine({"LD_PRELOAD=" + torchs, set("WARPWIRE_ROCM", "rocm")});
  EXPECT_TRUE(says(finding("setting"), {"problem", asked, torchs}));
  EXPECT_FALSE(has_loaded("rocm"));
  examine({set("LD_PRELOAD", "rocm-10.0/lib/libamdhip64.so.7"), set("WARPWIRE_ROCM", "rocm")});
  EXPECT_EQ(runtime("hip", "file"), asked);
  EXPECT_EQ(finding("setting"), "");
}

TEST_F(RocmChoice, ARuntimeThatIsRefusedAfterLoadingIsTheOnlyOneLoaded) {
  const std::string unnamed = install("unnamed/lib/libamdhip64.so");
  install_rocm("good");
  examine({set("ROCM_PATH", "unnamed"), set("LD_LIBRARY_PATH", "good/lib"), "STAND_IN_HIP_VERSION=80000001"});
  EXPECT_TRUE(says(runtime("hip", "error"), {unnamed, "HIP 8.0.1", "HIP 7"}));
  EXPECT_FALSE(has_loaded("good"));
  examine({"LD_PRELOAD=" + install("old/libamdhip64.so.6"), set("ROCM_PATH", "good")});
  EXPECT_TRUE(says(runtime("hip", "error"), {"loaded already", "HIP 6"}));
  EXPECT_FALSE(has_loaded("good"));
  examine({set("ROCM_PATH", "good"), "STAND_IN_HIP_VERSION=-100"});
  EXPECT_TRUE(says(runtime("hip", "error"), {"finds no AMD GPU"}));
}

TEST_F(RocmChoice, PartsOfAnotherInstallationAreNoticedBeforeAndAfterTheyLoad) {
  const std::string own = install_rocm("own");
  install_rocm("other");
  examine({set("WARPWIRE_ROCM", "own"), set("LD_LIBRARY_PATH", "other/lib")});
  EXPECT_TRUE(says(finding("mixed_rocm"), {own, root / "other/lib/libamd_comgr.so.3"}));
  EXPECT_TRUE(says(log, {"[warning] Two ROCm installations"}));
  examine({set("WARPWIRE_ROCM", "own"), set("LD_PRELOAD", "other/lib/libhsa-runtime64.so.1")});
  EXPECT_TRUE(says(finding("mixed_rocm"), {own, root / "other/lib/libhsa-runtime64.so.1"}));
}

TEST_F(RocmChoice, LinksAndAFolderForEachPartAreNoMixture) {
  install_rocm("core");
  std::filesystem::create_directory(root / "devel");
  std::filesystem::create_hard_link(root / "core/lib/libamd_comgr.so.3", root / "devel/libamd_comgr.so.3");
  examine({set("WARPWIRE_ROCM", "core"), set("LD_LIBRARY_PATH", "devel")});
  EXPECT_EQ(finding("mixed_rocm"), "");
  const std::string alone = install("hip/lib/libamdhip64.so.7");
  examine({set("WARPWIRE_ROCM", "hip"), "LD_PRELOAD=" + install("comgr/lib/libamd_comgr.so.3")});
  EXPECT_EQ(runtime("hip", "file"), alone);
  EXPECT_EQ(finding("mixed_rocm"), "");
}

TEST_F(RocmChoice, TheReleaseAndHsakmtAreFoundBesideTheRuntime) {
  install_rocm("rocm");
  write(root / "rocm/include/rocm-core/rocm_version.h",
        "#define ROCM_VERSION_MAJOR   10\n#define ROCM_VERSION_MINOR   0\n#define ROCM_VERSION_PATCH   2");
  const std::string hsakmt = install("rocm/lib/libhsakmt.so.1");
  examine({set("WARPWIRE_ROCM", "rocm")});
  EXPECT_EQ(runtime("hip", "release"), "10.0.2");
  EXPECT_TRUE(says(finding("release"), {"note", "7.15", "10.0.2"}));
  EXPECT_EQ(runtime("hsakmt", "file"), hsakmt);
  EXPECT_EQ(finding("hsakmt"), "");
}

TEST_F(RocmChoice, WithNoHsakmtTheErrorSaysHowToGetIt) {
  install_rocm("rocm");
  // In a folder of its own, the library has no hsakmt that its build made.
  std::filesystem::create_symlink(WW_LIBRARY_PATH, root / "libwarpwire.so");
  examine({set("WARPWIRE_ROCM", "rocm"), set("LD_PRELOAD", "libwarpwire.so")});
  EXPECT_TRUE(says(runtime("hsakmt", "error"), {root / "rocm/lib/libhsakmt.so.1", "libhsakmt.a"}));
  EXPECT_TRUE(says(finding("hsakmt"), {"proxy"}));
}

TEST_F(RocmChoice, WithNoRuntimeHipIsRefusedAndAutoGoesOn) {
  expect_refusal(root, {"HIP 7", root, "has no lib/libamdhip64.so.7"});
}

TEST_F(RocmChoice, WithTheRealHip6HipIsRefusedAndAutoGoesOn) {
  const std::string prefix = WW_SOURCE_PATH "/build/old-hip";
  if (!std::filesystem::exists(prefix + "/lib/libamdhip64.so.6"))
    GTEST_SKIP() << "There is no HIP 6 in " << prefix << ". Run scripts/install-old-hip.sh.";
  expect_refusal(prefix, {"HIP 7", "libamdhip64.so.6.3.", "is of HIP 6", "WARPWIRE_ROCM"});
}

}  // namespace
}  // namespace warpwire::test
