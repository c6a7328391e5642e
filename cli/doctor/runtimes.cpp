// The libraries that warpwire loads at run time.
#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "backend/backend.hpp"
#include "backend/hip/rocm.hpp"
#include "doctor/steps.hpp"
#include "net/ucx_library.hpp"

namespace warpwire::doctor {
namespace {

std::string rocm_release_of(const std::filesystem::path& runtime) {
  const std::filesystem::path prefix = runtime.parent_path().parent_path();
  for (const char* header : {"include/rocm-core/rocm_version.h", "include/rocm_version.h"}) {
    std::ifstream file(prefix / header);
    std::map<std::string, int> macros;
    for (std::string line; std::getline(file, line);) {
      std::string directive;
      std::string name;
      int value = 0;
      if (std::istringstream(line) >> directive >> name >> value && directive == "#define") macros[name] = value;
    }
    if (macros.contains("ROCM_VERSION_MAJOR")) {
      return fmt::format("{}.{}.{}", macros["ROCM_VERSION_MAJOR"], macros["ROCM_VERSION_MINOR"],
                         macros["ROCM_VERSION_PATCH"]);
    }
  }
  return detail::first_line_of(prefix / ".info/version");
}

void describe_backend(Runtime& runtime) {
  const detail::RuntimeInfo info = detail::runtime_of(runtime.name);
  runtime.file = info.file;
  runtime.version = info.version;
  runtime.devices = info.devices;
}

/// The runtime is described even if this build has no backend for it, or it finds no GPU.
void describe_hip(Runtime& runtime) {
  const detail::HipRuntime& hip = detail::hip_runtime();
  runtime.file = hip.file;
  runtime.version = detail::hip_version_text(hip.version);
  runtime.release = rocm_release_of(hip.file);
  runtime.devices = detail::runtime_of(runtime.name).devices;
}

void describe_hsakmt(Runtime& runtime) { runtime.file = detail::hsakmt_library().file; }

void describe_ucx(Runtime& runtime) {
  const detail::ucx::Library& ucx = detail::ucx::library();
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucx.ucp_get_version(&major, &minor, &release);
  runtime.file = ucx.file;
  runtime.version = fmt::format("{}.{}.{}", major, minor, release);
}

void add_runtime(Report& report, const char* name, void (*describe)(Runtime&)) {
  Runtime& runtime = report.runtimes.emplace_back(Runtime{name});
  try {
    describe(runtime);
  } catch (const InvalidArgument& error) {
    runtime.trouble = "A setting is at fault: see the findings.";
    report.findings.push_back({Severity::problem, "setting", error.what()});
  } catch (const Error& error) {
    runtime.trouble = error.what();
  }
}

}  // namespace

void find_runtimes(Report& report) {
  add_runtime(report, "cuda", describe_backend);
  add_runtime(report, "hip", describe_hip);
  if (!report.runtime("hip")->file.empty()) add_runtime(report, "hsakmt", describe_hsakmt);
  add_runtime(report, "ucx", describe_ucx);
}

}  // namespace warpwire::doctor
