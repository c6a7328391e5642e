// The suite's kernels, compiled for every target.
#include "backend/program.hpp"
#include "support/channel_kernels.hpp"
#include "support/kernel_arguments.hpp"
#include "warpwire/device/comm.hpp"
#include "warpwire/device/groups.hpp"
#include "warpwire/device/rows.hpp"

using namespace warpwire;
using test::Arguments;

namespace {

/// Runs `body` in the first group of the kind in each block.
template <class Body>
WW_DEVICE void in_group(test::GroupKind kind, Body body) {
  if (kind == test::GroupKind::block) {
    body(Block{});
  } else if (kind == test::GroupKind::warp) {
    if (Warp{}.index() == 0) body(Warp{});
  } else if (Block{}.rank() == 0) {
    body(Thread{});
  }
}

template <class Body>
WW_DEVICE void for_each_byte(std::size_t bytes, Body body) {
  const Block block;
  const auto threads = static_cast<std::size_t>(block.size()) * block.count();
  for (std::size_t i = block.index() * block.size() + block.rank(); i < bytes; i += threads) body(i);
}

WW_DEVICE void add_to_report(const Arguments& a, std::uint64_t amount) {
  if (amount != 0) target::add_release<Scope::device>(a.report, amount);
}

WW_DEVICE void spin(std::uint64_t ns) {
  for (const std::uint64_t start = now_ns(); now_ns() - start < ns;) target::back_off(200);
}

WW_DEVICE std::uint32_t stamp(int rank, int round, int index) { return rank * 1000003 + round * 1009 + index + 1; }

}  // namespace

/// Takes `value` nanoseconds.
WW_PROGRAM_KERNEL void delay(Arguments a) {
  if (Block{}.rank() == 0) spin(a.value);
}

WW_PROGRAM_KERNEL void fill(Arguments a) {
  for_each_byte(a.bytes,
                [&](std::size_t i) { static_cast<std::uint8_t*>(a.to)[i] = static_cast<std::uint8_t>(a.value); });
}

WW_PROGRAM_KERNEL void copy(Arguments a) {
  for_each_byte(a.bytes, [&](std::size_t i) { static_cast<char*>(a.to)[i] = static_cast<const char*>(a.from)[i]; });
}

/// Adds the number of bytes that differ to the report.
WW_PROGRAM_KERNEL void compare(Arguments a) {
  std::uint64_t different = 0;
  for_each_byte(
      a.bytes, [&](std::size_t i) { different += static_cast<char*>(a.to)[i] != static_cast<const char*>(a.from)[i]; });
  add_to_report(a, different);
}

/// Each warp copies `bytes` of its own with a bulk mover.
WW_PROGRAM_KERNEL void bulk_copy(Arguments a) {
  const std::size_t start = Warp{}.index() * a.bytes;
  std::byte* to = static_cast<std::byte*>(a.to) + start;
  RowMover<RowPath::bulk> mover(a.staging_bytes);
  mover.begin();
  mover.copy(static_cast<const std::byte*>(a.from) + start, &to, 1, a.bytes);
  mover.finish();
}

/// Writes `bytes` from `from` to offset `value` of a peer's window.
WW_PROGRAM_KERNEL void put(Arguments a) {
  char* to = DeviceWindow(a.window).peer<char>(a.peer, a.value);
  for_each_byte(a.bytes, [&](std::size_t i) { to[i] = static_cast<const char*>(a.from)[i]; });
}

/// Each round, writes words to the next rank and signals, then checks what the previous one wrote. Reports wrong words.
WW_PROGRAM_KERNEL void signal_ring(Arguments a) {
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const auto words = static_cast<int>(window.nbytes() / 4);
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const Signal written{0};
  const Signal read{kSignalSlots - 1};
  in_group(a.group, [&](auto group) {
    for (int round = 0; round < a.rounds; ++round) {
      if (!comm.wait_signal(group, next, read, std::uint64_t{3} * round)) return;
      for (int i = group.rank(); i < words; i += group.size())
        window.peer<std::uint32_t>(next)[i] = stamp(comm.rank(), round, i);
      comm.signal(group, next, written);
      if (!comm.wait_signal(group, previous, written, round + 1)) return;
      for (int i = words - 1 - group.rank(); i >= 0; i -= group.size()) {
        add_to_report(a, window.local<std::uint32_t>()[i] != stamp(previous, round, i));
      }
      comm.signal(group, previous, read, 3);
    }
    add_to_report(a, comm.read_signal(previous, written) != static_cast<std::uint64_t>(a.rounds));
  });
}

