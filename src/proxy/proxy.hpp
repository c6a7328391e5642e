#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "proxy/engine_path.hpp"
#include "proxy/ring_reader.hpp"

namespace warpwire::detail {

/// The thread that does what a rank's kernels post to the ring. It starts at the first post, and sleeps when idle.
class Proxy {
 public:
  Proxy(CommState& comm, Ring& ring, std::uint32_t depth) : comm_(comm), ring_(ring, depth), engines_(comm) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// A kernel cannot wake a thread, so the control thread and the host's waits do. Any thread may call it.
  void wake_if_posted() noexcept;
  /// Whether all that has been posted is done. Any thread may ask.
  bool idle() noexcept;
  void stop() noexcept;

 private:
  void run();
  bool drain();
  template <class Step>
  void or_fail(const Step& step);

  CommState& comm_;
  RingReader ring_;
  EnginePath engines_;
  bool failed_ = false;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  // Guards `thread_`.
  std::condition_variable woken_;
  std::thread thread_;
};

}  // namespace warpwire::detail
