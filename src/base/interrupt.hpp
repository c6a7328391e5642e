// Lets the owner of a thread end the library's waits on it, as Python does for Ctrl-C.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

namespace warpwire::detail {

/// A wait wakes at least this often, and asks whether to go on.
inline constexpr std::chrono::milliseconds kInterruptPeriod{20};

/// While it lives, long waits on this thread call `wanted` now and then, with no lock held. Host waits throw once it
/// has said yes. Kernels do not, so `wanted` must first release them with `ErrorState::interrupt`. It must not throw.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> wanted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  bool poll();

 private:
  std::function<bool()> wanted_;
  InterruptScope* outer_;
  std::optional<std::chrono::steady_clock::time_point> next_question_;
  bool interrupted_ = false;
};

bool can_be_interrupted();
/// Polls this thread's scope, if it has one.
bool interrupted();
void throw_if_interrupted();

}  // namespace warpwire::detail
