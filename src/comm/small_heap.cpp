#include "comm/small_heap.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {

std::shared_ptr<std::byte> SmallHeap::take(std::string_view operation, std::size_t bytes) {
  std::size_t start = 0;
  {
    const std::lock_guard lock(mutex_);
    std::size_t widest = 0;
    for (const auto& [taken, end] : ends_by_start_) {
      if (taken - start >= bytes) break;
      widest = std::max(widest, taken - start);
      start = end;
    }
    if (kBytes - start < bytes) {
      throw OutOfMemory(
          fmt::format("{}: its tables need {} bytes of the {} that a communicator keeps for them, and {} are free in "
                      "one piece. Close some of the {} objects that hold the rest, and synchronize.",
                      operation, bytes, kBytes, std::max(widest, kBytes - start), ends_by_start_.size()));
    }
    ends_by_start_[start] = start + round_up(bytes, kAlignment);
  }
  return {memory_.get() + start, [self = shared_from_this(), start](std::byte*) {
            const std::lock_guard lock(self->mutex_);
            self->ends_by_start_.erase(start);
          }};
}

}  // namespace warpwire::detail
