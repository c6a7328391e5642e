#pragma once

#include "backend/gpu/streams.hpp"

namespace warpwire::detail::WW_VENDOR {

/// All of a GPU's backend but its kernels.
class GpuBackend : public Backend {
 public:
  const DeviceInfo& device() const override { return gpu_.info(); }

  std::size_t free_bytes() override;
  Allocation allocate(std::size_t bytes) override;
  void clear_new(std::byte* mapped, std::size_t bytes) override { zero(mapped, bytes); }
  void zero(std::byte* memory, std::size_t bytes) override;
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  std::shared_ptr<std::byte> allocate_private(std::size_t bytes, Stream stream) override;
  PinnedPage pinned_page() override { return gpu_.pinned_page(); }
  bool can_reach(const void* address) override;

  Stream stream() const override { return *stream_; }
  std::shared_ptr<const Stream> create_stream() override { return WW_VENDOR::create_stream(gpu_); }
  bool is_process_default(Stream stream) const override;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override;
  void upload(std::byte* to, std::span<const std::byte> from) override;
  void queue_copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream stream) override;
  std::unique_ptr<CopyEngine> open_copy_engine(const std::string& destination) override;
  std::unique_ptr<HostCopier> open_host_copier() override;
  void prepare_thread() noexcept override;
  void synchronize(Stream stream) override;
  void synchronize_device() override;
  bool is_done(Stream stream) override;
  void order(Stream earlier, Stream later) override { order_streams(gpu_, earlier, later); }
  bool idle() noexcept override;
  bool is_capturing(Stream stream) override;
  Graph capture(Stream stream, const std::function<void()>& body) override { return capture_graph(gpu_, stream, body); }

  void launch(KernelEntry kernel, LaunchShape shape, std::span<const KernelArgument> arguments, Stream stream) override;

 protected:
  explicit GpuBackend(const BackendChoice& choice)
      : gpu_(Gpu::open(choice)), stream_(WW_VENDOR::create_stream(gpu_)), foreign_work_(gpu_) {}

  Gpu& gpu() const { return gpu_; }
  /// The GPU's context is current.
  virtual void start(KernelEntry kernel, LaunchShape shape, void** arguments, NativeStream stream) = 0;

 private:
  Gpu& gpu_;
  std::shared_ptr<const Stream> stream_;
  WorkTracker foreign_work_;
};

}  // namespace warpwire::detail::WW_VENDOR
