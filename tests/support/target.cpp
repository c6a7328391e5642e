#include "support/target.hpp"

#include "backend/cpu/cpu_backend.hpp"
#include "moe_program.hpp"
#include "test_program.hpp"

using warpwire::detail::KernelTable;

KernelTable moe_fiber32();
KernelTable test_fiber32();
KernelTable moe_fiber64();
KernelTable test_fiber64();
KernelTable moe_unordered();
KernelTable test_unordered();

namespace warpwire::test {
namespace {

/// The CPU backend with kernels compiled for another host target, and many compute units, as a GPU has.
class RetargetedBackend : public detail::CpuBackend {
 public:
  RetargetedBackend(int warp_size, KernelTable moe, KernelTable tests)
      : CpuBackend(describe(warp_size)), moe_(moe), tests_(tests) {}

  std::optional<detail::KernelEntry> load(const detail::Program& program, const char* kernel) override {
    return find(program.name == std::string_view("moe_program") ? moe_ : tests_, kernel);
  }

 private:
  static detail::DeviceInfo describe(int warp_size) {
    detail::DeviceInfo device = this_cpu();
    device.warp_size = warp_size;
    device.max_warps = warp_size == 1 ? 1 : 2;
    device.compute_units = 21;
    return device;
  }

  KernelTable moe_;
  KernelTable tests_;
};

}  // namespace

std::unique_ptr<detail::Backend> Target::make_backend(const detail::BackendChoice& choice) const {
  if (name == "fiber32") return std::make_unique<RetargetedBackend>(32, moe_fiber32(), test_fiber32());
  if (name == "fiber64") return std::make_unique<RetargetedBackend>(64, moe_fiber64(), test_fiber64());
  if (name == "unordered") return std::make_unique<RetargetedBackend>(1, moe_unordered(), test_unordered());
  return detail::make_backend({name, choice.device, choice.index_on_host});
}

std::unique_ptr<detail::Backend> make_roomy_backend(const detail::BackendChoice& choice) {
  if (under_test().name != "cpu") return under_test().make_backend(choice);
  return std::make_unique<RetargetedBackend>(1, detail::moe_program().host, detail::test_program().host);
}

Target& under_test() {
  static Target chosen;
  return chosen;
}

}  // namespace warpwire::test
