// Posts on the copy-engine path, for tests on the pretended machine.
#pragma once

#include "amd/gfx_target.hpp"
#include "amd/pretended/engines.hpp"
#include "support/device.hpp"

namespace warpwire::test {

/// A window of two halves: random bytes of its rank, and room for what arrives.
class EngineRig {
 public:
  EngineRig(Communicator& comm, std::size_t half_bytes, int seed = 0);

  Bytes data_of(int rank) const { return random_bytes(half_, 100 * seed_ + rank); }
  Bytes inbox() { return download<std::uint8_t>(comm_, window.view().data() + half_, half_); }
  /// To the same place in the peer's inbox.
  Step put(int peer, std::size_t offset, std::size_t bytes, int slot = detail::kNoSlot) const;
  /// It does not wait for the engine.
  void post(const std::vector<Step>& steps);
  std::uint64_t signals_from(int source, int slot);

  Kernels kernels;
  Window window;

 private:
  Communicator& comm_;
  std::size_t half_;
  int seed_;
};

/// Each rank sends to each, itself too, on both rings of their link. Every byte is checked.
void expect_all_to_all(Communicator& comm);

/// This process's rank among those of `in_processes`.
Communicator connect_process();

/// For a suite whose parameter is an architecture.
inline std::string name_of_arch(const ::testing::TestParamInfo<const char*>& info) { return info.param; }

}  // namespace warpwire::test
