#include "amd/engine_rig.hpp"

#include "bootstrap/environment.hpp"

namespace warpwire::test {

EngineRig::EngineRig(Communicator& comm, std::size_t half_bytes, int seed)
    : kernels(comm), window(comm.allocate(2 * half_bytes)), comm_(comm), half_(half_bytes), seed_(seed) {
  upload(comm, window.view().data(), data_of(comm.rank()));
  comm.barrier();
}

Step EngineRig::put(int peer, std::size_t offset, std::size_t bytes, int slot) const {
  return {
      .action = Action::put, .peer = peer, .remote_slot = slot, .to = half_ + offset, .from = offset, .bytes = bytes};
}

void EngineRig::post(const std::vector<Step>& steps) {
  const View script = on_device(comm_, steps);
  kernels.run("channel_steps", {.window = window.handle(),
                                .group = GroupKind::thread,
                                .path = Path::copy_engine,
                                .rounds = static_cast<int>(steps.size()),
                                .from = script.data()});
}

std::uint64_t EngineRig::signals_from(int source, int slot) {
  kernels.run("read_count", {.peer = source, .slot = slot});
  return kernels.report();
}

void expect_all_to_all(Communicator& comm) {
  constexpr std::size_t kPieceBytes = 1001;
  const auto piece = [](int rank, int ring) { return kPieceBytes * (detail::kRingsPerLink * rank + ring); };
  const std::size_t half = piece(comm.size(), 0);
  EngineRig rig(comm, half);
  std::vector<Step> script;
  Bytes expected(half);
  for (int peer = 0; peer < comm.size(); ++peer) {
    for (int ring = 0; ring < detail::kRingsPerLink; ++ring) {
      script.push_back({.action = Action::put,
                        .peer = peer,
                        .queue = ring,
                        .remote_slot = 0,
                        .to = half + piece(comm.rank(), ring),
                        .from = piece(peer, ring),
                        .bytes = kPieceBytes});
      std::copy_n(&rig.data_of(peer)[piece(comm.rank(), ring)], kPieceBytes, &expected[piece(peer, ring)]);
    }
  }
  rig.post(script);
  for (int peer = 0; peer < comm.size(); ++peer) comm.wait_signal(peer, 0, detail::kRingsPerLink);
  EXPECT_TRUE(same(rig.inbox(), expected));
  comm.barrier();
}

Communicator connect_process() {
  const detail::JobPlace place = detail::place_from_environment();
  return connect(place.invitation, place.rank, place.size);
}

}  // namespace warpwire::test
