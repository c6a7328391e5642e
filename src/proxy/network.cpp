#include "proxy/network.hpp"

#include <fmt/format.h>

#include "base/log.hpp"
#include "comm/window_memory.hpp"
#include "net/ucx_library.hpp"

namespace warpwire::detail {
namespace {

// Of the timeout. A link knows which peer is silent, so it gives up before a kernel that waits for it does.
constexpr double kShareOfTimeout = 0.8;

}  // namespace

Network::Network(CommState& comm, NetworkProgress& progress, PollingThread& first)
    : comm_(comm),
      progress_(progress),
      patience_(kShareOfTimeout * comm.setup().options.timeout),
      peers_(comm.size()),
      exposures_(std::make_shared<Exposures>([this](int peer, std::uint64_t window) {
        if (peer != comm_.rank()) tell(peer, {Note::Kind::release, window});
        send(peer, NetworkShare::Freed{peer, window});
      })),
      first_thread_(first) {
  shares_.emplace_back(comm);
  while (std::ssize(shares_) < comm.setup().options.network.proxy_threads.value_or(1))
    other_threads_.emplace_back(shares_.emplace_back(comm), comm.backend());
}

void Network::open_if_wanted() {
  const NetworkOptions& options = comm_.setup().options.network;
  if (options.connections == Connections::none) return;
  const bool spans = comm_.membership().spans_nodes();
  if (!options.devices.empty()) choose_own_cards();
  const bool named = options.connections == Connections::all || (spans && options.connections);
  if (!named && !(spans && (comm_.setup().open_transport || ucx::is_installed()))) return;
  start();
  region_of(comm_.control());
}

void Network::expose_early(const WindowMemory& window) {
  if (!is_open_ || window.handle.nbytes == 0) return;
  try {
    region_of(window);
  } catch (const Error& error) {
    log_info(fmt::format("A window can be used only within its node: {}", error.what()));
  }
}

std::vector<Card> Network::choose_own_cards() const {
  const NetworkOptions& options = comm_.setup().options.network;
  const std::vector<Member>& members = comm_.membership().members;
  CardRequest request{options.devices, options.interface, true, {}, 0};
  for (int peer = 0; peer < comm_.size(); ++peer) {
    if (peer == comm_.rank()) request.index = static_cast<int>(request.gpus.size());
    if (members[peer].host == members[comm_.rank()].host) request.gpus.push_back(members[peer].pci_address);
  }
  request.stays_on_host = request.gpus.size() == members.size();
  if (request.interface.empty())
    request.interface = request.stays_on_host ? "lo" : comm_.mesh().contact(comm_.rank()).on_network.interface();
  return choose_cards(list_cards(), request);
}

void Network::open() {
  if (is_open_) return;
  if (comm_.backend().device().backend != "cpu" && !comm_.membership().spans_nodes()) {
    throw Unsupported(
        R"(On a GPU, the network path within one node needs a communicator that was created with connections="all". )"
        "UCX cannot start later, as that waits for the kernels that are waiting for it.");
  }
  start();
}

void Network::start() {
  const std::lock_guard lock(opening_);
  if (is_open_) return;
  const CommSetup& setup = comm_.setup();
  const TransportChoice choice{choose_own_cards(),
                               comm_.backend().device().backend,
                               setup.options.network.service_level,
                               setup.options.network.traffic_class,
                               2 * comm_.handle().spread.inlets(),
                               comm_.control().local() + ControlLayout::kScratch,
                               [&backend = comm_.backend()] { return backend.open_host_copier(); }};
  transport_ = setup.open_transport ? setup.open_transport(choice) : open_ucx(choice);
  std::vector<std::unique_ptr<Worker>> workers(shares_.size());
  for (auto& worker : workers) worker = transport_->create_worker();
  for (const Card& card : choice.cards) cards_ += (cards_.empty() ? "" : "+") + card.name;
  medium_ =
      choice.cards.front().rdma ? "an RDMA card" : fmt::format("TCP over {} of its interfaces", choice.cards.size());
  for (std::size_t share = 0; share < shares_.size(); ++share) shares_[share].give(std::move(workers[share]));
  is_open_ = true;
}

bool Network::may_reach(int peer) const {
  const Membership& membership = comm_.membership();
  const Connections connections = comm_.setup().options.network.connections.value_or(Connections::all);
  if (connections == Connections::all || connections == Connections::none) return connections == Connections::all;
  const auto has_partner = [&](int rank, int other) {
    return membership.partner_of(rank, membership.seats[other].node) == other;
  };
  return !membership.share_node(peer, comm_.rank()) &&
         (connections == Connections::nodes || has_partner(comm_.rank(), peer) || has_partner(peer, comm_.rank()));
}

void Network::require(std::string_view operation, int peer) {
  if (may_reach(peer)) return open();
  throw Unsupported(fmt::format(
      R"({} needs the network from rank {} to rank {}, but the communicator was created with connections="{}".)",
      operation, comm_.rank(), peer,
      connections_name(comm_.setup().options.network.connections.value_or(Connections::all))));
}

void Network::require_rails(std::string_view operation) {
  // Connections take in all of these or none.
  const Membership& membership = comm_.membership();
  require(operation, membership.partner_of(comm_.rank(), membership.seats[comm_.rank()].node == 0 ? 1 : 0));
}

void Network::close() noexcept {
  for (PollingThread& thread : other_threads_) thread.stop();
  for (NetworkShare& share : shares_) share.close();
  exposures_->close();
  transport_.reset();
}

// The peers of a rail, and those of a node, both fall to different threads.
std::size_t Network::share_of(int peer) const {
  const Seat seat = comm_.membership().seats[peer];
  return static_cast<std::size_t>(seat.node + seat.index) % shares_.size();
}

void Network::wake(std::size_t share) { share == 0 ? first_thread_.wake() : other_threads_[share - 1].wake(); }

void Network::send(int peer, NetworkShare::Message message) {
  shares_[share_of(peer)].send(std::move(message));
  wake(share_of(peer));
}

void Network::add(const Request& request, std::uint64_t end) {
  ++pending_;
  send(request.peer, NetworkShare::Posted{request, end});
}

void Network::hear(int peer, std::string_view bytes) {
  try {
    Note note = Note::decode(bytes);
    if (note.kind == Note::Kind::release) return exposures_->take_back(note.window, peer);
    send(peer, NetworkShare::Heard{peer, std::move(note)});
  } catch (const Error&) {
    comm_.errors().keep_from_proxy();
  }
}

void Network::peer_gone(int peer) {
  peers_[peer].gone = true;
  exposures_->take_back({}, peer);
}

std::shared_ptr<const Region> Network::region_of(const WindowMemory& window) {
  open();
  return exposures_->region_of(window, *transport_);
}

void Network::ask(int peer, std::uint64_t window) {
  exposures_->borrow(window, peer);
  tell(peer, {Note::Kind::ask, window});
}

void Network::tell(int peer, const Note& note) {
  peer == comm_.rank() ? hear(peer, note.encode()) : comm_.mesh().send_note(peer, note.encode());
}

void Network::count(int peer, std::size_t bytes) {
  peers_[peer].transfers.fetch_add(1, std::memory_order_relaxed);
  peers_[peer].bytes.fetch_add(bytes, std::memory_order_relaxed);
}

void Network::report(int peer, const Completions& done) {
  // Release: pairs with the acquire of a kernel's wait. The signals come first, so a flush covers them.
  for (const auto& [slot, amount] : done.local_signals)
    std::atomic_ref(progress_.local_signals[slot]).fetch_add(amount, std::memory_order_release);
  for (const auto& [queue, end] : done.ends)
    std::atomic_ref(progress_.done[peer][queue - kQueues]).store(end, std::memory_order_release);
  pending_ -= done.requests;
}

}  // namespace warpwire::detail
