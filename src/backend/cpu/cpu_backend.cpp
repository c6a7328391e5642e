#include "backend/cpu/cpu_backend.hpp"

#include <sched.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstring>
#include <fstream>

#include "backend/cpu/shared_memory.hpp"
#include "base/arithmetic.hpp"

namespace warpwire::detail {
namespace {

std::string cpu_model() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

cpu_set_t usable_cores() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  return cores;
}

std::shared_ptr<std::byte> allocate_aligned(std::size_t bytes) {
  constexpr std::size_t kAlignment = 128;
  void* memory = std::aligned_alloc(kAlignment, round_up(std::max<std::size_t>(bytes, 1), kAlignment));
  if (memory == nullptr) throw DriverError("aligned_alloc", describe_errno(ENOMEM), true);
  return {static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); }};
}

/// The thread that calls it does the copying.
class ThreadEngine : public CopyEngine {
 public:
  void submit(std::span<const Copy> copies, std::span<const Store> stores) override {
    for (const auto& [to, from, bytes] : copies) std::memmove(to, from, bytes);
    // Release: pairs with the acquire of a kernel's wait.
    for (const auto& [to, value, bytes] : stores) {
      if (bytes == sizeof value) {
        std::atomic_ref(*reinterpret_cast<std::uint64_t*>(to)).store(value, std::memory_order_release);
      } else {
        std::atomic_ref(*reinterpret_cast<std::uint32_t*>(to))
            .store(static_cast<std::uint32_t>(value), std::memory_order_release);
      }
    }
  }

  void follow(CopyEngine& /*other*/) override {}
  bool done() noexcept override { return true; }
};

}  // namespace

DeviceInfo CpuBackend::this_cpu() {
  const cpu_set_t cores = usable_cores();
  return {.backend = "cpu",
          .name = cpu_model(),
          .identity = "cpu",
          .ordinal = 0,
          .compute_units = CPU_COUNT(&cores),
          .unit_pool = {reinterpret_cast<const char*>(&cores), sizeof cores},
          .max_resident_blocks = BlockPool::kMaxThreads,
          .max_warps = 1,
          .warp_size = 1,
          .granularity = static_cast<std::size_t>(getpagesize()),
          .max_dynamic_shared = 0,
          .max_concurrent_streams = INT_MAX};
}

CpuBackend::CpuBackend() : CpuBackend(this_cpu()) {}

std::size_t CpuBackend::free_bytes() { return available_host_bytes(); }

Allocation CpuBackend::allocate(std::size_t bytes) { return allocate_shared_memory(bytes); }

std::unique_ptr<AddressRange> CpuBackend::reserve(std::size_t bytes) { return reserve_host_addresses(bytes); }

std::shared_ptr<std::byte> CpuBackend::allocate_private(std::size_t bytes, Stream /*stream*/) {
  return allocate_aligned(bytes);
}

PinnedPage CpuBackend::pinned_page() {
  const auto page = allocate_aligned(PinnedPage::kBytes);
  std::memset(page.get(), 0, PinnedPage::kBytes);
  return {page, page.get()};
}

void CpuBackend::copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
  std::memmove(to, from, bytes);
}

void CpuBackend::queue_copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream /*stream*/) {
  const auto step = [=] { std::memcpy(to, from, bytes); };
  recording_ ? void(recording_->emplace_back(step)) : step();
}

std::unique_ptr<CopyEngine> CpuBackend::open_copy_engine(const std::string& /*destination*/) {
  return std::make_unique<ThreadEngine>();
}

Graph CpuBackend::capture(Stream /*stream*/, const std::function<void()>& body) {
  recording_.emplace();
  try {
    body();
  } catch (...) {
    recording_.reset();
    throw;
  }
  return [steps = std::exchange(recording_, std::nullopt).value()](Stream) {
    for (const auto& step : steps) step();
  };
}

std::optional<KernelEntry> CpuBackend::load(const Program& program, const char* kernel) {
  return find(program.host, kernel);
}

std::optional<KernelEntry> CpuBackend::find(KernelTable table, const char* kernel) {
  for (const NamedKernel& candidate : table) {
    if (std::strcmp(candidate.name, kernel) == 0) return candidate.entry;
  }
  return std::nullopt;
}

void CpuBackend::launch(KernelEntry kernel, LaunchShape shape, std::span<const KernelArgument> arguments,
                        Stream stream) {
  if (recording_) {
    std::vector<KernelArgument> kept(arguments.begin(), arguments.end());
    std::vector<std::shared_ptr<std::byte>> owners;
    for (KernelArgument& argument : kept) {
      owners.push_back(allocate_aligned(argument.bytes));
      argument.value = std::memcpy(owners.back().get(), argument.value, argument.bytes);
    }
    recording_->emplace_back([this, kernel, shape, kept, owners, stream] { launch(kernel, shape, kept, stream); });
    return;
  }
  std::array<void*, kMaxKernelArguments> values{};
  for (std::size_t i = 0; i < arguments.size(); ++i) values[i] = arguments[i].value;
  const auto run_block = [&](int block) {
    kernel.run_block(kernel.function, values.data(), {block, shape.blocks, shape.warps});
  };
  pool_.run(shape.blocks, std::cref(run_block));
}

}  // namespace warpwire::detail
