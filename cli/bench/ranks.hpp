// Small things that the benchmark's ranks do with a communicator.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "comm/comm_state.hpp"

namespace warpwire::bench {

inline detail::Backend& backend_of(const Communicator& comm) { return detail::state_of(comm)->backend(); }

/// Every rank's value, through the host.
template <class T>
std::vector<T> all_gather(Communicator& comm, const T& value) {
  const auto frames = detail::state_of(comm)->agree("the benchmark", "", [&] {
    return detail::Contribution{std::string(reinterpret_cast<const char*>(&value), sizeof value)};
  });
  std::vector<T> values(frames.size());
  for (std::size_t rank = 0; rank < frames.size(); ++rank)
    std::memcpy(&values[rank], frames[rank].bytes.data(), sizeof(T));
  return values;
}

inline bool on_all_ranks(Communicator& comm, bool right) {
  return std::ranges::count(all_gather<char>(comm, right ? 1 : 0), 0) == 0;
}

inline bool share_device(const Communicator& comm, int a, int b) {
  const auto& members = detail::state_of(comm)->membership().members;
  return members[a].host == members[b].host && members[a].device == members[b].device;
}

template <class T>
View upload(Communicator& comm, const std::vector<T>& values) {
  View view = comm.allocate_local(values.size() * sizeof(T));
  comm.copy(view.data(), values.data(), view.nbytes());
  return view;
}

template <class T>
std::vector<T> download(Communicator& comm, const void* data, std::size_t count) {
  std::vector<T> values(count);
  comm.copy(values.data(), data, count * sizeof(T));
  return values;
}

}  // namespace warpwire::bench
