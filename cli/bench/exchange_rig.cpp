#include "bench/exchange_rig.hpp"

#include <numeric>
#include <set>

namespace warpwire::bench {

ExchangeRig::ExchangeRig(Communicator& comm, const Config& config, int tokens_per_rank)
    : comm_(comm),
      config_(config),
      exchange_(comm, config.options_for(tokens_per_rank)),
      round_slots_(static_cast<std::size_t>(tokens_per_rank) * config.shape.top_k),
      x_(comm.allocate_local(tokens_per_rank * config.token_bytes())),
      scales_(comm.allocate_local(static_cast<std::size_t>(tokens_per_rank) * config.shape.scale_bytes)),
      out_(comm.allocate_local(tokens_per_rank * config.result_bytes())) {}

void ExchangeRig::load(const std::vector<Round>& rounds) {
  rounds_ = &rounds;
  std::vector<std::int32_t> ids(rounds.size() * round_slots_);
  std::vector<float> weights(ids.size());
  const TokenName first{comm_.rank(), 0};
  for (std::size_t i = 0; i < rounds.size(); ++i) {
    const int slots = rounds[i].tokens(first.rank) * config_.shape.top_k;
    std::copy_n(rounds[i].ids(first), slots, &ids[i * round_slots_]);
    std::copy_n(rounds[i].weights(first), slots, &weights[i * round_slots_]);
  }
  ids_ = upload(comm_, ids);
  weights_ = upload(comm_, weights);
  comm_.barrier();
  // This shows where the buffers are, so that the first checked round can poison them too.
  dispatch(0);
}

Dispatched ExchangeRig::dispatch(std::size_t round) {
  const std::size_t first_slot = round * round_slots_;
  return last_ = exchange_.dispatch({x_.data(), (*rounds_)[round].tokens(comm_.rank())},
                                    ids_.data<std::int32_t>() + first_slot,
                                    {.weights = weights_.data<float>() + first_slot, .scales = scales_.data()});
}

void ExchangeRig::combine(const Routing& routing) {
  exchange_.combine({last_.output, exchange_.capacity()}, routing, out_.data());
}

bool ExchangeRig::run_checked(std::size_t round_index, Patterns& patterns) {
  const Round& round = (*rounds_)[round_index];
  const int me = comm_.rank();
  const auto scale_bytes = static_cast<std::size_t>(config_.shape.scale_bytes);
  const RowArray tokens(last_.tokens, config_.token_bytes());
  const RowArray scales(last_.scales, scale_bytes);
  const RowArray out(out_.data(), config_.result_bytes());
  patterns.fill({x_.data(), config_.token_bytes()}, Pattern::bytes, round.sent_keys(me));
  patterns.fill({scales_.data(), scale_bytes}, Pattern::other_bytes, round.sent_keys(me));
  patterns.poison(tokens, round.received(me).size());
  patterns.poison(scales, round.received(me).size());
  patterns.poison(out, round.tokens(me));

  const Dispatched got = dispatch(round_index);
  patterns.fill({got.output, config_.result_bytes()}, Pattern::bf16, round.result_keys(me));
  combine(got);

  patterns.check(tokens, Pattern::bytes, round.received_keys(me));
  patterns.check(scales, Pattern::other_bytes, round.received_keys(me));
  patterns.check(out, Pattern::bf16, round.summed_keys(me), config_.shape.top_k);
  return describes_rows(round, got);
}

bool ExchangeRig::describes_rows(const Round& round, const Dispatched& got) {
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

  const auto holds = [&]<class T>(const void* array, const std::vector<T>& expected) {
    return download<T>(comm_, array, expected.size()) == expected;
  };
  return holds(got.count, std::vector{static_cast<std::int32_t>(received.size())}) && holds(got.source, received) &&
         holds(got.expert_ids.data, ids) && holds(got.weights, weights) && holds(got.expert_counts, counts) &&
         holds(got.expert_offsets, offsets);
}

}  // namespace warpwire::bench
