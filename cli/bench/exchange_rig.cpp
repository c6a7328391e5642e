#include "bench/exchange_rig.hpp"

#include <numeric>
#include <set>

#include "base/arithmetic.hpp"
#include "bench/device/quantize_arguments.hpp"
#include "bench_program.hpp"

namespace warpwire::bench {
namespace {

MoeOptions quantizing(MoeOptions options) {
  options.dtype = Dtype::bf16;
  options.scale_bytes = 0;
  options.quantize = Quantize::fp8_block128;
  return options;
}

MoeOptions in(const std::optional<Window>& window, MoeOptions options) {
  if (window) options.memory = &*window;
  return options;
}

}  // namespace

ExchangeRig::ExchangeRig(Communicator& comm, const Config& config, int tokens_per_rank)
    : comm_(comm),
      config_(config),
      window_(config.request.quantize
                  ? std::optional(comm.allocate(MoeExchange::bytes_needed_across(
                        detail::state_of(comm)->membership().node_sizes(), config.options_for(tokens_per_rank))))
                  : std::nullopt),
      exchange_(comm, in(window_, config.options_for(tokens_per_rank))),
      quantize_rows_(load_required(backend_of(comm), detail::bench_program(), "quantize_rows")),
      round_slots_(static_cast<std::size_t>(tokens_per_rank) * config.shape.top_k),
      wide_x_(comm.allocate_local(window_ ? tokens_per_rank * config.result_bytes() : 0)),
      x_(comm.allocate_local(tokens_per_rank * config.token_bytes())),
      scales_(comm.allocate_local(static_cast<std::size_t>(tokens_per_rank) * config.shape.scale_bytes)),
      out_(comm.allocate_local(tokens_per_rank * config.result_bytes())) {
  if (window_) quantizing_.emplace(comm, in(window_, quantizing(config.options_for(tokens_per_rank))));
}

void ExchangeRig::load(const std::vector<Round>& rounds) {
  rounds_ = &rounds;
  const int top_k = config_.shape.top_k;
  std::vector<std::int32_t> ids(rounds.size() * round_slots_);
  std::vector<float> weights(ids.size());
  std::vector<float> factors(ids.size());
  const TokenName first{comm_.rank(), 0};
  for (std::size_t i = 0; i < rounds.size(); ++i) {
    const int slots = rounds[i].tokens(first.rank) * top_k;
    const std::int32_t* chosen = rounds[i].ids(first);
    std::copy_n(chosen, slots, &ids[i * round_slots_]);
    std::copy_n(rounds[i].weights(first), slots, &weights[i * round_slots_]);
    for (int slot = 0; slot < slots; ++slot) {
      if (std::count(chosen + slot - slot % top_k, chosen + slot, chosen[slot]) != 0) continue;
      factors[i * round_slots_ + slot] = pattern_factor(rounds[i].result_key({first.rank, slot / top_k}, chosen[slot]));
    }
  }
  ids_ = upload(comm_, ids);
  weights_ = upload(comm_, weights);
  factors_ = upload(comm_, factors);
  comm_.barrier();
  // This shows where the buffers are, so that the first checked round can poison them too.
  dispatch(0);
  if (config_.request.copy_in) y_ = comm_.allocate_local(last_.rows * config_.result_bytes());
}

void ExchangeRig::quantize_apart(int tokens) {
  detail::Backend& backend = backend_of(comm_);
  const int share = detail::state_of(comm_)->block_share();
  const int warps = backend.device().max_warps;
  const auto hidden = static_cast<std::uint32_t>(config_.shape.hidden);
  const std::uint32_t piece_values =
      detail::round_up(detail::divide_up(hidden, std::max(1, share * warps / std::max(tokens, 1))), 512);
  const QuantizeArguments arguments{wide_x_.data(),
                                    x_.data(),
                                    scales_.data(),
                                    static_cast<std::uint32_t>(tokens),
                                    hidden,
                                    static_cast<std::uint32_t>(config_.shape.scale_bytes),
                                    detail::divide_up(hidden, piece_values),
                                    piece_values};
  backend.launch_with(quantize_rows_, {share, warps, 0, true}, arguments, comm_.stream());
}

Dispatched ExchangeRig::dispatch(std::size_t round, Way way) {
  const int tokens = (*rounds_)[round].tokens(comm_.rank());
  if (way == Way::quantized_apart) quantize_apart(tokens);
  MoeExchange& moe = exchange_for(way);
  const bool quantizes = &moe != &exchange_;
  const Rows x{(quantizes ? wide_x_ : x_).data(), tokens};
  const std::int32_t* ids = ids_.data<std::int32_t>() + round * round_slots_;
  const DispatchOptions options{.weights = weights_.data<float>() + round * round_slots_,
                                .scales = quantizes ? nullptr : scales_.data()};
  return last_ =
             way == Way::halves ? moe.dispatch_recv(moe.dispatch_send(x, ids, options)) : moe.dispatch(x, ids, options);
}

void ExchangeRig::combine(std::size_t round, const Routing& routing, Way way) {
  MoeExchange& moe = exchange_for(way);
  const Rows y{results_for(way), last_.rows};
  const CombineOptions options{.weights =
                                   config_.by_expert() ? factors_.data<float>() + round * round_slots_ : nullptr};
  way == Way::halves ? moe.combine_recv(moe.combine_send(y, routing, out_.data(), options))
                     : moe.combine(y, routing, out_.data(), options);
}

void ExchangeRig::for_each_stretch(const Round& round, const std::function<void(std::size_t, RowRun)>& visit) const {
  if (config_.shape.layout != Layout::experts_padded)
    return visit(0, {0, static_cast<int>(round.received(comm_.rank()).size())});
  std::size_t first_row = 0;
  for (const RowRun run : round.groups(comm_.rank())) visit(std::exchange(first_row, first_row + last_.capacity), run);
}

bool ExchangeRig::run_checked(std::size_t round_index, Patterns& patterns, Way way) {
  const Round& round = (*rounds_)[round_index];
  const int me = comm_.rank();
  const auto scale_bytes = static_cast<std::size_t>(config_.shape.scale_bytes);
  const Pattern of_tokens = quantizing_ ? Pattern::codes : Pattern::bytes;
  const Pattern of_scales = quantizing_ ? Pattern::scales : Pattern::other_bytes;
  const auto rows_at = [](void* array, std::size_t row_bytes, std::size_t row) {
    return RowArray(static_cast<std::byte*>(array) + row * row_bytes, row_bytes);
  };
  const auto some = [](const std::vector<std::uint32_t>& keys, RowRun run) {
    return std::vector(keys.begin() + run.first, keys.begin() + run.first + run.count);
  };
  const RowArray out(out_.data(), config_.result_bytes());
  if (quantizing_) {
    patterns.fill({wide_x_.data(), config_.result_bytes()}, Pattern::scaled_codes, round.sent_keys(me));
    patterns.poison({x_.data(), config_.token_bytes()}, round.tokens(me));
  } else {
    patterns.fill({x_.data(), config_.token_bytes()}, of_tokens, round.sent_keys(me));
    patterns.fill({scales_.data(), scale_bytes}, of_scales, round.sent_keys(me));
  }
  for_each_stretch(round, [&](std::size_t row, RowRun run) {
    const auto count = static_cast<std::size_t>(std::min<std::int64_t>(run.count, last_.capacity));
    patterns.poison(rows_at(last_.tokens, config_.token_bytes(), row), count);
    patterns.poison(rows_at(last_.scales, scale_bytes, row), count);
  });
  patterns.poison(out, round.tokens(me));

  const Dispatched got = dispatch(round_index, way);
  comm_.synchronize();
  const std::vector<std::uint32_t> received = round.received_keys(me);
  const std::vector<std::uint32_t> results = round.result_keys(me);
  for_each_stretch(round, [&](std::size_t row, RowRun run) {
    patterns.check(rows_at(got.tokens, config_.token_bytes(), row), of_tokens, some(received, run));
    patterns.check(rows_at(got.scales, scale_bytes, row), of_scales, some(received, run));
    patterns.fill(rows_at(results_for(way), config_.result_bytes(), row), Pattern::bf16, some(results, run));
  });
  combine(round_index, got, way);
  patterns.check(out, config_.by_expert() ? Pattern::weighted_bf16 : Pattern::bf16,
                 round.summed_keys(me, comm_.nodes()), config_.shape.top_k);
  return holds(got.count, std::vector{static_cast<std::int32_t>(received.size())}) &&
         (config_.by_expert() ? describes_experts(round, got) : describes_tokens(round, got));
}

bool ExchangeRig::describes_tokens(const Round& round, const Dispatched& got) {
  const std::vector<TokenName>& received = round.received(comm_.rank());
  const std::vector<int> experts = exchange_.local_experts();
  const int top_k = config_.shape.top_k;
  std::vector<std::int32_t> ids(exchange_.capacity() * top_k, -1);
  std::vector<float> weights(ids.size());
  std::vector<std::int32_t> counts(experts.size());
  for (std::size_t row = 0; row < received.size(); ++row) {
    std::set<int> counted;
    for (int slot = 0; slot < top_k; ++slot) {
      const std::int32_t expert = round.ids(received[row])[slot];
      if (round.owner(expert) != comm_.rank()) continue;
      ids[row * top_k + slot] = expert;
      weights[row * top_k + slot] = round.weights(received[row])[slot];
      if (counted.insert(expert).second) ++counts.at(expert - experts.at(0));
    }
  }
  std::vector<std::int32_t> offsets(counts.size() + 1);
  std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
  return holds(got.source, received) && holds(got.expert_ids.data, ids) && holds(got.weights, weights) &&
         holds(got.expert_counts, counts) && holds(got.expert_offsets, offsets);
}

bool ExchangeRig::describes_experts(const Round& round, const Dispatched& got) {
  const std::vector<int> experts = exchange_.local_experts();
  std::vector<std::int32_t> counts;
  std::vector<std::int32_t> offsets{0};
  bool right = true;
  for (const RowRun run : round.groups(comm_.rank())) {
    const auto first = round.received(comm_.rank()).begin() + run.first;
    const std::vector tokens(first, first + run.count);
    std::vector<float> weights(run.count);
    for (int i = 0; i < run.count; ++i) {
      for (int slot = 0; slot < config_.shape.top_k; ++slot) {
        if (round.ids(tokens[i])[slot] == experts.at(counts.size())) weights[i] += round.weights(tokens[i])[slot];
      }
    }
    right &=
        holds(got.source + std::ptrdiff_t{2} * offsets.back(), tokens) && holds(got.weights + offsets.back(), weights);
    counts.push_back(run.count);
    offsets.push_back(offsets.back() +
                      (config_.shape.layout == Layout::experts ? run.count : static_cast<int>(got.capacity)));
  }
  return right && holds(got.expert_counts, counts) && holds(got.expert_offsets, offsets);
}

}  // namespace warpwire::bench
