// Runs the `warpwire` program on made-up machines.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "support/process.hpp"

namespace warpwire::test {

/// Passes if `text` holds every part.
inline ::testing::AssertionResult says(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos)
      return ::testing::AssertionFailure() << '"' << part << "\" is not in \"" << text << '"';
  }
  return ::testing::AssertionSuccess();
}

class MadeUpMachine : public ::testing::Test {
 protected:
  using Words = std::vector<std::string>;

  void SetUp() override { std::filesystem::create_directories(sysfs); }
  void TearDown() override { std::filesystem::remove_all(root); }

  static void write(const std::filesystem::path& path, const std::string& text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }

  /// `more` may override a key.
  void add_gpu(int node, int location, const std::string& more = "") const {
    write(nodes / std::to_string(node) / "properties",
          fmt::format("cpu_cores_count 0\nsimd_count 1216\ngfx_target_version 90402\nlocation_id {}\ndomain 0\n"
                      "num_sdma_engines 2\nnum_sdma_xgmi_engines 14\n{}",
                      location, more));
  }

  void add_link(int from, int to, int type, const std::string& more = "", const char* list = "io_links") const {
    write(nodes / fmt::format("{}/{}/{}/properties", from, list, to),
          fmt::format("type {}\nnode_from {}\nnode_to {}\nweight 15\n{}", type, from, to, more));
  }

  /// The program sees `settings`, and none of this machine's choices of GPUs, ROCm or an MPS daemon.
  Outcome run(const Words& arguments, const Words& settings = {}) const {
    Words command{"env"};
    for (const char* name :
         {"WARPWIRE_ROCM", "WARPWIRE_COPY_ENGINE", "WARPWIRE_FREE_ADDRESSES", "ROCM_PATH", "HSA_USE_SVM",
          "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"})
      command.push_back(fmt::format("--unset={}", name));
    // AddressSanitizer refuses to come after a preloaded library.
    command.insert(command.end(),
                   {"CUDA_MPS_PIPE_DIRECTORY=" + root.string(), "ASAN_OPTIONS=verify_asan_link_order=0"});
    // UCX takes far longer to load than all the rest.
    command.push_back("WARPWIRE_UCX=" + root.string());
    command.insert(command.end(), settings.begin(), settings.end());
    command.emplace_back(WW_PROGRAM_PATH);
    command.insert(command.end(), arguments.begin(), arguments.end());
    return Process(command).wait();
  }

  /// Leaves the JSON in `report`, and standard error in `log`.
  void examine(const Words& settings = {}) {
    const Outcome outcome = run({"doctor", "--json", "--sysfs-root", sysfs}, settings);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    report = nlohmann::json::parse(outcome.out);
    log = outcome.err;
  }

  /// "severity: text", for each finding on the topic.
  std::string finding(const std::string& topic) const {
    std::string text;
    for (const auto& found : report.at("findings")) {
      if (found.at("topic") == topic) text += found.value("severity", "") + ": " + found.value("text", "");
    }
    return text;
  }

  /// Empty where the report has null.
  std::string runtime(const std::string& name, const char* key) const {
    for (const auto& found : report.at("runtimes")) {
      if (found.at("name") == name && !found.at(key).is_null()) return found.at(key);
    }
    return "";
  }

  const std::filesystem::path root = std::filesystem::canonical(std::filesystem::temp_directory_path()) /
                                     ("warpwire-" + detail::to_hex(detail::random_bytes(8)));
  std::filesystem::path sysfs = root / "sys";
  const std::filesystem::path nodes = sysfs / "class/kfd/kfd/topology/nodes";
  nlohmann::json report;
  std::string log;
};

}  // namespace warpwire::test
