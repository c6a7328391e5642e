// The fortified longjmp refuses a jump to another stack.
#undef _FORTIFY_SOURCE

#include "fiber/scheduler.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace warpwire::fiber {
namespace {

constexpr std::size_t kStackBytes = 64 << 10;

// swapcontext would make a system call each time, for the signal mask.
void switch_stack(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

struct Meeting {
  int arrived = 0;
  std::uint64_t round = 0;
  // A lane may arrive at the next round while others still read this one.
  std::array<std::array<std::uint32_t, 256>, 2> values{};
};

struct Lane {
  std::jmp_buf context{};
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  const Meeting* waits_at = nullptr;
  std::uint64_t waits_in_round = 0;
  bool done = false;
};

struct Scheduler {
  std::jmp_buf home{};
  std::vector<std::unique_ptr<Lane>> lanes;
  std::vector<Meeting> warps;
  Meeting block;
  const std::function<void()>* body = nullptr;
  int lane_count = 0;
  int warp_size = 0;
  int running = 0;
  bool progressed = false;
  bool may_rest = false;
  std::minstd_rand random{1};

  void suspend() { switch_stack(lanes[running]->context, home); }

  const std::uint32_t* meet(Meeting& meeting, int members, int place, std::uint32_t value) {
    progressed = true;
    std::uint32_t* values = meeting.values[meeting.round % 2].data();
    values[place] = value;
    lanes[running]->waits_at = &meeting;
    lanes[running]->waits_in_round = meeting.round;
    if (++meeting.arrived == members) {
      meeting.arrived = 0;
      ++meeting.round;
    }
    suspend();
    return values;
  }
};

thread_local Scheduler scheduler;

// A lane lives as long as its thread, and runs its part of each block.
void run_lane() {
  while (true) {
    scheduler.suspend();
    (*scheduler.body)();
    scheduler.lanes[scheduler.running]->done = true;
  }
}

void add_lane() {
  scheduler.running = static_cast<int>(scheduler.lanes.size());
  const Lane& lane = *scheduler.lanes.emplace_back(std::make_unique<Lane>());
  ucontext_t entry{};
  getcontext(&entry);
  entry.uc_stack = {lane.stack.get(), 0, kStackBytes};
  makecontext(&entry, run_lane, 0);
  if (_setjmp(scheduler.home) == 0) setcontext(&entry);
}

}  // namespace

void run_block(int warps, int warp_size, const std::function<void()>& body) {
  Scheduler& s = scheduler;
  s.body = &body;
  s.warp_size = warp_size;
  s.lane_count = warps * warp_size;
  s.warps.assign(warps, {});
  while (std::ssize(s.lanes) < s.lane_count) add_lane();
  std::vector<int> alive(s.lane_count);
  std::iota(alive.begin(), alive.end(), 0);
  for (const int index : alive) {
    s.lanes[index]->done = false;
    s.lanes[index]->waits_at = nullptr;
  }

  while (!alive.empty()) {
    std::shuffle(alive.begin(), alive.end(), s.random);
    // One warp at a time sits out, so that warps drift apart as they do on a GPU.
    const auto resting_warp = static_cast<int>(s.random() % (2 * static_cast<std::size_t>(warps)));
    s.may_rest = !std::exchange(s.progressed, false);
    bool any_runnable = false;
    for (const int index : alive) {
      Lane& lane = *s.lanes[index];
      if (lane.waits_at != nullptr && lane.waits_at->round == lane.waits_in_round) continue;
      any_runnable = true;
      if (index / warp_size == resting_warp) continue;
      s.running = index;
      switch_stack(s.home, lane.context);
    }
    if (!any_runnable) {
      std::fprintf(stderr, "%zu lanes wait at syncs that the others never reach.\n", alive.size());
      std::abort();
    }
    std::erase_if(alive, [&](int index) { return s.lanes[index]->done; });
  }
}

int lane_in_block() { return scheduler.running; }

const std::uint32_t* exchange_in_warp(std::uint32_t value) {
  Scheduler& s = scheduler;
  return s.meet(s.warps[s.running / s.warp_size], s.warp_size, s.running % s.warp_size, value);
}

bool vote_in_block(bool value) {
  Scheduler& s = scheduler;
  const std::uint32_t* votes = s.meet(s.block, s.lane_count, s.running, value ? 1 : 0);
  return std::count(votes, votes + s.lane_count, 0U) == 0;
}

bool yield_from_poll() {
  scheduler.suspend();
  return std::exchange(scheduler.may_rest, false);
}

}  // namespace warpwire::fiber