/// Each block, on a barrier slot of its own, writes a word each round and reads its team's. Reports wrong words.
WW_PROGRAM_KERNEL void barrier_rounds(Arguments a) {
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const int slot = Block{}.index();
  in_group(a.group, [&](auto group) {
    for (int round = 0; round < a.rounds; ++round) {
      if (group.rank() == group.size() - 1) window.local<std::uint32_t>()[slot] = stamp(comm.rank(), round, slot);
      if (!comm.barrier(group, a.team, slot)) return;
      for (int i = group.rank(); i < comm.size(a.team); i += group.size()) {
        const int peer = comm.member(a.team, i);
        add_to_report(a, window.peer<std::uint32_t>(peer)[slot] != stamp(peer, round, slot));
      }
      if (!comm.wait(group, comm.arrive(group, a.team, slot))) return;
    }
  });
}

/// The same with no load or store between ranks: each puts its stamp to all members.
WW_PROGRAM_KERNEL void barrier_rounds_by_channel(Arguments a) {
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const int slot = Block{}.index();
  const auto place_of = [&](int rank) { return sizeof(std::uint32_t) * (slot * comm.size() + rank); };
  in_group(a.group, [&](auto group) {
    for (int round = 0; round < a.rounds; ++round) {
      for (int i = 0; i < comm.size(a.team); ++i) {
        const Channel channel = comm.channel(comm.member(a.team, i), Path::automatic, 1);
        channel.put_value(group, window.slice(place_of(comm.rank()), 4), stamp(comm.rank(), round, slot));
      }
      for (int i = 0; i < comm.size(a.team); ++i) comm.flush(group, comm.member(a.team, i));
      if (!comm.barrier(group, a.team, slot)) return;
      for (int i = group.rank(); i < comm.size(a.team); i += group.size()) {
        const int peer = comm.member(a.team, i);
        add_to_report(a, *window.local<std::uint32_t>(place_of(peer)) != stamp(peer, round, slot));
      }
      if (!comm.wait(group, comm.arrive(group, a.team, slot))) return;
    }
  });
}

/// Rank 0 puts `bytes` with a signal, and rank 1 reports each round in which the signal came before their last word.
WW_PROGRAM_KERNEL void race_the_signal(Arguments a) {
  constexpr std::size_t kPiece = 32 << 10;
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const Thread thread;
  const Channel channel = comm.channel(1 - comm.rank(), Path::network);
  auto* last = window.local<std::uint64_t>(a.bytes - 8);
  for (std::uint64_t round = 1; Block{}.rank() == 0 && round <= static_cast<std::uint64_t>(a.rounds); ++round) {
    if (comm.rank() == 0) {
      *last = round;
      // Two links take transfers in turn, so nearly all bytes go on one, and the signal on the other.
      for (std::size_t at = 0; at < a.bytes; at += kPiece) {
        channel.put(thread, window.slice(at, 8), window.slice(at, 8));
        channel.put(thread, window.slice(at + 8, kPiece - 8), window.slice(at + 8, kPiece - 8));
      }
      channel.signal(thread, {0});
      if (!channel.flush(thread) || !comm.wait_signal(thread, 1, {0}, round)) return;
    } else {
      if (!comm.wait_signal(thread, 0, {0}, round)) return;
      add_to_report(a, target::load_relaxed<Scope::system>(last) != round);
      comm.signal(thread, 0, {0});
    }
  }
}

/// Posts `value` as an epoch to the peer's mailbox at the window's start, behind a put of `bytes` to its second half,
/// and waits for the same from the peer. Reports the message.
WW_PROGRAM_KERNEL void post_behind_a_put(Arguments a) {
  const DeviceComm comm(a.comm);
  const DeviceWindow window(a.window);
  const Channel channel = comm.channel(a.peer, a.path);
  channel.put(Block{}, window.slice(8 + a.bytes, a.bytes), window.slice(8, a.bytes));
  channel.post(Block{}, window.slice(0, 8), a.value, 100 + comm.rank());
  if (Block{}.rank() == 0) *a.report = comm.wait_post(*window.local<Mailbox>(), a.peer, a.value, {"test"}).message;
}

