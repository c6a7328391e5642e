#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>

#include "base/system.hpp"

namespace warpwire::detail {

class Backend;

/// A thread that polls for work that cannot announce itself. It starts when it is first woken, spins for a while after
/// each piece of work, takes naps that grow, and at last sleeps.
class PollingThread {
 public:
  using Clock = std::chrono::steady_clock;

  class Work {
   public:
    struct Rest {
      bool busy;       ///< Whether it has to look again soon by itself.
      int descriptor;  ///< Ends the rest when it is readable, or is -1.
    };

    virtual ~Work() = default;
    /// True if there was something to do.
    virtual bool step() noexcept = 0;
    /// Nothing if there is more to do already.
    virtual std::optional<Rest> prepare_to_rest() noexcept = 0;
  };

  PollingThread(Work& work, Backend& backend);
  PollingThread(const PollingThread&) = delete;
  PollingThread& operator=(const PollingThread&) = delete;
  ~PollingThread() { stop(); }

  // Any other thread may call these.
  void wake() noexcept;
  void stop() noexcept;

 private:
  void run();
  void rest(Clock::duration pause);

  Work& work_;
  Backend& backend_;
  Descriptor bell_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> awake_ = false;
  std::atomic<bool> called_ = false;
  std::mutex mutex_;  // Guards `thread_`.
  std::thread thread_;
};

}  // namespace warpwire::detail
