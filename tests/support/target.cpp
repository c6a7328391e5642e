#include "support/target.hpp"

#include "backend/cpu/cpu_backend.hpp"

using warpwire::detail::KernelTable;

KernelTable collectives_fiber32();
KernelTable comm_fiber32();
KernelTable moe_fiber32();
KernelTable relay_fiber32();
KernelTable test_fiber32();
KernelTable collectives_fiber64();
KernelTable comm_fiber64();
KernelTable moe_fiber64();
KernelTable relay_fiber64();
KernelTable test_fiber64();
KernelTable collectives_unordered();
KernelTable comm_unordered();
KernelTable moe_unordered();
KernelTable relay_unordered();
KernelTable test_unordered();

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
    return device;
  }

  Tables tables_;
};

}  // namespace

std::unique_ptr<detail::Backend> Target::make_backend(const detail::BackendChoice& choice) const {
  if (name == "fiber32")
    return std::make_unique<RetargetedBackend>(
        32, Tables{collectives_fiber32(), comm_fiber32(), moe_fiber32(), relay_fiber32(), test_fiber32()});
  if (name == "fiber64")
    return std::make_unique<RetargetedBackend>(
        64, Tables{collectives_fiber64(), comm_fiber64(), moe_fiber64(), relay_fiber64(), test_fiber64()});
  if (name == "unordered")
    return std::make_unique<RetargetedBackend>(
        1, Tables{collectives_unordered(), comm_unordered(), moe_unordered(), relay_unordered(), test_unordered()});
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
