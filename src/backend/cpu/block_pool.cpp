#include "backend/cpu/block_pool.hpp"

#include <algorithm>

#include "base/interrupt.hpp"

namespace warpwire::detail {

BlockPool::~BlockPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  job_posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void BlockPool::grow(int threads) {
  for (auto thread = static_cast<int>(workers_.size()) + 1; thread < std::min(threads, kMaxThreads); ++thread) {
    workers_.emplace_back(&BlockPool::work, this, thread, job_);
  }
}

void BlockPool::run(int blocks, const std::function<void(int)>& body) {
  if (blocks == 1) return body(0);
  grow(blocks);
  {
    const std::lock_guard lock(mutex_);
    ++job_;
    body_ = &body;
    blocks_ = blocks;
    busy_workers_ = std::min(blocks, kMaxThreads) - 1;
  }
  job_posted_.notify_all();
  run_share(0);
  std::unique_lock lock(mutex_);
  while (!job_done_.wait_for(lock, kInterruptPeriod, [&] { return busy_workers_ == 0; })) {
    lock.unlock();
    // An interruption releases the blocks, which end by themselves.
    interrupted();
    lock.lock();
  }
}

void BlockPool::run_share(int thread) const {
  for (std::int64_t block = thread; block < blocks_; block += kMaxThreads) (*body_)(static_cast<int>(block));
}

void BlockPool::work(int thread, std::uint64_t last_job) {
  std::unique_lock lock(mutex_);
  while (true) {
    job_posted_.wait(lock, [&] { return stopping_ || (job_ != last_job && thread < blocks_); });
    if (stopping_) return;
    last_job = job_;
    lock.unlock();
    run_share(thread);
    lock.lock();
    if (--busy_workers_ == 0) job_done_.notify_one();
  }
}

}  // namespace warpwire::detail
