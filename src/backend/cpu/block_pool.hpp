#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace warpwire::detail {

/// Runs a kernel's blocks at the same time, as they may wait for each other. The caller runs block 0.
class BlockPool {
 public:
  /// Past this many, blocks take turns.
  static constexpr int kMaxThreads = 256;

  BlockPool() = default;
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;
  ~BlockPool();

  void run(int blocks, const std::function<void(int block)>& body);

 private:
  void grow(int threads);
  void work(int thread, std::uint64_t last_job);
  void run_share(int thread) const;

  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable job_done_;
  std::uint64_t job_ = 0;
  const std::function<void(int)>* body_ = nullptr;
  int blocks_ = 0;
  int busy_workers_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace warpwire::detail
