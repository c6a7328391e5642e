#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

namespace warpwire::detail {

/// Hands out pieces of device memory that exists already, for objects that may be created during a capture.
class SmallHeap : public std::enable_shared_from_this<SmallHeap> {
 public:
  static constexpr std::size_t kBytes = 1 << 20;
  static constexpr std::size_t kAlignment = 128;

  explicit SmallHeap(std::shared_ptr<std::byte> memory) : memory_(std::move(memory)) {}

  /// Throws OutOfMemory. Any thread may drop the piece.
  std::shared_ptr<std::byte> take(std::string_view operation, std::size_t bytes);

 private:
  std::shared_ptr<std::byte> memory_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> ends_by_start_;
};

}  // namespace warpwire::detail
