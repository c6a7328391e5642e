#include "backend/gpu/gpu.hpp"

#include <fmt/format.h>

#include <cstring>

namespace warpwire::detail::WW_VENDOR {

namespace {

int choose_ordinal(const BackendChoice& choice) {
  const int count = Gpu::count();
  if (count == 0) {
    throw Unsupported(
        fmt::format("This process sees no {} GPU. Check {}, or use backend \"cpu\".", kMaker, kVisibility));
  }
  if (!choice.device) return current_ordinal().value_or(choice.index_on_host % count);
  if (*choice.device >= 0 && *choice.device < count) return *choice.device;
  throw InvalidArgument(fmt::format("device={}, but this process sees GPUs 0 to {}.", *choice.device, count - 1));
}

}  // namespace

int Gpu::count() {
  int count = 0;
  WW_GPU(device_count, &count);
  return count;
}

Gpu& Gpu::open(const BackendChoice& choice) {
  struct Opened {
    std::mutex mutex;
    std::map<int, std::unique_ptr<Gpu>> by_ordinal;
  };
  const int ordinal = choose_ordinal(choice);
  auto& opened = immortal<Opened>();
  const std::lock_guard lock(opened.mutex);
  auto& gpu = opened.by_ordinal[ordinal];
  if (!gpu) gpu.reset(new Gpu(open_device(ordinal, choice.sysfs)));
  return *gpu;
}

Gpu::Gpu(OpenedDevice device) : device_(std::move(device)) {
  WW_GPU(granularity, &device_.info.granularity, &device_.shareable_memory, kGranularity);
}

std::optional<Function> Gpu::function(const Program& program, const char* kernel) {
  const RelaxedScope scope(context());
  const std::lock_guard lock(mutex_);
  Module& module = modules_[&program];
  if (module == nullptr) module = load_program(info(), program);
  Function function = nullptr;
  const Result result = driver().find_function(&function, module, kernel);
  if (result == kNotFound) return std::nullopt;
  check(result, driver().find_function.name);
  return function;
}

PinnedPage Gpu::pinned_page() {
  // A whole number of pages on hosts whose pages are 64 KiB.
  constexpr std::size_t kSlabBytes = 16 * PinnedPage::kBytes;
  const ContextScope scope(context());
  const std::lock_guard lock(mutex_);
  if (spare_pages_.empty()) {
    // The driver frees its own pinned memory at exit, when a control thread may still be reading it.
    std::unique_ptr<void, void (*)(void*)> slab(std::aligned_alloc(kSlabBytes, kSlabBytes), std::free);
    WW_GPU(pin, slab.get(), kSlabBytes, kMapped);
    auto* pages = static_cast<std::byte*>(slab.release());
    for (std::size_t at = 0; at < kSlabBytes; at += PinnedPage::kBytes) spare_pages_.push_back(pages + at);
  }
  std::byte* page = spare_pages_.back();
  DevicePointer on_device{};
  WW_GPU(address_of_pinned, &on_device, page, 0);
  spare_pages_.pop_back();
  std::memset(page, 0, PinnedPage::kBytes);
  const auto give_back = [this](std::byte* spare) {
    const std::lock_guard relock(mutex_);
    spare_pages_.push_back(spare);
  };
  return {{page, give_back}, host_form(on_device)};
}

}  // namespace warpwire::detail::WW_VENDOR