WW_PROGRAM_KERNEL void barrier_once(Arguments a) { DeviceComm(a.comm).barrier(Block{}, a.team, a.slot); }

WW_PROGRAM_KERNEL void signal_once(Arguments a) { DeviceComm(a.comm).signal(Block{}, a.peer, Signal{a.slot}, a.value); }

/// Reports each thread whose wait returned false.
WW_PROGRAM_KERNEL void wait_once(Arguments a) {
  in_group(a.group, [&](auto group) {
    add_to_report(a, !DeviceComm(a.comm).wait_signal(group, a.peer, Signal{a.slot}, a.value));
  });
}

/// Posts epoch `value` to the first mailbox of its own window, then waits for epoch `bytes`. Reports the post.
WW_PROGRAM_KERNEL void post_and_wait(Arguments a) {
  if (Block{}.rank() != 0) return;
  Mailbox& mailbox = *DeviceWindow(a.window).local<Mailbox>();
  mailbox.post(a.value, 77);
  const Post post = DeviceComm(a.comm).wait_post(mailbox, 0, a.bytes, {"test", 5});
  *a.report = post.arrived ? post.message * 10 + (post.overtaken ? 1 : 0) : 0;
}

/// Reports the team's size, this rank's place, the members, and for each whether the window reaches it.
WW_PROGRAM_KERNEL void describe_team(Arguments a) {
  const DeviceComm comm(a.comm);
  if (Block{}.rank() != 0) return;
  std::uint64_t* next = a.report;
  *next++ = comm.size(a.team);
  *next++ = comm.index(a.team);
  for (int i = 0; i < comm.size(a.team); ++i) {
    *next++ = comm.member(a.team, i);
    *next++ = DeviceWindow(a.window).reaches(comm.member(a.team, i));
  }
}

/// Reports each wrong answer of the groups' own calls. `to` is a zeroed counter, then a word for each block.
WW_PROGRAM_KERNEL void group_calls(Arguments a) {
  const Warp warp;
  const Block block;
  const int lane = warp.rank();
  const Warp::Tally tally = warp.tally(lane % 3 == 0);
  std::uint64_t wrong = (tally.before != (lane + 2) / 3) + (tally.total != (kWarpSize + 2) / 3);
  wrong += warp.running_sum(lane + 1) != static_cast<std::uint32_t>((lane + 1) * (lane + 2) / 2);
  wrong += warp.shuffle(lane * 7, kWarpSize - 1 - lane) != static_cast<std::uint32_t>((kWarpSize - 1 - lane) * 7);
  wrong += !warp.all(true);
  wrong += warp.all(lane != kWarpSize - 1);
  wrong += !block.all(true);
  wrong += block.all(block.rank() != block.size() - 1);
  wrong += warp.index() * kWarpSize + lane != block.rank() || warp.count() * warp.size() != block.size();
  auto* words = static_cast<std::uint64_t*>(a.to);
  if (block.rank() == block.size() - 1) words[1 + block.index()] = a.value;
  if (const auto departure = block.depart(words, block.index() != 3); departure.last) {
    wrong += departure.all_ok != (block.count() <= 3);
    for (int i = 0; i < block.count(); ++i) wrong += words[1 + i] != a.value;
    if (block.rank() == 0) target::add_release<Scope::device>(a.report + 1, std::uint64_t{1});
  }
  add_to_report(a, wrong);
}

WW_PROGRAM(WW_ENTRY(delay), WW_ENTRY(fill), WW_ENTRY(copy), WW_ENTRY(bulk_copy), WW_ENTRY(compare), WW_ENTRY(put),
           WW_ENTRY(signal_ring), WW_ENTRY(barrier_rounds), WW_ENTRY(barrier_rounds_by_channel),
           WW_ENTRY(race_the_signal), WW_ENTRY(post_behind_a_put), WW_ENTRY(barrier_once), WW_ENTRY(signal_once),
           WW_ENTRY(wait_once), WW_ENTRY(post_and_wait), WW_ENTRY(describe_team), WW_ENTRY(group_calls),
           WW_ENTRY(channel_steps), WW_ENTRY(channel_flood), WW_ENTRY(channel_amid_a_crowd), WW_ENTRY(read_count))
