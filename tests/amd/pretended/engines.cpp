#include "amd/pretended/engines.hpp"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <thread>

#include "amd/pretended/link.hpp"
#include "amd/pretended/machine.hpp"
#include "amd/pretended/violation.hpp"
#include "base/system.hpp"

namespace warpwire::pretended {
namespace {

/// A producer must start from the pointers that it finds. These soon pass both the ring's end and 32 bits.
constexpr std::uint64_t kFirstPosition = (std::uint64_t{1} << 32) - 1004;

struct ServedQueue {
  const void* ring;
  SdmaQueue queue;
  Link link;
};

struct Engines {
  Engines() { std::thread(&Engines::run, this).detach(); }

  void run() {
    constexpr int kKeenRounds = 16;
    std::unique_lock lock(mutex);
    for (int idle_rounds = 0;; ++idle_rounds) {
      if (serve_all()) idle_rounds = 0;
      if (running_kernels == 0) changed.wait(lock);
      lock.unlock();
      idle_rounds < kKeenRounds ? std::this_thread::yield()
                                : std::this_thread::sleep_for(std::chrono::microseconds(50));
      lock.lock();
    }
  }

  bool serve_all() {
    bool any = false;
    for (auto& [ring, queue, link] : queues) {
      try {
        queue.look();
        require(running_kernels != 0 || queue.pointers_agree(), "a kernel moved the write pointer and did not ring");
        any |= holds == 0 && queue.serve(link);
      } catch (const Violation& violation) {
        fail_the_run(fmt::format("a queue on engine {} of GPU {}", link.place().engine, link.place().gpu), violation);
      }
    }
    return any;
  }

  void change(int& count, int by) {
    const std::lock_guard lock(mutex);
    count += by;
    changed.notify_one();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::list<ServedQueue> queues;
  int running_kernels = 0;
  int holds = 0;
};

Engines& engines() { return detail::immortal<Engines>(); }

}  // namespace

QueuePointers& add_queue(QueuePlace place, std::span<std::uint32_t> ring) {
  const Dialect dialect = machine().arch == "gfx1250" ? Dialect::gfx1250 : Dialect::gfx9;
  const std::lock_guard lock(engines().mutex);
  engines().queues.push_back({ring.data(), {dialect, ring, kFirstPosition}, Link(place)});
  return engines().queues.back().queue.pointers();
}

void remove_queue(const QueuePointers* pointers) {
  const std::lock_guard lock(engines().mutex);
  const auto removed = engines().queues.remove_if([&](ServedQueue& it) { return &it.queue.pointers() == pointers; });
  require(removed == 1, "there is no such queue");
}

bool is_ring_of_a_queue(const void* memory) {
  const std::lock_guard lock(engines().mutex);
  return std::ranges::count(engines().queues, memory, &ServedQueue::ring) != 0;
}

std::vector<QueueReport> report_queues() {
  const std::lock_guard lock(engines().mutex);
  std::vector<QueueReport> reports;
  for (const auto& [ring, queue, link] : engines().queues)
    reports.push_back({link.place(), link.peer(), queue.counts(), queue.waiting_bytes()});
  return reports;
}

PacketCounts packets_served() {
  PacketCounts total;
  for (const QueueReport& report : report_queues()) {
    total.nops += report.packets.nops;
    total.copies += report.packets.copies;
    total.fences += report.packets.fences;
    total.atomics += report.packets.atomics;
    total.laps += report.packets.laps;
  }
  return total;
}

HeldEngines::HeldEngines() { engines().change(engines().holds, 1); }
HeldEngines::~HeldEngines() { engines().change(engines().holds, -1); }

RunningKernel::RunningKernel() { engines().change(engines().running_kernels, 1); }
RunningKernel::~RunningKernel() { engines().change(engines().running_kernels, -1); }

}  // namespace warpwire::pretended
