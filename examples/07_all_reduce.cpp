// An all-reduce of your own, fused with a ReLU. All ranks add in the same order, so they get the same bits.
//
//   warpwire run -n 4 -- 07_all_reduce
#include <cstdio>
#include <vector>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr int kBlocks = 2;
constexpr int kPerBlock = 500;
constexpr int kCount = kBlocks * kPerBlock;

WW_KERNEL void sum_and_relu(ww::DeviceComm comm, ww::DeviceWindow input, float* output) {
  const ww::Block block;
  // Each block meets its namesakes on a slot of its own: first to read their inputs, then to let them go.
  if (!comm.barrier(block, ww::Team::local, block.index())) return;
  ww::for_each(block, kPerBlock, [&](int in_block) {
    const int i = block.index() * kPerBlock + in_block;
    float sum = 0;
    for (int index = 0; index < comm.size(ww::Team::local); ++index) {
      sum += input.peer<float>(comm.member(ww::Team::local, index))[i];
    }
    output[i] = sum > 0 ? sum : 0;
  });
  comm.barrier(block, ww::Team::local, block.index());
}

float input_of(int rank, int i) { return static_cast<float>((i + rank) % 7 - 3); }

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher launch(comm, sum_and_relu);
  const ww::Window input = comm.allocate(kCount * sizeof(float));
  const ww::View output = comm.allocate_local(input.nbytes());
  std::vector<float> values(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = input_of(comm.rank(), i);
  comm.copy(input.view().data(), values.data(), input.nbytes());

  launch({.blocks = kBlocks, .warps = 4}, comm.handle(), input.handle(), output.data<float>());

  comm.copy(values.data(), output.data(), output.nbytes());
  bool right = true;
  for (int i = 0; i < kCount; ++i) {
    float sum = 0;
    for (const int rank : comm.local_ranks()) sum += input_of(rank, i);
    right = right && values[i] == (sum > 0 ? sum : 0);
  }
  std::printf("rank %d on %s: %s\n", comm.rank(), comm.backend().c_str(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
