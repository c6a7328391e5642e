#pragma once

#include <array>
#include <atomic>

#include "backend/gpu/gpu.hpp"

namespace warpwire::detail::WW_VENDOR {

inline NativeStream native(Stream stream) { return static_cast<NativeStream>(stream.native); }

std::shared_ptr<const Stream> create_stream(const Gpu& gpu);
bool is_capturing(Stream stream);
void order_streams(const Gpu& gpu, Stream earlier, Stream later);
Graph capture_graph(const Gpu& gpu, Stream stream, const std::function<void()>& body);

/// Tells when work on the caller's streams is done, even if the caller has destroyed them since.
/// The GPU's context must be current for its calls.
class WorkTracker {
 public:
  explicit WorkTracker(const Gpu& gpu) : gpu_(gpu) {}
  WorkTracker(const WorkTracker&) = delete;
  WorkTracker& operator=(const WorkTracker&) = delete;
  ~WorkTracker();

  /// Notes all that has been queued on the stream so far.
  void note(Stream stream);
  /// Any thread may ask.
  bool done() const noexcept;

 private:
  static constexpr std::size_t kSlots = 64;

  const Gpu& gpu_;
  std::array<Stream, kSlots> streams_{};
  std::array<Event, kSlots> events_{};
  std::atomic<std::size_t> used_ = 0;
  std::size_t evictions_ = 0;
};

}  // namespace warpwire::detail::WW_VENDOR
