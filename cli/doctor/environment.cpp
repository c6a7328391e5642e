// Variables and daemons that change what a job gets.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>

#include "base/system.hpp"
#include "base/variables.hpp"
#include "doctor/steps.hpp"

namespace warpwire::doctor {
namespace {

using detail::setting;

void check_visibility(Report& report) {
  std::vector<std::string> given;
  for (const char* name :
       {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}) {
    // Unlike with other settings, an empty value counts.
    if (const char* value = std::getenv(name)) given.push_back(fmt::format("{}=\"{}\"", name, value));
  }
  if (given.empty()) return;
  const auto for_hip = setting("HIP_VISIBLE_DEVICES");
  const auto for_cuda = setting("CUDA_VISIBLE_DEVICES");
  Finding finding{Severity::note, "visibility",
                  fmt::format("Which GPUs this process sees, and their ordinals, follow from {}. Ranks may differ in "
                              "that, as they know each other's GPUs by hardware identity.",
                              fmt::join(given, " and "))};
  const auto advise = [&](const char* text) {
    finding.severity = Severity::advice;
    finding.text += text;
  };
  if (report.has_vendor("amd") && setting("ROCR_VISIBLE_DEVICES") && (for_hip || for_cuda))
    advise(" HIP numbers only the GPUs that ROCR_VISIBLE_DEVICES leaves, so set just one variable.");
  if (report.has_vendor("amd") && for_hip && for_cuda && for_hip != for_cuda)
    advise(" HIP reads both HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, and they differ: unset one.");
  report.findings.push_back(finding);
}

/// The socket's file alone proves nothing, as it outlives a daemon that is killed.
bool is_listening(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.size() >= sizeof address.sun_path) return false;
  path.copy(address.sun_path, path.size());
  const detail::Descriptor probe(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // A full backlog and another type of socket both show that someone is there.
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 || errno == EAGAIN ||
         errno == EPROTOTYPE;
}

void check_mps(Report& report) {
  const auto named = setting("CUDA_MPS_PIPE_DIRECTORY");
  if (!named && !report.has_vendor("nvidia")) return;
  const std::string folder = named.value_or("/tmp/nvidia-mps");
  if (!is_listening(folder + "/control")) {
    report.findings.push_back(
        {Severity::advice, "no_mps",
         fmt::format("No MPS daemon answers in {}. That matters only if processes share a GPU: they then take turns, "
                     "and each wait for a peer takes milliseconds. Run `nvidia-cuda-mps-control -d`, or make the ranks "
                     "threads.",
                     folder)});
    return;
  }
  report.findings.push_back(
      {Severity::note, "mps",
       fmt::format("An MPS daemon answers in {}, so processes that share a GPU run at once.", folder)});
  if (setting("CUDA_DEVICE_MAX_CONNECTIONS") == "32") {
    report.findings.push_back({Severity::advice, "mps_connections",
                               "With CUDA_DEVICE_MAX_CONNECTIONS=32, MPS runs out of connections after a few "
                               "processes. Unset it, unless the ranks are threads."});
  }
}

}  // namespace

void check_environment(Report& report) {
  for (const std::string& message : detail::describe_unknown_variables())
    report.findings.push_back({Severity::advice, "unknown_variable", message});
  check_visibility(report);
  check_mps(report);
}

}  // namespace warpwire::doctor
