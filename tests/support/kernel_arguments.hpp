#pragma once

#include "warpwire/detail/handles.hpp"

namespace warpwire::test {

enum class GroupKind { thread, warp, block };

/// The one parameter of every test kernel. Each says which fields it reads.
struct Arguments {
  detail::CommHandle comm{};
  detail::WindowHandle window{};
  GroupKind group = GroupKind::block;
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
