// A whole expert-parallel layer: dispatch, an expert kernel, combine. Expert e multiplies its tokens by e + 1.
//
//   warpwire run -n 4 -- 03_moe_layer
#include <cstdio>
#include <vector>
#include <warpwire/device.hpp>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

constexpr int kExperts = 16;
constexpr int kTopK = 2;
constexpr int kHidden = 64;
constexpr int kTokens = 10;

// The row count stays on the device, so nothing here makes the host wait.
WW_KERNEL void run_experts(const int* count, const float* tokens, const int* ids, const float* weights, float* output) {
  const ww::Block block;
  for (int row = block.index(); row < *count; row += block.count()) {
    // A row comes once, however many of its experts are here. The slots of other ranks' experts hold -1.
    float factor = 0;
    for (int slot = row * kTopK; slot < (row + 1) * kTopK; ++slot) {
      if (ids[slot] >= 0) factor += weights[slot] * static_cast<float>(ids[slot] + 1);
    }
    ww::for_each(block, kHidden, [&](int i) { output[row * kHidden + i] = factor * tokens[row * kHidden + i]; });
  }
}

template <class T>
ww::View upload(ww::Communicator& comm, const std::vector<T>& values) {
  ww::View view = comm.allocate_local(values.size() * sizeof(T));
  comm.copy(view.data(), values.data(), view.nbytes());
  return view;
}

int main() try {
  ww::Communicator comm = ww::Communicator::from_env({.backend = ww::kTargetBackend});
  const ww::Launcher experts(comm, run_experts);
  ww::MoeExchange moe(
      comm,
      {.num_experts = kExperts, .top_k = kTopK, .hidden = kHidden, .max_tokens = kTokens, .dtype = ww::Dtype::f32});

  std::vector<float> x;
  std::vector<int> ids;
  std::vector<float> weights;
  std::vector<float> expected;
  for (int token = 0; token < kTokens; ++token) {
    const int first = (comm.rank() + token) % kExperts;
    const int second = (first + 1 + token) % kExperts;
    ids.insert(ids.end(), {first, second});
    weights.insert(weights.end(), {0.75F, 0.25F});
    for (int i = 0; i < kHidden; ++i) {
      x.push_back(static_cast<float>(token + i));
      expected.push_back(x.back() * static_cast<float>(0.75 * (first + 1) + 0.25 * (second + 1)));
    }
  }
  const ww::View device_x = upload(comm, x);
  const ww::View device_ids = upload(comm, ids);
  const ww::View device_weights = upload(comm, weights);
  const ww::View device_out = comm.allocate_local(device_x.nbytes());

  const ww::Dispatched got =
      moe.dispatch({device_x.data(), kTokens}, device_ids.data<int>(), {.weights = device_weights.data<float>()});
  // Results written into `got.output` are not copied again.
  experts({.blocks = 2, .warps = 2}, got.count, static_cast<const float*>(got.tokens),
          static_cast<const int*>(got.expert_ids.data), got.weights, static_cast<float*>(got.output));
  moe.combine({got.output, moe.capacity()}, got, device_out.data());

  std::vector<float> out(x.size());
  comm.copy(out.data(), device_out.data(), device_out.nbytes());
  std::printf("rank %d on %s: the layer's output is %s\n", comm.rank(), comm.backend().c_str(),
              out == expected ? "right" : "WRONG");
  return out == expected ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
