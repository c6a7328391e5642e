#pragma once

#include <algorithm>
#include <chrono>

namespace warpwire::detail {

class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Deadline(double seconds)
      : end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds))) {}

  Clock::time_point time() const { return end_; }
  bool passed() const { return Clock::now() >= end_; }

  /// For poll(). It is capped, so loop until `passed`.
  int milliseconds_left() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end_ - Clock::now()).count();
    return static_cast<int>(std::clamp<decltype(+left)>(left, 0, 1000));
  }

 private:
  Clock::time_point end_;
};

}  // namespace warpwire::detail
