#include "proxy/proxy.hpp"

#include <pthread.h>

#include "comm/comm_state.hpp"

namespace warpwire::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// By how long the ring has been empty: the thread yields between looks, deferred posts start by themselves, and it
// takes naps that grow until it sleeps.
constexpr auto kYieldAfter = 50us;
constexpr auto kSettleAfter = 200us;
constexpr auto kNapAfter = 2ms;
constexpr auto kLongestNap = 8ms;
constexpr int kNapsPerPause = 32;

// So that a busy ring does not hold back what has been read from it.
constexpr int kMostInTurn = 256;

}  // namespace

/// After a failure the ring is still emptied, so that no kernel waits for room, but nothing more is copied or
/// signalled.
template <class Step>
void Proxy::or_fail(const Step& step) {
  try {
    step();
  } catch (const Error&) {
    comm_.errors().keep_from_proxy();
    engines_.drop_batches();
    failed_ = true;
  }
}

void Proxy::wake_if_posted() noexcept {
  if (!ring_.peek()) return;
  const std::lock_guard lock(mutex_);
  if (stopping_) return;
  try {
    if (!thread_.joinable()) thread_ = std::thread(&Proxy::run, this);
  } catch (const std::system_error&) {
    // The next call tries again, and a kernel that waits meanwhile has its deadline.
    return;
  }
  woken_.notify_one();
}

bool Proxy::idle() noexcept {
  // In this order, as the thread becomes busy before it pops.
  if (!ring_.peek()) return !busy_;
  wake_if_posted();
  return false;
}

void Proxy::stop() noexcept {
  std::thread thread;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    thread = std::move(thread_);
  }
  woken_.notify_one();
  if (thread.joinable()) thread.join();
}

bool Proxy::drain() {
  int count = 0;
  for (; count < kMostInTurn; ++count) {
    const auto request = ring_.peek();
    if (!request) break;
    busy_ = true;
    ring_.pop();
    if (!failed_) or_fail([&] { engines_.add(*request, ring_.position()); });
  }
  if (count != 0) or_fail([&] { engines_.submit(false); });
  return count != 0;
}

void Proxy::run() {
  pthread_setname_np(pthread_self(), "warpwire proxy");
  // CPU kernels may need this core.
  const Clock::duration yield_after = comm_.backend().device().warp_size == 1 ? 0us : kYieldAfter;
  auto last_post = Clock::now();
  while (!stopping_) {
    if (drain()) {
      last_post = Clock::now();
      continue;
    }
    const Clock::duration pause = Clock::now() - last_post;
    if (busy_ && pause > kSettleAfter) {
      or_fail([&] { engines_.submit(true); });
      busy_ = !engines_.done();
    }
    if (pause < yield_after) continue;
    if (pause < kNapAfter) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      if (stopping_) return;
      // The control thread looks at the ring about as often as the longest nap would.
      const Clock::duration nap = pause / kNapsPerPause;
      nap > kLongestNap && !busy_ ? woken_.wait(lock)
                                  : void(woken_.wait_for(lock, std::min<Clock::duration>(nap, kLongestNap)));
    }
  }
}

}  // namespace warpwire::detail
