#pragma once

#include "warpwire/detail/handles.hpp"
#include "warpwire/path.hpp"

namespace warpwire::test {

enum class GroupKind { thread, warp, block, lanes };

/// A channel's calls, and two plain ones on the rank's own memory: `keep` copies and `scribble` zeroes.
enum class Action {
  put,
  get,
  put_value4,
  put_value8,
  signal,
  commit,
  flush,
  flush_peer,
  take_ticket,
  wait_ticket,
  wait_signal,
  keep,
  scribble
};

struct Step {
  Action action = Action::put;
  int peer = 0;
  int queue = 0;
  int remote_slot = detail::kNoSlot;
  int local_slot = detail::kNoSlot;
  bool deferred = false;
  std::size_t to = 0;
  std::size_t from = 0;
  std::size_t bytes = 0;
  std::uint64_t value = 0;  ///< In a put or a get, how much longer the source is.
};

/// The one parameter of every test kernel. Each says which fields it reads.
struct Arguments {
  detail::CommHandle comm{};
  detail::WindowHandle window{};
  GroupKind group = GroupKind::block;
  Path path = Path::direct;
  Team team = Team::world;
  int peer = 0;
  int slot = 0;
  int rounds = 0;
  std::uint64_t value = 0;
  std::size_t bytes = 0;
  std::size_t staging_bytes = 0;
  const void* from = nullptr;
  void* to = nullptr;
  std::uint64_t* report = nullptr;
};

}  // namespace warpwire::test
