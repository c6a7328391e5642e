#include "support/moe_rig.hpp"

#include <map>
#include <numeric>

namespace warpwire::test {
namespace {

constexpr std::uint8_t kPoison = 0xee;
constexpr std::size_t kGuardBytes = 64;

template <class T>
Bytes as_bytes(const std::vector<T>& values) {
  const auto* start = reinterpret_cast<const std::uint8_t*>(values.data());
  return {start, start + values.size() * sizeof(T)};
}

std::string name_of(const MoeOptions& options, std::size_t ranks, std::size_t round) {
  return (::testing::Message() << ranks << " ranks, " << options.num_experts << " experts, top-" << options.top_k
                               << ", hidden " << options.hidden << ", " << dtype_name(options.dtype) << ", "
                               << layout_name(options.layout) << ", " << quantize_name(options.quantize) << " out, "
                               << quantize_name(options.combine_quantize) << " back, round " << round)
      .GetString();
}

}  // namespace

MoeRig::MoeRig(Communicator& communicator, const MoeOptions& shape, Manner how)
    : comm(communicator), options(shape), manner(how), kernels(comm), moe(comm, shape) {
  const Batch sizes(shape, std::vector<int>(comm.size()), 0);
  result_bytes = sizes.result_bytes();
  token_bytes_ = sizes.token_bytes();
  scale_bytes_ = sizes.scale_bytes();
  input_bytes_ = sizes.input_bytes();
  std::size_t most_experts = 1;
  for (int rank = 0; rank < comm.size() && shape.layout == Layout::experts_padded; ++rank) {
    most_experts = std::max(most_experts, sizes.experts_of(rank).size());
  }
  rows_ = moe.capacity() * static_cast<std::int64_t>(most_experts);
  const auto tokens = static_cast<std::size_t>(shape.max_tokens);
  const std::vector<std::tuple<std::byte**, std::size_t, std::size_t>> arrays{
      {&x, tokens * input_bytes_, how.skew},
      {&scales, tokens * shape.scale_bytes, how.skew},
      {&extra, tokens * shape.extra_bytes, how.skew},
      {&ids, tokens * shape.top_k * 8, 0},
      {&weights, tokens * shape.top_k * 4, 0},
      {&taken, how.into_out ? rows_ * token_bytes_ : 0, how.skew},
      {&factors, tokens * shape.top_k * 4, 0},
      {biases.data(), tokens * result_bytes, how.skew},
      {&biases[1], tokens * result_bytes, how.skew},
      {&y, rows_ * result_bytes, how.skew},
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
  if (last_) spoil(*last_);
  Dispatched got = dispatch(batch.tokens(comm.rank()));
  expect_received(batch, got);
  upload_results(batch, got);
  combine(got);
  expect_sums(batch);
  // In a shared window, those rows may be another exchange's by the next round.
  if (options.memory == nullptr) last_ = got;
  return got;
}

void MoeRig::spoil(const Dispatched& got) {
  kernels.fill(got.tokens, got.rows * token_bytes_, kPoison);
  kernels.fill(got.scales, got.rows * scale_bytes_, kPoison);
  kernels.fill(got.extra, got.rows * options.extra_bytes, kPoison);
}

void MoeRig::upload_inputs(const Batch& batch) {
  const int rank = comm.rank();
  upload(comm, x, batch.x(rank));
  upload(comm, scales, batch.scales(rank));
  upload(comm, extra, batch.extra(rank));
  upload(comm, weights, batch.weights(rank));
  const std::vector<std::int64_t>& wide = batch.ids(rank);
  manner.wide_ids ? upload(comm, ids, wide) : upload(comm, ids, std::vector<std::int32_t>(wide.begin(), wide.end()));
}

// Idle ranks pass null pointers, as engines do.
ExpertIds MoeRig::typed_ids(int tokens) const {
  std::byte* data = tokens > 0 ? ids : nullptr;
  return manner.wide_ids ? ExpertIds(reinterpret_cast<std::int64_t*>(data))
                         : ExpertIds(reinterpret_cast<std::int32_t*>(data));
}

DispatchOptions MoeRig::dispatch_options(int tokens, OptionalStream stream) const {
  const auto passed = [&](bool wanted, std::byte* array) { return wanted && tokens > 0 ? array : nullptr; };
  return {.weights = reinterpret_cast<float*>(passed(manner.weights, weights)),
          .scales = passed(options.scale_bytes != 0, scales),
          .extra = passed(options.extra_bytes != 0, extra),
          .buffer = manner.buffer,
          .max_tokens = manner.max_tokens,
          .out = manner.into_out ? std::optional(RowBuffer{taken, rows_}) : std::nullopt,
          .stream = stream};
}

Dispatched MoeRig::dispatch(int tokens, OptionalStream stream) {
  const Rows rows{tokens > 0 ? x : nullptr, tokens};
  if (!manner.halves) return moe.dispatch(rows, typed_ids(tokens), dispatch_options(tokens, stream));
  const PendingDispatch sent = moe.dispatch_send(rows, typed_ids(tokens), dispatch_options(tokens, stream));
  kernels.fill(x, taken - x - manner.skew, kPoison, stream);
  return moe.dispatch_recv(sent, stream);
}

Bytes MoeRig::scales_by_row(const Batch& batch, const Dispatched& got) {
  if (options.scale_order == ScaleOrder::row) {
    EXPECT_EQ(got.scale_stride, 0);
    return download<std::uint8_t>(comm, got.scales, got.rows * scale_bytes_);
  }
  const std::int64_t width = options.quantize == Quantize::mxfp8 || options.quantize == Quantize::mxfp4 ? 1 : 4;
  const std::int64_t stride = (batch.capacity() * width + 15) / 16 * 16 / width;
  EXPECT_EQ(got.scale_stride, stride);
  const auto columns = static_cast<std::int64_t>(scale_bytes_) / width;
  const Bytes turned = download<std::uint8_t>(comm, got.scales, got.rows / got.capacity * stride * scale_bytes_);
  Bytes rows;
  for (std::int64_t row = 0; row < got.rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      const auto at = turned.begin() + ((row / got.capacity * columns + column) * stride + row % got.capacity) * width;
      rows.insert(rows.end(), at, at + width);
    }
  }
  return rows;
}

void MoeRig::expect_received(const Batch& batch, const Dispatched& got) {
  const Received expected = batch.received(comm.rank());
  const auto holds = [&]<class T>(const void* array, const std::vector<T>& values) {
    return same(download<T>(comm, array, values.size()), values);
  };
  const auto rows_hold = [&](const Bytes& all, const Bytes& in_use) {
    const std::size_t row_bytes = got.rows != 0 ? all.size() / got.rows : 0;
    Bytes wanted = options.zero_unused ? Bytes(all.size()) : all;
    for (std::size_t i = 0; i < expected.rows.size(); ++i) {
      std::copy_n(in_use.data() + i * row_bytes, row_bytes, wanted.data() + expected.rows[i] * row_bytes);
    }
    return same(all, wanted);
  };
  const auto rows_at = [&](const void* array, std::size_t row_bytes) {
    return download<std::uint8_t>(comm, array, got.rows * row_bytes);
  };
  ASSERT_EQ(got.capacity, batch.capacity());
  ASSERT_EQ(got.rows,
            batch.capacity() * (options.layout == Layout::experts_padded ? expected.expert_counts.size() : 1));
  EXPECT_EQ(got.tokens == taken, manner.into_out);
  EXPECT_TRUE(holds(got.count, std::vector{expected.count}));
  EXPECT_TRUE(rows_hold(rows_at(got.tokens, token_bytes_), expected.tokens));
  EXPECT_TRUE(rows_hold(scales_by_row(batch, got), expected.scales));
  EXPECT_TRUE(rows_hold(rows_at(got.extra, options.extra_bytes), expected.extra));
  EXPECT_TRUE(rows_hold(rows_at(got.source, 8), as_bytes(expected.source)));
  EXPECT_TRUE(holds(got.expert_counts, expected.expert_counts));
  EXPECT_TRUE(holds(got.expert_offsets, expected.expert_offsets));
  if (options.layout == Layout::tokens) {
    std::vector<std::int32_t> starts(comm.size() + 1);
    for (int row = 0; row < expected.count; ++row) ++starts.at(expected.source.at(std::size_t{2} * row) + 1);
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    EXPECT_TRUE(holds(got.source_offsets, starts));
  } else {
    std::vector<std::int32_t> ends = expected.expert_counts;
    std::ranges::transform(ends, expected.expert_offsets, ends.begin(), std::plus());
    EXPECT_TRUE(holds(got.expert_ends, ends));
  }
  if (!manner.weights) {
    EXPECT_TRUE(got.weights == nullptr || batch.tokens(comm.rank()) == 0);
  } else if (options.layout == Layout::tokens) {
    EXPECT_TRUE(holds(got.weights, expected.weights));
  } else {
    EXPECT_TRUE(rows_hold(rows_at(got.weights, 4), as_bytes(expected.weights)));
  }
  EXPECT_EQ(got.expert_ids.data == nullptr, options.layout != Layout::tokens);
  EXPECT_EQ(got.expert_ids.dtype, manner.wide_ids ? Dtype::i64 : Dtype::i32);
  EXPECT_TRUE(manner.wide_ids
                  ? holds(got.expert_ids.data, expected.ids)
                  : holds(got.expert_ids.data, std::vector<std::int32_t>(expected.ids.begin(), expected.ids.end())));
}

void MoeRig::upload_results(const Batch& batch, const Dispatched& got) {
  const int rank = comm.rank();
  upload(comm, manner.in_output ? got.output : y, batch.results(rank));
  if (manner.weighted) upload(comm, factors, batch.factors(rank));
  for (int which = 0; which < manner.biases; ++which) upload(comm, biases[which], batch.bias(rank, which));
  upload(comm, out, Bytes(batch.tokens(rank) * result_bytes + kGuardBytes, kPoison));
}

CombineOptions MoeRig::combine_options(OptionalStream stream) const {
  return {.weights = manner.weighted ? reinterpret_cast<float*>(factors) : nullptr,
          .bias = {manner.biases > 0 ? biases[0] : nullptr, manner.biases > 1 ? biases[1] : nullptr},
          .stream = stream};
}

void MoeRig::combine(const Dispatched& got, OptionalStream stream) {
  const Rows rows{manner.in_output ? got.output : y, got.rows};
  if (!manner.halves) return moe.combine(rows, got, out, combine_options(stream));
  const PendingCombine sent = moe.combine_send(rows, got, out, combine_options(stream));
  kernels.fill(factors, out - factors - manner.skew, kPoison, stream);
  moe.combine_recv(sent, stream);
}

void MoeRig::expect_sums(const Batch& batch) {
  Bytes expected = batch.sums(comm.rank(), manner.weighted, manner.biases);
  expected.resize(expected.size() + kGuardBytes, kPoison);
  EXPECT_TRUE(same(with_one_nan(batch.result_dtype(), download<std::uint8_t>(comm, out, expected.size())),
                   with_one_nan(batch.result_dtype(), expected)));
}

void check_rounds(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner,
                  const Router& router) {
  on_ranks(static_cast<int>(token_counts[0].size()), [&](Communicator& comm) {
    MoeRig rig(comm, options, manner);
    for (std::size_t round = 0; round < token_counts.size(); ++round) {
      SCOPED_TRACE(name_of(options, comm.size(), round));
      const Batch batch(options, token_counts[round], round + 1, router);
      EXPECT_EQ(rig.moe.local_experts(), batch.experts_of(comm.rank()));
      rig.round(batch);
    }
  });
}

void check_graphs(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner,
                  const std::function<Router(int)>& router_of) {
  manner.in_output = false;
  const auto bound_of = [](const std::vector<int>& counts) { return std::max(1, std::ranges::max(counts)); };
  on_ranks(static_cast<int>(token_counts[0].size()), [&](Communicator& comm) {
    MoeRig rig(comm, options, manner);
    std::map<std::vector<int>, std::pair<Dispatched, detail::Graph>> graphs;
    for (const std::vector<int>& counts : token_counts) {
      if (graphs.contains(counts)) continue;
      auto& captured = graphs[counts];
      rig.manner.max_tokens = bound_of(counts);
      captured.second = backend_of(comm).capture(
          comm.stream(), [&] { rig.combine(captured.first = rig.dispatch(counts[comm.rank()])); });
    }
    comm.barrier();
    for (int round = 0; round < std::ssize(token_counts); ++round) {
      SCOPED_TRACE(name_of(options, comm.size(), round));
      const std::vector<int>& counts = token_counts[round];
      const Batch batch(options, counts, round + 1, router_of ? router_of(round) : Router{});
      if (round % 3 == 2) {
        rig.manner.max_tokens.reset();
        rig.round(batch);
        continue;
      }
      const Batch bounded = batch.bounded(bound_of(counts));
      const auto& [got, graph] = graphs[counts];
      rig.spoil(got);
      rig.upload_inputs(bounded);
      rig.upload_results(bounded, got);
      graph(comm.stream());
      rig.expect_received(bounded, got);
      rig.expect_sums(bounded);
    }
    comm.barrier();
  });
}

void expect_disagreement(const std::function<void()>& call, const std::string& phrase) {
  try {
    call();
    ADD_FAILURE() << "Nothing was thrown.";
  } catch (const Error& error) {
    expect_mentions(error.what(), {"the ranks disagree", phrase});
  }
}

}  // namespace warpwire::test
