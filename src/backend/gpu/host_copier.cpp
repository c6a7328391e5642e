#include "backend/gpu/host_copier.hpp"

#include <cstring>

#include "backend/gpu/streams.hpp"

namespace warpwire::detail::WW_VENDOR {
namespace {

// The driver is slow to begin a copy to pageable memory, so so many bytes come by way of pinned memory.
constexpr std::size_t kMostBouncedBytes = 16 << 10;

class StreamCopier : public HostCopier {
 public:
  explicit StreamCopier(Gpu& gpu) : gpu_(gpu), stream_(create_stream(gpu)), bounce_(gpu.pinned_page()) {}

  void read(std::byte* to, const std::byte* device, std::size_t bytes) override {
    if (bytes > kMostBouncedBytes) return copy(to, device, bytes);
    copy(bounce_.host.get(), device, bytes);
    std::memcpy(to, bounce_.host.get(), bytes);
  }
  void write(std::byte* device, const std::byte* from, std::size_t bytes) override { copy(device, from, bytes); }

 private:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    const RelaxedScope scope(gpu_.context());
    queue_any_copy(to, from, bytes, native(*stream_));
    WW_GPU(synchronize_stream, native(*stream_));
  }

  const Gpu& gpu_;
  std::shared_ptr<const Stream> stream_;
  PinnedPage bounce_;
};

}  // namespace

std::unique_ptr<HostCopier> open_host_copier(Gpu& gpu) { return std::make_unique<StreamCopier>(gpu); }

}  // namespace warpwire::detail::WW_VENDOR
