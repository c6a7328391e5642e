// The suite's kernels for channels. kernels.cpp includes it.
#pragma once

#include "backend/program.hpp"
#include "support/kernel_arguments.hpp"
#include "warpwire/device/channel.hpp"

namespace warpwire::test {
inline namespace WW_TARGET {

/// `callers` make the channel's calls, and `all` is the group of the same threads.
template <class Callers, class All>
WW_DEVICE bool take_step(Callers callers, All all, const Arguments& a, const Step& step, Ticket& ticket) {
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const Channel channel = comm.channel(step.peer, a.path, step.queue);
  const PostOptions options{{step.remote_slot}, {step.local_slot}, step.deferred};
  // Lanes each take a part of the range.
  const std::size_t parts = all.size() / callers.size();
  const std::size_t part = all.rank() / callers.size();
  const auto share = [&](std::size_t offset, std::size_t bytes) {
    return window.slice(offset + bytes * part / parts, bytes * (part + 1) / parts - bytes * part / parts);
  };
  const Slice to = share(step.to, step.bytes);
  const Slice from = share(step.from, step.bytes + step.value);
  switch (step.action) {
    case Action::put:
      return channel.put(callers, to, from, options);
    case Action::get:
      return channel.get(callers, to, from, options);
    case Action::put_value4:
      return channel.put_value(callers, window.slice(step.to, step.bytes), static_cast<std::uint32_t>(step.value),
                               options);
    case Action::put_value8:
      return channel.put_value(callers, window.slice(step.to, step.bytes), step.value, options);
    case Action::signal:
      return channel.signal(callers, {step.remote_slot}, step.value);
    case Action::commit:
      return channel.commit(callers);
    case Action::flush:
      return channel.flush(callers);
    case Action::flush_peer:
      return comm.flush(callers, step.peer);
    case Action::take_ticket:
      ticket = channel.flush_async(callers);
      return ticket.valid;
    case Action::wait_ticket:
      return channel.wait(callers, ticket);
    case Action::wait_signal:
      return comm.wait_signal(all, step.peer, {step.remote_slot}, step.value * parts);
    case Action::keep:
    case Action::scribble:
      for (std::size_t i = all.rank(); i < step.bytes; i += all.size()) {
        window.local()[step.to + i] = step.action == Action::keep ? window.local()[step.from + i] : std::byte{};
      }
      return true;
  }
  return false;
}

template <class Callers, class All>
WW_DEVICE void take_steps(Callers callers, All all, const Arguments& a) {
  Ticket ticket{};
  WW_NO_UNROLL
  for (int i = 0; i < a.rounds; ++i) {
    const Step step = static_cast<const Step*>(a.from)[i];
    // The calls must order what they promise by themselves. Only lanes, which act apart, get a sync.
    const bool ok = take_step(callers, all, a, step, ticket);
    if (std::is_same_v<Callers, Lanes> ? !all.all(ok) : !ok) return;
  }
}

/// Each group sends `rounds` words of its own from the window's first half to its second, and signals each. If
/// `value` is not 0, threads take turns among so many ranks from `peer` on, and among the queues.
template <class Callers>
WW_DEVICE void flood_from(Callers callers, const Arguments& a) {
  const DeviceWindow window(a.window);
  const DeviceComm comm(a.comm);
  const Block block;
  const std::size_t thread = block.index() * block.size() + block.rank();
  const auto turn = static_cast<int>(a.value == 0 ? 0 : thread);
  const auto peers = static_cast<int>(a.value == 0 ? 1 : a.value);
  const Channel channel = comm.channel((a.peer + turn % peers) % comm.size(), a.path, turn / peers % kQueues);
  for (int round = 0; round < a.rounds; ++round) {
    const std::size_t at = (thread * a.rounds + round) * sizeof(std::uint64_t);
    channel.put(callers, window.slice(a.bytes + at, 8), window.slice(at, 8), Signal{a.slot});
  }
  channel.flush(callers);
}

}  // namespace WW_TARGET
}  // namespace warpwire::test

/// The first group of the kind takes the `rounds` steps at `from`.
WW_PROGRAM_KERNEL void channel_steps(warpwire::test::Arguments a) {
  using namespace warpwire;
  if (a.group == test::GroupKind::block) {
    test::take_steps(Block{}, Block{}, a);
  } else if (a.group == test::GroupKind::thread) {
    if (Block{}.rank() == 0) test::take_steps(Thread{}, Thread{}, a);
  } else if (Warp{}.index() == 0) {
    a.group == test::GroupKind::warp ? test::take_steps(Warp{}, Warp{}, a) : test::take_steps(Lanes{}, Warp{}, a);
  }
}

WW_PROGRAM_KERNEL void channel_flood(warpwire::test::Arguments a) {
  using namespace warpwire;
  a.group == test::GroupKind::lanes ? test::flood_from(Lanes{}, a) : test::flood_from(Thread{}, a);
}

/// Block 0 puts `bytes` to the window's second half and flushes. All other threads hold their places until it has.
WW_PROGRAM_KERNEL void channel_amid_a_crowd(warpwire::test::Arguments a) {
  using namespace warpwire;
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  if (Block{}.index() == 0) {
    const Channel channel = comm.channel(a.peer, a.path);
    const auto put_quarters = [&](std::size_t first, std::size_t count, PostOptions options) {
      const Slice from = window.slice(first * a.bytes / 4, count * a.bytes / 4);
      channel.put(Block{}, window.slice(a.bytes + from.offset, from.bytes), from, options);
    };
    // A batch that cannot be merged, then a lone copy.
    put_quarters(1, 1, {.deferred = true});
    put_quarters(0, 1, {.deferred = true});
    channel.flush(Block{});
    put_quarters(2, 2, {.local_signal = {a.slot}});
    channel.flush(Block{});
  }
  comm.wait_signal(Block{}, comm.rank(), {a.slot}, a.value);
}

/// Reports the count of a signal.
WW_PROGRAM_KERNEL void read_count(warpwire::test::Arguments a) {
  if (warpwire::Block{}.rank() == 0) *a.report = warpwire::DeviceComm(a.comm).read_signal(a.peer, {a.slot});
}
