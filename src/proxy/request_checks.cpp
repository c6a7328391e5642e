#include "proxy/request_checks.hpp"

#include <fmt/format.h>

namespace warpwire::detail {

void check_fields(const CommState& comm, const Request& request) {
  const auto is_slot = [](int slot) { return slot == kNoSlot || (slot >= 0 && slot < kSignalSlots); };
  const bool is_word = request.bytes == 4 || request.bytes == 8;
  if (request.verb <= Verb::commit && request.peer < comm.size() && request.queue < kProxyQueues &&
      (request.queue >= kQueues || comm.membership().share_node(request.peer, comm.rank())) &&
      is_slot(request.remote_slot) && is_slot(request.local_slot) && (request.verb != Verb::put_value || is_word)) {
    return;
  }
  throw InvalidArgument(fmt::format("Rank {}'s proxy got a damaged request: verb {}, peer {}, queue {}, {} bytes.",
                                    comm.rank(), static_cast<int>(request.verb), request.peer, request.queue,
                                    request.bytes));
}

std::shared_ptr<const WindowMemory> window_holding(CommState& comm, WindowPlace place, std::uint64_t bytes) {
  auto memory = comm.windows().with_id(place.window);
  if (!memory) throw InvalidArgument(fmt::format("A kernel on rank {} used a window that is closed.", comm.rank()));
  const std::uint64_t nbytes = memory->handle.nbytes;
  if (place.offset > nbytes || bytes > nbytes - place.offset) {
    throw InvalidArgument(fmt::format("Rank {}'s proxy: {} bytes at offset {} do not lie in a window of {}.",
                                      comm.rank(), bytes, place.offset, nbytes));
  }
  return memory;
}

}  // namespace warpwire::detail
