#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backend/backend.hpp"
#include "doctor/steps.hpp"

namespace warpwire::doctor {
namespace {

void open_device(Report& report, const std::string& backend, int ordinal) {
  const detail::DeviceInfo device = detail::make_backend({backend, ordinal, 0})->device();
  // All partitions have their package's `pci_address`, but the identity starts with a partition's own.
  const std::string pci = backend == "hip" ? device.identity.substr(0, device.identity.find('/')) : device.pci_address;
  auto gpu = std::ranges::find_if(report.gpus, [&](const Gpu& known) { return known.pci == pci && !known.ordinal; });
  if (gpu == report.gpus.end()) gpu = report.gpus.insert(gpu, {backend == "hip" ? "amd" : "nvidia", pci, device.arch});
  gpu->name = device.name;
  gpu->ordinal = ordinal;
}

}  // namespace

void read_amd_gpus(Report& report, const std::string& sysfs) {
  const auto topology = detail::KfdTopology::read(sysfs);
  report.unreadable_kfd_nodes = topology.unreadable_nodes;
  const auto first = static_cast<int>(report.gpus.size());
  for (const detail::KfdGpu& node : topology.gpus) {
    Gpu gpu{.vendor = "amd", .pci = node.pci_address, .arch = node.arch, .kfd = node};
    for (int other = 0; std::cmp_less(other, topology.gpus.size()); ++other) {
      if (const detail::KfdLink* link = node.link_to(topology.gpus[other].node))
        gpu.links.push_back({first + other, link->xgmi ? "xgmi" : "pcie", link->peer_dma});
    }
    report.gpus.push_back(std::move(gpu));
  }
}

void open_devices(Report& report) {
  for (const Runtime& runtime : report.runtimes) {
    for (int ordinal = 0; ordinal < runtime.devices.value_or(0); ++ordinal) {
      try {
        open_device(report, runtime.name, ordinal);
      } catch (const Error& error) {
        report.findings.push_back(
            {Severity::problem, "device",
             fmt::format("{} device {} cannot be used: {}", runtime.name, ordinal, error.what())});
      }
    }
  }
}

Report examine(const std::optional<std::string>& sysfs_root) {
  const std::string sysfs = sysfs_root.value_or("/sys");
  Report report;
  find_runtimes(report);
  read_amd_gpus(report, sysfs);
  report.cards = detail::list_cards(sysfs);
  if (!sysfs_root) {
    open_devices(report);
    find_nvidia_links(report);
    try_paths(report);
  }
  check_amd_traps(report, sysfs);
  check_environment(report);
  std::ranges::stable_sort(report.findings, {}, &Finding::severity);
  return report;
}

const Runtime* Report::runtime(const std::string& name) const {
  const auto found = std::ranges::find(runtimes, name, &Runtime::name);
  return found == runtimes.end() ? nullptr : &*found;
}

bool Report::has_vendor(const std::string& vendor) const { return std::ranges::count(gpus, vendor, &Gpu::vendor) != 0; }

const char* name_of(Severity severity) { return std::array{"problem", "advice", "note"}[static_cast<int>(severity)]; }

}  // namespace warpwire::doctor
