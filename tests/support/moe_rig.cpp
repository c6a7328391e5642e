#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

constexpr std::uint8_t kPoison = 0xee;
constexpr std::size_t kGuardBytes = 64;

}  // namespace

MoeRig::MoeRig(Communicator& communicator, const MoeOptions& shape, Manner how)
    : comm(communicator),
      options(shape),
      manner(how),
      kernels(comm),
      moe(comm, shape),
      result_bytes(Batch(shape, {0}, 0).result_bytes()) {
  const auto tokens = static_cast<std::size_t>(shape.max_tokens);
  const std::vector<std::tuple<std::byte**, std::size_t, std::size_t>> arrays{
      {&x, tokens * Batch(shape, {0}, 0).token_bytes(), how.skew},
      {&scales, tokens * shape.scale_bytes, how.skew},
      {&ids, tokens * shape.top_k * 8, 0},
      {&weights, tokens * shape.top_k * 4, 0},
      {&y, moe.capacity() * result_bytes, how.skew},
      {&out, tokens * result_bytes + kGuardBytes, how.skew}};
  const auto room = [](std::size_t bytes) { return (bytes / 256 + 2) * 256; };
  std::size_t total = 0;
  for (const auto& [pointer, bytes, skew] : arrays) total += room(bytes);
  arrays_ = comm.allocate_local(total);
  std::byte* next = arrays_.data();
  for (const auto& [pointer, bytes, skew] : arrays) *pointer = std::exchange(next, next + room(bytes)) + skew;
  comm.barrier();
}

Dispatched MoeRig::round(const Batch& batch) {
  upload_inputs(batch);
  if (last_) {
    upload(comm, last_->tokens, Bytes(moe.capacity() * batch.token_bytes(), kPoison));
    upload(comm, last_->scales, Bytes(moe.capacity() * options.scale_bytes, kPoison));
  }
  Dispatched got = dispatch(batch.tokens(comm.rank()));
  expect_received(batch, got);
  upload_results(batch, got);
  combine(got);
  expect_sums(batch);
  last_ = got;
  return got;
}

void MoeRig::upload_inputs(const Batch& batch) {
  const int rank = comm.rank();
  upload(comm, x, batch.x(rank));
  upload(comm, scales, batch.scales(rank));
  upload(comm, weights, batch.weights(rank));
  const std::vector<std::int64_t>& wide = batch.ids(rank);
  manner.wide_ids ? upload(comm, ids, wide) : upload(comm, ids, std::vector<std::int32_t>(wide.begin(), wide.end()));
}

Dispatched MoeRig::dispatch(int tokens, OptionalStream stream) {
  // Idle ranks pass null pointers, as engines do.
  const auto unless_idle = [&](std::byte* array) { return tokens > 0 ? array : nullptr; };
  const ExpertIds typed = manner.wide_ids ? ExpertIds(reinterpret_cast<std::int64_t*>(unless_idle(ids)))
                                          : ExpertIds(reinterpret_cast<std::int32_t*>(unless_idle(ids)));
  return moe.dispatch({unless_idle(x), tokens}, typed,
                      {.weights = manner.weights ? reinterpret_cast<float*>(unless_idle(weights)) : nullptr,
                       .scales = options.scale_bytes != 0 ? unless_idle(scales) : nullptr,
                       .stream = stream});
}

void MoeRig::expect_received(const Batch& batch, const Dispatched& got) {
  const Received expected = batch.received(comm.rank());
  const auto holds = [&]<class T>(const void* array, const std::vector<T>& values) {
    return same(download<T>(comm, array, values.size()), values);
  };
  EXPECT_TRUE(holds(got.count, std::vector{expected.count}));
  EXPECT_TRUE(holds(got.tokens, expected.tokens));
  EXPECT_TRUE(holds(got.scales, expected.scales));
  EXPECT_TRUE(holds(got.source, expected.source));
  EXPECT_TRUE(holds(got.expert_counts, expected.expert_counts));
  EXPECT_TRUE(holds(got.expert_offsets, expected.expert_offsets));
  EXPECT_EQ(got.expert_ids.dtype, manner.wide_ids ? Dtype::i64 : Dtype::i32);
  EXPECT_TRUE(manner.wide_ids
                  ? holds(got.expert_ids.data, expected.ids)
                  : holds(got.expert_ids.data, std::vector<std::int32_t>(expected.ids.begin(), expected.ids.end())));
  EXPECT_TRUE(manner.weights ? holds(got.weights, expected.weights)
                             : ::testing::AssertionResult(got.weights == nullptr || batch.tokens(comm.rank()) == 0));
}

void MoeRig::upload_results(const Batch& batch, const Dispatched& got) {
  upload(comm, manner.in_output ? got.output : y, batch.results(comm.rank()));
  upload(comm, out, Bytes(batch.tokens(comm.rank()) * result_bytes + kGuardBytes, kPoison));
}

void MoeRig::combine(const Dispatched& got, OptionalStream stream) {
  moe.combine({manner.in_output ? got.output : y, moe.capacity()}, got, out, {.stream = stream});
}

void MoeRig::expect_sums(const Batch& batch) {
  Bytes expected = batch.sums(comm.rank());
  expected.resize(expected.size() + kGuardBytes, kPoison);
  EXPECT_TRUE(same(download<std::uint8_t>(comm, out, expected.size()), expected));
}

void check_rounds(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner,
                  const Router& router) {
  const auto ranks = static_cast<int>(token_counts[0].size());
  on_ranks(ranks, [&](Communicator& comm) {
    MoeRig rig(comm, options, manner);
    for (std::size_t round = 0; round < token_counts.size(); ++round) {
      SCOPED_TRACE(::testing::Message() << ranks << " ranks, " << options.num_experts << " experts, top-"
                                        << options.top_k << ", hidden " << options.hidden << ", "
                                        << dtype_name(options.dtype) << ", round " << round);
      const Batch batch(options, token_counts[round], round + 1, router);
      EXPECT_EQ(rig.moe.local_experts(), batch.experts_of(comm.rank()));
      rig.round(batch);
    }
  });
}

}  // namespace warpwire::test
