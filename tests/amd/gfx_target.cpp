#include "amd/gfx_target.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "amd/pretended/engines.hpp"
#include "bootstrap/environment.hpp"
#include "support/target.hpp"

namespace warpwire::test {
namespace {

/// The first process makes and removes it, as those that it starts may die.
class ScratchFolder {
 public:
  static const std::string& path() {
    static const ScratchFolder folder;
    return folder.path_;
  }

  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (!is_rank_process()) std::filesystem::remove_all(path_, ignored);
  }

 private:
  static constexpr const char* kVariable = "PRETENDED_GPUS_SCRATCH";

  ScratchFolder() : path_(is_rank_process() ? detail::setting(kVariable).value() : "") {
    if (!path_.empty()) return;
    path_ = std::filesystem::temp_directory_path() / "pretended-gpus-XXXXXX";
    if (mkdtemp(path_.data()) == nullptr) detail::throw_system_error("mkdtemp");
    setenv(kVariable, path_.c_str(), 1);
  }

  std::string path_;
};

std::string sysfs_of(const pretended::Machine& machine) {
  std::string root = fmt::format("{}/{}-{}-{}", ScratchFolder::path(), machine.arch, fmt::join(machine.hidden_gpus, ""),
                                 machine.sysfs_swaps_engines);
  if (!std::filesystem::exists(root)) pretended::write_sysfs(machine, root);
  return root;
}

/// Right data does not show who carried it, so this fails a test in which the wrong one did.
class CarrierCheck : public ::testing::EmptyTestEventListener {
 public:
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    by_engines_ = by_engines();
    by_proxy_ = pretended::call_counts().stream_writes;
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    const bool engines_worked = by_engines() != by_engines_;
    const bool proxy_worked = pretended::call_counts().stream_writes != by_proxy_;
    const bool wants_engines = under_test().kernels_drive_engines();
    EXPECT_FALSE(wants_engines ? proxy_worked : engines_worked) << "The wrong carrier served the copy-engine path.";
    if (posts_to_copy_engines(test)) {
      EXPECT_TRUE(wants_engines ? engines_worked : proxy_worked) << "Nothing served the copy-engine path.";
    }
  }

 private:
  static std::uint64_t by_engines() { return pretended::packets_served().atomics; }

  /// The host's own put and get are a stream's copies, and need neither.
  static bool posts_to_copy_engines(const ::testing::TestInfo& test) {
    const std::string_view name = test.name();
    const bool is_refused = name.starts_with("ABad") || name.starts_with("TheProxyChecks");
    return std::string_view(test.test_suite_name()) == "Channel" && !is_refused && !test.result()->Skipped() &&
           !under_test().spans_nodes;
  }

  std::uint64_t by_engines_ = 0;
  int by_proxy_ = 0;
};

/// A process can do so once, before it uses HIP.
void move_to(pretended::Machine machine) {
  machine.kernels = kernels_of_target(machine.wave_size() == 64 ? "fiber64" : "fiber32");
  under_test().name = machine.arch;
  under_test().sysfs = sysfs_of(machine);
  pretended::machine() = std::move(machine);
  setenv("WARPWIRE_ROCM", WW_PRETENDED_ROCM, 1);
  setenv("WARPWIRE_COPY_ENGINE", under_test().by_proxy ? "proxy" : "sdma", 1);
  for (const char* inherited : {"HIP_VISIBLE_DEVICES", "WARPWIRE_FREE_ADDRESSES"}) unsetenv(inherited);
}

}  // namespace

void start_gfx_target() {
  move_to({.arch = under_test().name});
  ::testing::UnitTest::GetInstance()->listeners().Append(new CarrierCheck);
}

std::vector<Outcome> try_in_processes(int count, const pretended::Machine& machine,
                                      const std::function<void(int)>& body) {
  if (!is_rank_process()) {
    // Here, so that the processes do not race to write it.
    sysfs_of(machine);
    return rerun_as_processes(count);
  }
  move_to(machine);
  EXPECT_NO_THROW(body(detail::place_from_environment().rank));
  std::exit(::testing::Test::HasFailure() ? 1 : 0);
}

std::string in_processes(int count, const pretended::Machine& machine, const std::function<void(int)>& body) {
  std::string printed;
  for (const Outcome& outcome : try_in_processes(count, machine, body)) {
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    printed += outcome.out + outcome.err;
  }
  return printed;
}

}  // namespace warpwire::test
