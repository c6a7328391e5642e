#include "support/target.hpp"

#include "backend/cpu/cpu_backend.hpp"

using warpwire::detail::KernelTable;

// A build has only the targets that its tests use, and the others are null.
#define WW_DECLARE_TARGET(name)                   \
  [[gnu::weak]] KernelTable collectives_##name(); \
  [[gnu::weak]] KernelTable comm_##name();        \
  [[gnu::weak]] KernelTable moe_##name();         \
  [[gnu::weak]] KernelTable relay_##name();       \
  [[gnu::weak]] KernelTable test_##name();
WW_DECLARE_TARGET(fiber32)
WW_DECLARE_TARGET(fiber64)
WW_DECLARE_TARGET(unordered)

namespace warpwire::test {
namespace {

/// The kernels of each program. With none, the backend runs those of the CPU.
using Tables = std::vector<KernelTable>;

/// The CPU backend with kernels compiled for another host target, and many compute units, as a GPU has.
class RetargetedBackend : public detail::CpuBackend {
 public:
  RetargetedBackend(int warp_size, Tables tables) : CpuBackend(describe(warp_size)), tables_(std::move(tables)) {}

  std::optional<detail::KernelEntry> load(const detail::Program& program, const char* kernel) override {
    if (tables_.empty()) return CpuBackend::load(program, kernel);
    for (const KernelTable table : tables_) {
      if (const auto entry = find(table, kernel)) return entry;
    }
    return std::nullopt;
  }

 private:
  static detail::DeviceInfo describe(int warp_size) {
    detail::DeviceInfo device = this_cpu();
    device.warp_size = warp_size;
    device.max_warps = warp_size == 1 ? 1 : 2;
    device.compute_units = 21;
    if (warp_size == 32) device.max_dynamic_shared = 256 << 10;  // Or the exchange would leave its bulk kernels out.
    if (warp_size == 64) device.fp8 = Dtype::fp8_e4m3fnuz;
    return device;
  }

  Tables tables_;
};

}  // namespace

Tables kernels_of_target(const std::string& name) {
#define WW_TRY_TARGET(target)                                                                            \
  if (name == #target && test_##target != nullptr) {                                                     \
    return {collectives_##target(), comm_##target(), moe_##target(), relay_##target(), test_##target()}; \
  }
  WW_TRY_TARGET(fiber32)
  WW_TRY_TARGET(fiber64)
  WW_TRY_TARGET(unordered)
  return {};
}

std::unique_ptr<detail::Backend> Target::make_backend(const detail::BackendChoice& choice) const {
  // The smallest rings go round most often.
  if (!sysfs.empty())
    return detail::make_backend({"hip", choice.device, choice.index_on_host, sysfs, detail::kLeastEngineRingBytes});
  if (Tables tables = kernels_of_target(name); !tables.empty())
    return std::make_unique<RetargetedBackend>(name == "fiber64" ? 64 : (name == "fiber32" ? 32 : 1),
                                               std::move(tables));
  return detail::make_backend({name, choice.device, choice.index_on_host});
}

std::unique_ptr<detail::Backend> make_roomy_backend(const detail::BackendChoice& choice) {
  if (under_test().name != "cpu") return under_test().make_backend(choice);
  return std::make_unique<RetargetedBackend>(1, Tables{});
}

ScopedNodes::ScopedNodes(std::vector<int> node_of_each_rank) {
  under_test().spans_nodes = true;
  under_test().node_of = [nodes = std::move(node_of_each_rank)](int rank, int) { return nodes.at(rank); };
}

Target& under_test() {
  static Target chosen;
  return chosen;
}

}  // namespace warpwire::test
