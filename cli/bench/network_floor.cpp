#include "bench/network_floor.hpp"

#include "base/arithmetic.hpp"
#include "bench_program.hpp"

namespace warpwire::bench {

NetworkFloor::NetworkFloor(Communicator& comm, const Config& config, const std::vector<const Round*>& rounds)
    : comm_(comm),
      first_(*rounds.front()),
      out_bytes_(config.token_bytes() + config.shape.scale_bytes),
      back_bytes_(config.result_bytes()),
      box_bytes_(detail::round_up(first_.tokens(0) * std::max(out_bytes_, back_bytes_), kLineBytes)),
      kernel_(load_required(backend_of(comm), detail::bench_program(), "put_all")),
      window_(comm.allocate(box_bytes_ * (1 + comm.handle().spread.inlets() + comm.handle().spread.nodes))) {
  for (const Round* round : rounds) puts_.push_back(upload(comm, puts_of(comm.rank(), *round)));
}

std::vector<FloorPut> NetworkFloor::puts_of(int rank, const Round& round) const {
  const detail::Membership& membership = detail::state_of(comm_)->membership();
  const detail::Spread spread = comm_.handle().spread;
  const auto [node, index] = membership.seats[rank];
  std::vector<FloorPut> puts;
  for (int peer = 0; peer < comm_.size(); ++peer) {
    const int their_node = membership.seats[peer].node;
    const std::vector<int>& there = membership.nodes[their_node];
    if (their_node != node && membership.partner_of(rank, their_node) == peer) {
      const std::size_t inlet = node * spread.inlets_per_node + index / std::ssize(there);
      puts.push_back({peer, box_bytes_ * (1 + inlet), out_bytes_ * round.tokens_for(rank, there)});
    }
    if (their_node != node && membership.partner_of(peer, node) == rank) {
      puts.push_back({peer, box_bytes_ * (1 + spread.inlets() + node),
                      back_bytes_ * round.tokens_for(peer, membership.nodes[node])});
    }
  }
  return puts;
}

Trial NetworkFloor::round_trip() const {
  return {[this](int pass) {
    const View& puts = puts_[pass % puts_.size()];
    backend_of(comm_).launch_with(kernel_, {1, 1},
                                  NetworkFloorArguments{comm_.handle(), window_.handle(), puts.data<FloorPut>(),
                                                        static_cast<int>(puts.nbytes() / sizeof(FloorPut))},
                                  comm_.stream());
  }};
}

void NetworkFloor::verify(Patterns& patterns) {
  std::byte* base = window_.view().data();
  patterns.fill_span(base, box_bytes_, Pattern::bytes, scramble(comm_.rank()));
  comm_.barrier();
  round_trip().queue(0);
  comm_.barrier();
  for (int source = 0; source < comm_.size(); ++source) {
    for (const auto [peer, to, bytes] : puts_of(source, first_)) {
      if (peer == comm_.rank()) patterns.check_span(base + to, bytes, Pattern::bytes, {scramble(source)});
    }
  }
  comm_.barrier();
}

}  // namespace warpwire::bench
