// Who the ranks are, and the teams that follow from that.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "warpwire/detail/handles.hpp"

namespace warpwire::detail {

struct Member {
  std::string host;
  std::string node;
  std::string process;
  std::string backend;
  std::string device;  ///< Its hardware identity.
  std::string unit_pool;
  int max_concurrent_streams;

  bool competes_with(const Member& other) const {
    return host == other.host && device == other.device && unit_pool == other.unit_pool;
  }
};

/// How many ranks use this rank's SMs or cores. A communicator made by `split` counts those of its parent.
struct Crowding {
  int on_device = 1;
  int in_process = 1;  ///< Of those, the threads of this process.
};

struct Membership {
  /// Throws, with the same result on every rank, if these members cannot work together.
  static Membership of(std::vector<Member> members, int rank);

  const std::vector<int>& team(Team which) const { return teams[static_cast<int>(which)]; }
  int index_in(Team which, int rank) const;

  std::vector<Member> members;
  std::array<std::vector<int>, kTeams> teams;
  Crowding crowding;
};

}  // namespace warpwire::detail
