// Links between NVIDIA GPUs, by NVML, which comes with the driver.
#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "doctor/steps.hpp"

namespace warpwire::doctor {
namespace {

class Nvml {
 public:
  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)), is_started_(call("nvmlInit_v2")) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (is_started_) call("nvmlShutdown");
  }

  /// Nothing if NVML does not say.
  std::optional<Link> link(const Gpu& from, const Gpu& to, int place) const {
    // Of nvmlGpuP2PCapsIndex_t and nvmlGpuTopologyLevel_t.
    constexpr int kWrite = 1;
    constexpr int kNvlink = 2;
    constexpr int kSeveralSwitches = 20;
    void* first = nullptr;
    void* second = nullptr;
    if (!is_started_ || !call("nvmlDeviceGetHandleByPciBusId_v2", from.pci.c_str(), &first) ||
        !call("nvmlDeviceGetHandleByPciBusId_v2", to.pci.c_str(), &second))
      return std::nullopt;
    const auto can = [&](int capability) {
      int status = -1;
      return call("nvmlDeviceGetP2PStatus", first, second, capability, &status) && status == 0;
    };
    if (can(kNvlink)) return Link{place, "nvlink", true};
    int level = 0;
    if (!call("nvmlDeviceGetTopologyCommonAncestor", first, second, &level)) return std::nullopt;
    return Link{place, level <= kSeveralSwitches ? "pcie_switch" : "pcie", can(kWrite)};
  }

 private:
  /// Whether the function exists and succeeds.
  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* function = library_ != nullptr ? dlsym(library_, name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  void* library_;
  bool is_started_;
};

}  // namespace

void find_nvidia_links(Report& report) {
  if (std::ranges::count(report.gpus, "nvidia", &Gpu::vendor) < 2) return;
  const Nvml nvml;
  bool knows_all = true;
  for (Gpu& from : report.gpus) {
    for (int place = 0; std::cmp_less(place, report.gpus.size()); ++place) {
      const Gpu& to = report.gpus[place];
      if (from.vendor != "nvidia" || to.vendor != "nvidia" || &from == &to) continue;
      const auto link = nvml.link(from, to, place);
      if (link) from.links.push_back(*link);
      knows_all &= link.has_value();
    }
  }
  if (knows_all) return;
  report.findings.push_back({Severity::note, "nvml",
                             "Some links are not shown, as NVML (libnvidia-ml.so.1) is missing or does not describe "
                             "them. Only this report needs it. See `nvidia-smi topo -m`."});
}

}  // namespace warpwire::doctor
