#include "base/interrupt.hpp"

#include <utility>

#include "warpwire/error.hpp"

namespace warpwire::detail {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> wanted)
    : wanted_(std::move(wanted)), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool InterruptScope::poll() {
  const auto now = std::chrono::steady_clock::now();
  if (interrupted_ || (next_question_ && now < *next_question_)) return interrupted_;
  // A question can take milliseconds, so a short wait asks none.
  if (next_question_) {
    // The answer may run any code, whose own waits are none of this scope's.
    innermost = nullptr;
    interrupted_ = wanted_();
    innermost = this;
  }
  next_question_ = now + kInterruptPeriod;
  return interrupted_;
}

bool can_be_interrupted() { return innermost != nullptr; }

bool interrupted() { return innermost != nullptr && innermost->poll(); }

void throw_if_interrupted() {
  if (interrupted()) throw Error("The call was interrupted.");
}

}  // namespace warpwire::detail
