// How a rank's kernels, proxy and connections learn of a change in who takes part.
#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "comm/window_memory.hpp"

namespace warpwire::detail {
namespace {

/// The end of the control window, from its teams on.
std::vector<std::int32_t> tables_of(const Membership& membership, const std::vector<int>& active) {
  const std::size_t size = membership.members.size();
  std::vector<std::int32_t> words;
  const auto append = [&](std::vector<int> ranks) {
    ranks.resize(size);
    words.insert(words.end(), ranks.begin(), ranks.end());
  };
  for (const std::vector<int>& team : membership.teams) append(team);
  std::vector<int> by_node;
  std::vector<int> indices(size, -1);
  std::vector<int> starts{0};
  for (const std::vector<int>& node : membership.nodes) {
    for (const int rank : node) {
      if (!std::ranges::binary_search(active, rank)) continue;
      indices[rank] = static_cast<int>(by_node.size()) - starts.back();
      by_node.push_back(rank);
    }
    starts.push_back(static_cast<int>(by_node.size()));
  }
  append(by_node);
  for (std::size_t rank = 0; rank < size; ++rank)
    words.insert(words.end(), {membership.seats[rank].node, indices[rank]});
  words.insert(words.end(), starts.begin(), starts.end());
  return words;
}

}  // namespace

void CommState::show_standing(const Standing& standing) {
  std::vector<int> active = standing.active(membership_);
  if (!std::ranges::binary_search(active, rank())) active = {rank()};
  Vitals vitals{.failed = 0,
                .spoilt_by = 0,
                .inactive_ranks = size() - static_cast<int>(active.size()),
                .first_active = 0,
                .generation = ++standings_shown_,
                .rank = rank(),
                .neighbour_count = 0,
                .neighbours = {}};
  for (const int peer : active) {
    if (peer < Vitals::kFirstRanks) vitals.first_active |= 1U << peer;
    if (peer != rank() && membership_.share_node(peer, rank()))
      vitals.neighbours[vitals.neighbour_count++] = &reinterpret_cast<Vitals*>(control_->slot_of(peer))->spoilt_by;
  }
  const std::vector<std::int32_t> tables = tables_of(membership_, active);
  const ControlLayout layout{static_cast<std::size_t>(size())};
  backend_->upload(control_->local(), std::as_bytes(std::span(&vitals, 1)));
  backend_->upload(control_->local() + layout.member(0, 0), std::as_bytes(std::span(tables)));
}

void CommState::take_standing(Standing standing) {
  standing_ = std::move(standing);
  active_ranks_ = standing_.active(membership_);
  // An inactive rank works alone, and does not hear of later exclusions.
  errors_->watch(std::ranges::binary_search(active_ranks_, rank()) ? active_ranks_ : std::vector<int>());
}

void CommState::require_joined(std::string_view operation) const {
  if (succession_)
    throw InvalidArgument(fmt::format("{}: rank {} is new, and has yet to join by recover().", operation, rank()));
}

void CommState::stop_proxy() {
  proxy_->stop();
  const double timeout = setup_.options.timeout;
  if (!Deadline(timeout).await([&] { return proxy_->engines_are_done() && engine_rings_->idle(); }))
    throw Error(fmt::format("recover on rank {}: its copy engines did not finish within {} s.", rank(), timeout));
}

// The old one has totals, connections and registered memory that no longer hold.
void CommState::replace_proxy() {
  auto other = std::make_unique<Proxy>(*this, errors_->status(), setup_.ring_depth);
  const Mesh::Pause pause = mesh_->pause();
  {
    const auto hold = reclaimer_->hold();
    errors_->clear_page(pause);
    proxy_.swap(other);
  }
  for (const auto& [memory, bounds] : windows_.live()) memory->exposures = network().exposures();
  mesh_->observe(pause, {errors_.get(), proxy_.get()});
}

void CommState::open_proxy() {
  proxy_->open(handle_.engine_rings == nullptr);
  for (const auto& [memory, bounds] : windows_.live()) network().expose_early(*memory);
}

void CommState::begin_generation(Standing standing) {
  take_standing(std::move(standing));
  succession_.reset();
  const Mesh::Pause pause = mesh_->pause();
  errors_->clear(pause);
  mesh_->begin_generation(pause, mesh_->generation() + 1, {standing_.lost.begin(), standing_.lost.end()});
}

}  // namespace warpwire::detail
