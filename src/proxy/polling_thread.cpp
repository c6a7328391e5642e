#include "proxy/polling_thread.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <array>

#include "backend/backend.hpp"

namespace warpwire::detail {
namespace {

using namespace std::chrono_literals;

// By how long there has been no work.
constexpr auto kYieldAfter = 50us;
constexpr auto kNapAfter = 2ms;
constexpr auto kLongestNap = 8ms;
constexpr int kNapsPerPause = 32;

}  // namespace

PollingThread::PollingThread(Work& work, Backend& backend)
    : work_(work), backend_(backend), bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_) throw_system_error("eventfd");
}

void PollingThread::wake() noexcept {
  // Either this sees the thread about to rest, or the thread sees the call.
  called_ = true;
  if (awake_) return;
  const std::lock_guard lock(mutex_);
  if (stopping_) return;
  try {
    if (!thread_.joinable()) thread_ = std::thread(&PollingThread::run, this);
  } catch (const std::system_error&) {
    // The next call tries again, and a kernel that waits meanwhile has its deadline.
    return;
  }
  eventfd_write(bell_.get(), 1);
}

void PollingThread::stop() noexcept {
  std::thread thread;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    thread = std::move(thread_);
  }
  eventfd_write(bell_.get(), 1);
  if (thread.joinable()) thread.join();
}

void PollingThread::run() {
  pthread_setname_np(pthread_self(), "warpwire proxy");
  backend_.prepare_thread();
  awake_ = true;
  // CPU kernels may need this core.
  const Clock::duration yield_after = backend_.device().warp_size == 1 ? 0us : kYieldAfter;
  auto last_work = Clock::now();
  while (!stopping_) {
    if (work_.step()) {
      last_work = Clock::now();
    } else if (const Clock::duration pause = Clock::now() - last_work; pause >= kNapAfter) {
      rest(pause);
    } else if (pause >= yield_after) {
      std::this_thread::yield();
    }
  }
}

void PollingThread::rest(Clock::duration pause) {
  awake_ = false;
  if (const auto rest = called_.exchange(false) ? std::nullopt : work_.prepare_to_rest()) {
    const std::chrono::nanoseconds nap = pause / kNapsPerPause;
    const timespec limit{0, std::min<std::chrono::nanoseconds>(nap, kLongestNap).count()};
    std::array<pollfd, 2> watched{{{bell_.get(), POLLIN, 0}, {rest->descriptor, POLLIN, 0}}};
    // The control thread looks at the ring about as often as the longest nap would.
    ppoll(watched.data(), watched.size(), nap > kLongestNap && !rest->busy ? nullptr : &limit, nullptr);
    eventfd_t ignored = 0;
    if (watched[0].revents != 0) eventfd_read(bell_.get(), &ignored);
  }
  awake_ = true;
}

}  // namespace warpwire::detail
