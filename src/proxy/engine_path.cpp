#include "proxy/engine_path.hpp"

#include <algorithm>

#include "proxy/request_checks.hpp"

namespace warpwire::detail {
namespace {

// Deferred posts do not wait for a commit beyond this many, which bounds the proxy's memory.
constexpr std::size_t kMostInBatch = 4096;

}  // namespace

void EnginePath::open_engines() {
  for (const int rank : comm_.membership().team(Team::local)) {
    const std::string& destination = comm_.membership().members[rank].device;
    if (!engines_.contains(destination)) engines_.emplace(destination, comm_.backend().open_copy_engine(destination));
  }
}

std::byte* EnginePath::address_of(WindowPlace place, std::uint64_t bytes, int rank) const {
  // The reclaimer keeps the memory for as long as the proxy is busy.
  return window_holding(comm_, place, bytes)->address_of(rank) + place.offset;
}

void EnginePath::add(const Request& request, std::uint64_t end) {
  Batch& batch = batches_[{request.peer, request.queue}];
  if (request.verb == Verb::put_value) {
    batch.stores.push_back({address_of(request.remote, request.bytes, request.peer), request.value, request.bytes});
  } else if ((request.verb == Verb::put || request.verb == Verb::get) && request.bytes != 0) {
    std::byte* theirs = address_of(request.remote, request.bytes, request.peer);
    std::byte* mine = address_of(request.local, request.bytes, comm_.rank());
    const Copy copy = request.verb == Verb::put ? Copy{theirs, mine, request.bytes} : Copy{mine, theirs, request.bytes};
    const std::tuple mappings{request.verb, request.remote.window, request.local.window};
    Copy* last = batch.copies.empty() || batch.last_mappings != mappings ? nullptr : &batch.copies.back();
    if (last != nullptr && last->to + last->bytes == copy.to && last->from + last->bytes == copy.from) {
      last->bytes += copy.bytes;
    } else {
      batch.copies.push_back(copy);
    }
    batch.last_mappings = mappings;
  }
  if (request.remote_slot != kNoSlot) {
    batch.remote_signals[request.remote_slot] += request.verb == Verb::signal ? request.value : 1;
  }
  if (request.local_slot != kNoSlot) ++batch.local_signals[request.local_slot];
  batch.end = end;
  batch.committed |= !request.deferred || batch.copies.size() + batch.stores.size() >= kMostInBatch;
}

void EnginePath::submit(bool all) {
  for (auto it = batches_.begin(); it != batches_.end();) {
    if (!all && !it->second.committed) {
      ++it;
      continue;
    }
    start(it->first.first, it->first.second, it->second);
    it = batches_.erase(it);
  }
}

void EnginePath::start(int peer, int queue, Batch& batch) {
  const ControlLayout layout{static_cast<std::size_t>(comm_.size())};
  const Store done{comm_.control().local() + layout.done(peer, queue), batch.end, sizeof batch.end};
  CopyEngine& engine = engine_to(peer);
  CopyEngine& own = batch.local_signals.empty() ? engine : engine_to(comm_.rank());
  std::vector<Store> own_stores;
  add_signals(peer, batch.remote_signals, batch.stores);
  add_signals(comm_.rank(), batch.local_signals, &own == &engine ? batch.stores : own_stores);
  batch.stores.push_back(done);
  engine.submit(batch.copies, batch.stores);
  if (own_stores.empty()) return;
  own.follow(engine);
  own.submit({}, own_stores);
}

void EnginePath::add_signals(int rank, const std::map<int, std::uint64_t>& amounts, std::vector<Store>& stores) {
  const ControlLayout layout{static_cast<std::size_t>(comm_.size())};
  for (const auto& [slot, amount] : amounts) {
    const std::uint64_t total = totals_[{rank, slot}] += amount;
    stores.push_back({comm_.control().address_of(rank) + layout.signal(comm_.rank(), slot, ControlLayout::kStored),
                      total, sizeof total});
  }
}

CopyEngine& EnginePath::engine_to(int rank) { return *engines_.at(comm_.membership().members[rank].device); }

bool EnginePath::done() {
  return batches_.empty() && std::ranges::all_of(engines_, [](const auto& entry) { return entry.second->done(); });
}

}  // namespace warpwire::detail
