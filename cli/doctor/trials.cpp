// Which paths work between devices, by trying them.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "bench/channel_bench.hpp"
#include "bootstrap/invitation.hpp"
#include "doctor/steps.hpp"

namespace warpwire::doctor {
namespace {

constexpr double kTrialSeconds = 5;
constexpr std::size_t kTrialBytes = 4096;
/// Each pair takes a communicator, and 64 partitions make 2,016 pairs.
constexpr std::size_t kMostDevicesForAllPairs = 8;

/// A kernel puts through a channel and its peer answers in kind, as in `warpwire bench put`. So the copy engine is
/// driven as users' kernels drive it, which a put from the host would not do.
std::string trouble_with(const Trial& trial, std::atomic<bool>& lacks_rings) {
  const bench::ChannelRequest request{
      .manner = {.path = trial.path, .by_signal = true},
      .sweep = {.min_bytes = kTrialBytes, .max_bytes = kTrialBytes, .iterations = 1, .warm_up = 0},
      .blocks = 1};
  const UniqueId id = detail::Invitation::on_this_host().encode();
  std::array<std::string, 2> causes;
  std::array<std::string, 2> effects;
  const auto run_rank = [&](int rank, int device) {
    try {
      Communicator comm(id, rank, 2, {.backend = trial.backend, .device = device, .timeout = kTrialSeconds});
      if (comm.handle().engine_rings == nullptr) lacks_rings = true;
      if (!bench::run_channel_benchmark(comm, request).verified()) causes[rank] = "The bytes that arrived are wrong.";
    } catch (const PeerError& error) {
      effects[rank] = error.what();
    } catch (const std::exception& error) {
      causes[rank] = error.what();
    }
  };
  {
    const std::jthread first(run_rank, 0, trial.from);
    const std::jthread second(run_rank, 1, trial.to);
  }
  for (const std::string& trouble : {causes[0], causes[1], effects[0], effects[1]}) {
    if (!trouble.empty()) return trouble;
  }
  return "";
}

void try_path(Report& report, const std::string& backend, const std::vector<int>& devices, Path path) {
  std::atomic<bool> lacks_rings = false;
  const auto works = [&](int from, int to) {
    Trial& trial = report.trials.emplace_back(Trial{backend, from, to, path, ""});
    trial.trouble = trouble_with(trial, lacks_rings);
    return trial.trouble.empty();
  };
  // A device that fails alone would only time out again with each of the others.
  std::vector<int> sound;
  for (const int device : devices) {
    if (works(device, device)) sound.push_back(device);
  }
  for (std::size_t from = 0; from < sound.size(); ++from) {
    const std::size_t end = devices.size() <= kMostDevicesForAllPairs ? sound.size() : std::min(from + 2, sound.size());
    for (std::size_t to = from + 1; to < end; ++to) works(sound[from], sound[to]);
  }
  if (backend != "hip" || path != Path::copy_engine || !lacks_rings) return;
  report.findings.push_back({Severity::advice, "no_sdma",
                             "The copy-engine path went through the proxy thread, and not through SDMA queues that "
                             "kernels write. Run this again with WARPWIRE_COPY_ENGINE=sdma to see why."});
}

void try_devices(Report& report, const std::string& backend, const std::vector<int>& devices) {
  for (const Path path : {Path::direct, Path::copy_engine}) try_path(report, backend, devices, path);
  if (devices.size() <= kMostDevicesForAllPairs) return;
  report.findings.push_back(
      {Severity::note, "pairs",
       fmt::format("Each of the {} {} devices was tried with itself and the next. To try all pairs, make at most {} "
                   "visible.",
                   devices.size(), backend, kMostDevicesForAllPairs)});
}

}  // namespace

void try_paths(Report& report) {
  for (const auto& [vendor, backend] : {std::pair("nvidia", "cuda"), {"amd", "hip"}}) {
    std::vector<int> devices;
    for (const Gpu& gpu : report.gpus) {
      if (gpu.vendor == vendor && gpu.ordinal) devices.push_back(*gpu.ordinal);
    }
    std::ranges::sort(devices);
    try_devices(report, backend, devices);
  }
  if (report.trials.empty()) try_devices(report, "cpu", {0});
}

}  // namespace warpwire::doctor
