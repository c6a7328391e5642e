// What is known to go wrong on ROCm machines.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <sstream>

#include "backend/hip/rocm.hpp"
#include "backend/hip/settings.hpp"
#include "base/libraries.hpp"
#include "base/system.hpp"
#include "doctor/steps.hpp"

namespace warpwire::doctor {
namespace {

namespace fs = std::filesystem;
using detail::setting;

void check_setting(Report& report, auto read) {
  try {
    read();
  } catch (const InvalidArgument& error) {
    report.findings.push_back({Severity::problem, "setting", error.what()});
  }
}

void check_installation(Report& report) {
  const Runtime& hip = *report.runtime("hip");
  auto& findings = report.findings;
  if (!hip.trouble.empty() && report.has_vendor("amd")) {
    findings.push_back({Severity::problem, "no_runtime",
                        "There are AMD GPUs, but backend \"auto\" cannot use them. The line for hip says why."});
  }
  if (hip.file.empty()) return;
  constexpr int kFirstWithUncachedMemory = 71'400'000;
  if (detail::hip_runtime().version < kFirstWithUncachedMemory) {
    findings.push_back({Severity::advice, "cached_windows",
                        fmt::format("HIP {} may cache windows though they are asked for uncached, which slows waits. "
                                    "HIP 7.14 does not.",
                                    hip.version)});
  }
  if (const auto mixture = detail::describe_mixed_rocm(detail::hip_runtime()))
    findings.push_back({Severity::problem, "mixed_rocm", *mixture});
  const auto prefix = setting("ROCM_PATH");
  const auto is_in_use = [&](const fs::path& file) { return detail::is_same_file(file, hip.file); };
  if (prefix && std::ranges::none_of(detail::copies_in(fs::path(*prefix) / "lib", "libamdhip64"), is_in_use)) {
    findings.push_back({Severity::advice, "rocm_path",
                        fmt::format("ROCM_PATH is {}, but the runtime in use is {}. To get one or else an error, name "
                                    "it in WARPWIRE_ROCM.",
                                    *prefix, hip.file)});
  }
  const auto major_and_minor = [](const std::string& version) { return version.substr(0, version.rfind('.')); };
  if (!hip.release.empty() && major_and_minor(hip.release) != major_and_minor(hip.version)) {
    findings.push_back({Severity::note, "release",
                        fmt::format("HIP {} is part of ROCm {}. They are numbered apart, so this is no mismatch.",
                                    hip.version, hip.release)});
  }
  if (!report.runtime("hsakmt")->trouble.empty()) {
    findings.push_back({Severity::advice, "hsakmt",
                        "Without hsakmt, kernels reach the copy engines through the proxy thread, which is slower. "
                        "The line for hsakmt says how to get it."});
  }
}

void check_driver(Report& report, const fs::path& sysfs) {
  constexpr std::array kFirstWithSvmClash{6, 14, 14};
  constexpr std::array kFirstWithoutIt{6, 16, 6};
  // Only amdgpu-dkms has this file. The kernel's own driver has no version.
  const std::string text = detail::first_line_of(sysfs / "module/amdgpu/version");
  std::array<int, 3> version{};
  char dot = 0;
  std::istringstream(text) >> version[0] >> dot >> version[1] >> dot >> version[2];
  const bool clashes = version >= kFirstWithSvmClash && version < kFirstWithoutIt;
  const char* cost = "makes copies of pageable memory up to 60 times slower";
  if (setting("HSA_USE_SVM") == "0") {
    report.findings.push_back(
        {Severity::advice, "svm",
         fmt::format("HSA_USE_SVM=0 {}. {}", cost,
                     clashes ? fmt::format("It avoids a fault of amdgpu-dkms {}: unset it once you have 6.16.6.", text)
                             : "Unset it, unless hipMemCreate then says \"out of memory\" on an empty GPU.")});
  } else if (clashes) {
    report.findings.push_back(
        {Severity::advice, "svm",
         fmt::format("With amdgpu-dkms {}, hipMemCreate may say \"out of memory\" on an empty GPU. Update to 6.16.6 or "
                     "later. Until then HSA_USE_SVM=0 avoids it, but {}, so warpwire never sets it.",
                     text, cost)});
  }
}

void check_access(Report& report, const fs::path& sysfs) {
  if (!report.unreadable_kfd_nodes.empty()) {
    report.findings.push_back({Severity::note, "hidden_nodes",
                               fmt::format("These KFD nodes cannot be read and are passed over: {}. That is usual in "
                                           "a container. To use such a GPU, give the container its /dev/dri/renderD*.",
                                           fmt::join(report.unreadable_kfd_nodes, ", "))});
  }
  if (report.gpus.empty() && sysfs != "/sys") {
    report.findings.push_back(
        {Severity::note, "no_topology",
         fmt::format("{} shows no GPU. It should hold class/kfd/kfd/topology/nodes, or the end of that path.",
                     sysfs.string())});
  }
  // A copy of sysfs has no dev/ beside it.
  const fs::path devices = detail::resolved(sysfs / "../dev");
  if (!report.has_vendor("amd") && report.unreadable_kfd_nodes.empty()) return;
  if (access(devices.c_str(), F_OK) != 0 || access((devices / "kfd").c_str(), R_OK | W_OK) == 0) return;
  const std::string reason = detail::describe_errno(errno);
  report.findings.push_back({Severity::problem, "dev_kfd",
                             fmt::format("{} cannot be used ({}). Join the group that owns it, usually render. Start a "
                                         "container with --device /dev/kfd --device /dev/dri.",
                                         (devices / "kfd").string(), reason)});
}

void check_teardown(Report& report) {
  if (std::ranges::count(report.gpus, "gfx1250", &Gpu::arch) == 0) return;
  if (setting("WARPWIRE_FREE_ADDRESSES") == "1") {
    report.findings.push_back({Severity::advice, "teardown",
                               "With WARPWIRE_FREE_ADDRESSES=1, closing a window on gfx1250 may hang in "
                               "hipMemAddressFree while peers still map it. Unset it if that happens."});
  } else {
    report.findings.push_back({Severity::note, "teardown",
                               "On gfx1250 a closed window's addresses stay reserved until the process ends, as "
                               "hipMemAddressFree can hang there. WARPWIRE_FREE_ADDRESSES=1 frees them."});
  }
}

}  // namespace

void check_amd_traps(Report& report, const std::string& sysfs) {
  check_setting(report, detail::copy_engine_setting);
  check_setting(report, detail::free_addresses_setting);
  check_installation(report);
  check_driver(report, sysfs);
  check_access(report, sysfs);
  check_teardown(report);
}

}  // namespace warpwire::doctor
