// Handles in device memory, for the kernels of other compilers, and where those find each field.
#include <nanobind/stl/map.h>

#include <cstring>

#include "comm/window_memory.hpp"
#include "rank.hpp"

namespace warpwire::python {
namespace {

using detail::CommHandle;
using detail::ControlLayout;
using detail::FaultKind;
using detail::FaultRecord;
using detail::HostStatus;
using detail::RingEntry;
using detail::Seat;
using detail::Verb;
using detail::Vitals;
using detail::WindowHandle;

/// A Row for each rank follows it. The C interface reads only the handle.
struct CommCopy {
  struct Row {
    Address control;  ///< That rank's control window, or 0 if it is out of reach.
    /// For each team, slot 0 of the barrier's words that this rank stores at, and polls for, the member that has this
    /// place. They spare a barrier a chain of loads. The world's are those of the local team, as it is relayed.
    Address tell[detail::kTeams], hear[detail::kTeams];
  };

  CommHandle handle;
  Address own_arrivals[detail::kTeams];
  std::uint64_t posted, done, member, by_node, seat, node_start;  ///< Where ControlLayout's tables start.
  std::uint64_t clock;                                            ///< For a block to agree on the time.
};

/// `owner` is what the copy points to.
template <class Head, class Row>
Memory copy_to_device(Rank& rank, const Head& head, const std::vector<Row>& rows, std::shared_ptr<const void> owner) {
  std::vector<std::byte> bytes(sizeof head + rows.size() * sizeof(Row));
  std::memcpy(bytes.data(), &head, sizeof head);
  std::memcpy(bytes.data() + sizeof head, rows.data(), rows.size() * sizeof(Row));
  const auto copy = rank.run([&](Communicator& comm) {
    detail::CommState& state = *detail::state_of(comm);
    auto piece = state.allocate_small("handle", bytes.size());
    state.backend().upload(piece.get(), bytes);
    return piece;
  });
  return {std::make_shared<std::pair<decltype(copy), decltype(owner)>>(copy, std::move(owner)), copy.get()};
}

Memory comm_on_device(Rank& rank) {
  const detail::CommState& comm = *rank.state();
  const ControlLayout at{static_cast<std::size_t>(comm.size())};
  const auto control = [&](int peer, std::size_t offset) {
    const Address start = address_of(comm.control().slot_of(peer));
    return start != 0 ? start + offset : 0;
  };
  CommCopy head{.handle = comm.handle(),
                .own_arrivals = {},
                .posted = at.posted(0, 0),
                .done = at.done(0, 0),
                .member = at.member(0, 0),
                .by_node = at.by_node(0),
                .seat = at.seat(0),
                .node_start = at.node_start(0),
                .clock = 0};
  std::vector<CommCopy::Row> rows(comm.size());
  for (int peer = 0; peer < comm.size(); ++peer) rows[peer].control = control(peer, 0);
  for (int team = 0; team < detail::kTeams; ++team) {
    head.own_arrivals[team] = control(comm.rank(), at.barrier(team, 0, comm.rank()));
    const auto& members = comm.membership().team(static_cast<Team>(team) == Team::rail ? Team::rail : Team::local);
    for (std::size_t place = 0; place < members.size(); ++place) {
      rows[place].tell[team] = control(members[place], at.barrier(team, 0, comm.rank()));
      rows[place].hear[team] = control(comm.rank(), at.barrier(team, 0, members[place]));
    }
  }
  return copy_to_device(rank, head, rows, comm.errors().page());
}

/// Each rank's address follows the handle, or 0 for one that is out of reach.
Memory window_on_device(Rank& rank, const Window& window) {
  const auto& memory = detail::state_of(window).memory;
  std::vector<Address> parts(memory->handle.ranks);
  for (int peer = 0; peer < memory->handle.ranks; ++peer) parts[peer] = address_of(memory->address_of(peer));
  return copy_to_device(rank, memory->handle, parts, memory);
}

#define WW_AT(name, type, field) {name, static_cast<std::int64_t>(offsetof(type, field))}
#define WW_IS(name, value) {name, static_cast<std::int64_t>(value)}

/// The one source of all offsets and constants in warpwire.triton.
std::map<std::string, std::int64_t> device_layout() {
  return {
      WW_AT("window.own", WindowHandle, own),
      WW_AT("window.nbytes", WindowHandle, nbytes),
      WW_AT("window.rank", WindowHandle, rank),
      WW_AT("window.ranks", WindowHandle, ranks),
      WW_AT("window.id", WindowHandle, id),
      WW_AT("window.communicator", WindowHandle, communicator),
      WW_IS("window.addresses", sizeof(WindowHandle)),

      WW_AT("comm.control", CommCopy, handle.control.own),
      WW_AT("comm.rank", CommCopy, handle.control.rank),
      WW_AT("comm.control_id", CommCopy, handle.control.id),
      WW_AT("comm.number", CommCopy, handle.control.communicator),
      WW_AT("comm.status", CommCopy, handle.status),
      WW_AT("comm.vitals", CommCopy, handle.vitals),
      WW_AT("comm.timeout_ns", CommCopy, handle.timeout_ns),
      WW_AT("comm.team_sizes", CommCopy, handle.team_sizes),
      WW_AT("comm.team_indices", CommCopy, handle.team_indices),
      WW_AT("comm.ring_depth", CommCopy, handle.ring_depth),
      WW_AT("comm.nodes", CommCopy, handle.spread.nodes),
      WW_AT("comm.engine_rings", CommCopy, handle.engine_rings),
      WW_AT("comm.posted", CommCopy, posted),
      WW_AT("comm.done", CommCopy, done),
      WW_AT("comm.own_arrivals", CommCopy, own_arrivals),
      WW_AT("comm.member", CommCopy, member),
      WW_AT("comm.by_node", CommCopy, by_node),
      WW_AT("comm.seat", CommCopy, seat),
      WW_AT("comm.node_start", CommCopy, node_start),
      WW_AT("comm.clock", CommCopy, clock),
      WW_IS("comm.rows", sizeof(CommCopy)),
      WW_AT("row.control", CommCopy::Row, control),
      WW_AT("row.tell", CommCopy::Row, tell),
      WW_AT("row.hear", CommCopy::Row, hear),
      WW_IS("row.bytes", sizeof(CommCopy::Row)),

      WW_AT("vitals.failed", Vitals, failed),
      WW_AT("vitals.neighbour_count", Vitals, neighbour_count),
      WW_AT("vitals.neighbours", Vitals, neighbours),
      WW_AT("vitals.inactive_ranks", Vitals, inactive_ranks),
      WW_AT("seat.node", Seat, node),
      WW_AT("seat.index", Seat, index),
      WW_IS("seat.bytes", sizeof(Seat)),

      WW_IS("control.ring_head", ControlLayout::kRingHead),
      WW_IS("control.ring_consumed", ControlLayout::kRingConsumed),
      WW_IS("control.signals", ControlLayout::kSignals),
      WW_IS("signal.added", ControlLayout::kAdded),
      WW_IS("signal.on_host", ControlLayout::kOnHost),
      WW_IS("signal.words", ControlLayout::kSignalWords),

      WW_AT("status.abort", HostStatus, abort),
      WW_AT("status.gone", HostStatus, gone),
      WW_AT("status.awaited", HostStatus, awaited),
      WW_AT("status.fault", HostStatus, fault),
      WW_AT("status.consumed", HostStatus, ring.consumed),
      WW_AT("status.entries", HostStatus, ring.entries),
      WW_AT("status.network_done", HostStatus, network.done),

      WW_AT("fault.kind", FaultRecord, kind),
      WW_AT("fault.call", FaultRecord, call),
      WW_AT("fault.peer", FaultRecord, peer),
      WW_AT("fault.values", FaultRecord, values),
      WW_AT("fault.operation", FaultRecord, operation),
      WW_AT("fault.message", FaultRecord, message),
      WW_IS("fault.operation_bytes", sizeof(FaultRecord::operation)),
      WW_IS("fault.message_bytes", sizeof(FaultRecord::message)),
      WW_IS("fault.value_count", detail::kFaultValues),
      WW_IS("kind.timeout", FaultKind::timeout),
      WW_IS("kind.peer_gone", FaultKind::peer_gone),
      WW_IS("kind.aborted", FaultKind::aborted),
      WW_IS("kind.invalid_argument", FaultKind::invalid_argument),
      WW_IS("kind.unsupported", FaultKind::unsupported),

      WW_IS("entry.bytes", sizeof(RingEntry)),
      WW_IS("entry.lap", RingEntry::kLapBit),
      WW_IS("entry.deferred", RingEntry::kDeferredAt),
      WW_IS("entry.queue", RingEntry::kQueueAt),
      WW_IS("entry.peer", RingEntry::kPeerAt),
      WW_IS("entry.remote_slot", RingEntry::kRemoteSlotAt),
      WW_IS("entry.window", RingEntry::kOffsetBits),
      WW_IS("verb.signal", Verb::signal),
      WW_IS("verb.put", Verb::put),
      WW_IS("verb.get", Verb::get),
      WW_IS("verb.put_value", Verb::put_value),
      WW_IS("verb.commit", Verb::commit),

      WW_IS("team.world", Team::world),
      WW_IS("team.local", Team::local),
      WW_IS("team.rail", Team::rail),
      WW_IS("signal_slots", kSignalSlots),
      WW_IS("barrier_slots", kBarrierSlots),
      WW_IS("queues", kQueues),
      WW_IS("proxy_queues", detail::kProxyQueues),
  };
}

#undef WW_AT
#undef WW_IS

}  // namespace

void bind_device_handles(nb::module_& module) {
  module.def("device_layout", device_layout);
  module.def("comm_on_device", comm_on_device);
  module.def("window_on_device", window_on_device);
}

}  // namespace warpwire::python
