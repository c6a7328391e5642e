#include "bench/workload.hpp"

#include <algorithm>
#include <random>
#include <set>

#include "bench/device/pattern.hpp"

namespace warpwire::bench {
namespace {

Choices uniform_choices(const MoeOptions& shape, std::size_t tokens) {
  std::mt19937 random(1);
  Choices choices;
  for (std::size_t token = 0; token < tokens; ++token) {
    for (std::set<std::int32_t> chosen; std::cmp_less(chosen.size(), shape.top_k);) {
      const auto expert = static_cast<std::int32_t>(random() % shape.num_experts);
      if (chosen.insert(expert).second) choices.ids.push_back(expert);
    }
  }
  std::uniform_real_distribution<float> weight(0.01F, 1);
  while (choices.weights.size() < choices.ids.size()) choices.weights.push_back(weight(random));
  return choices;
}

}  // namespace

Round::Round(const Config& config, int ranks, int tokens_per_rank, int number, Choices choices)
    : by_expert_(config.by_expert()),
      ranks_(ranks),
      experts_(config.shape.num_experts),
      top_k_(config.shape.top_k),
      tokens_per_rank_(tokens_per_rank),
      number_(number),
      choices_(std::move(choices)),
      places_(choices_.ids.size() / top_k_),
      received_(ranks) {
  std::vector<std::vector<TokenName>> members(by_expert_ ? experts_ : ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int index = 0; index < tokens(rank); ++index) {
      const TokenName token{rank, index};
      std::vector<Place>& places = places_[flat(token)];
      for (int slot = 0; slot < top_k_; ++slot) {
        const int peer = owner(ids(token)[slot]);
        const int group = by_expert_ ? ids(token)[slot] : peer;
        if (peer < 0 || std::ranges::count(places, group, &Place::group) != 0) continue;
        places.push_back({peer, static_cast<int>(members[group].size()), group,
                          std::ranges::count(places, peer, &Place::rank) == 0});
        members[group].push_back(token);
      }
      if (!by_expert_) std::ranges::sort(places, {}, &Place::rank);
    }
  }
  for (int group = 0; group < std::ssize(members); ++group) {
    std::vector<TokenName>& rows = received_[owner_of_group(group)];
    groups_.push_back({static_cast<int>(rows.size()), static_cast<int>(members[group].size())});
    rows.insert(rows.end(), members[group].begin(), members[group].end());
  }
  for (std::vector<Place>& places : places_) {
    for (Place& place : places) place.row += groups_[place.group].first;
  }
}

std::size_t Round::flat(TokenName token) const {
  return std::min(places_.size(), static_cast<std::size_t>(token.rank) * tokens_per_rank_ + token.index);
}

int Round::tokens(int rank) const { return static_cast<int>(flat({rank + 1, 0}) - flat({rank, 0})); }

int Round::owner(int expert) const {
  const int fewer = experts_ / ranks_;
  const int in_longer_runs = (fewer + 1) * (experts_ % ranks_);
  if (expert < 0) return -1;
  return expert < in_longer_runs ? expert / (fewer + 1) : experts_ % ranks_ + (expert - in_longer_runs) / fewer;
}

std::vector<RowRun> Round::groups(int rank) const {
  std::vector<RowRun> runs;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    if (owner_of_group(group) == rank) runs.push_back(groups_[group]);
  }
  return runs;
}

std::int64_t Round::rows() const {
  std::int64_t rows = 0;
  for (const auto& tokens : received_) rows += std::ssize(tokens);
  return rows;
}

std::uint32_t Round::token_key(TokenName token) const {
  return scramble(scramble(number_ + 1) + static_cast<std::uint32_t>(flat(token))) | 1;
}

std::uint32_t Round::result_key(TokenName token, int group) const { return scramble(token_key(token) + group) | 1; }

std::vector<std::uint32_t> Round::sent_keys(int rank) const {
  std::vector<std::uint32_t> keys(tokens(rank));
  for (int index = 0; index < tokens(rank); ++index) keys[index] = token_key({rank, index});
  return keys;
}

std::vector<std::uint32_t> Round::received_keys(int rank) const {
  std::vector<std::uint32_t> keys;
  for (const TokenName token : received(rank)) keys.push_back(token_key(token));
  return keys;
}

std::vector<std::uint32_t> Round::result_keys(int rank) const {
  std::vector<std::uint32_t> keys;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    for (int i = 0; owner_of_group(group) == rank && i < groups_[group].count; ++i) {
      keys.push_back(result_key(received(rank)[groups_[group].first + i], group));
    }
  }
  return keys;
}

int Round::tokens_for(int rank, const std::vector<int>& node) const {
  int count = 0;
  for (int index = 0; index < tokens(rank); ++index) {
    const std::vector<Place>& reached = places({rank, index});
    count += std::ranges::find_first_of(reached, node, {}, &Place::rank) != reached.end() ? 1 : 0;
  }
  return count;
}

std::vector<std::uint32_t> Round::summed_keys(int rank, const std::vector<std::vector<int>>& nodes) const {
  std::vector<std::uint32_t> keys;
  for (int index = 0; index < tokens(rank); ++index) {
    for (const std::vector<int>& node : nodes) {
      const std::size_t first = keys.size();
      for (const Place place : places({rank, index})) {
        if (std::ranges::count(node, place.rank) != 0) keys.push_back(result_key({rank, index}, place.group));
      }
      if (&node != nodes.data() && keys.size() > first) keys[first] = starting_node(keys[first]);
    }
    keys.resize(static_cast<std::size_t>(index + 1) * top_k_);
  }
  return keys;
}

std::vector<Round> make_rounds(const Config& config, int ranks, int tokens_per_rank) {
  const std::size_t tokens = static_cast<std::size_t>(ranks) * tokens_per_rank;
  std::vector<Round> rounds;
  if (!config.log) {
    rounds.emplace_back(config, ranks, tokens_per_rank, 0, uniform_choices(config.shape, tokens));
    return rounds;
  }
  const auto& [ids, weights] = *config.log;
  const auto slots = static_cast<std::ptrdiff_t>(tokens) * config.shape.top_k;
  for (std::ptrdiff_t begin = 0; begin < std::ssize(ids); begin += slots) {
    const std::ptrdiff_t end = std::min(begin + slots, std::ssize(ids));
    rounds.emplace_back(
        config, ranks, tokens_per_rank, static_cast<int>(rounds.size()),
        Choices{{ids.begin() + begin, ids.begin() + end}, {weights.begin() + begin, weights.begin() + end}});
  }
  return rounds;
}

}  // namespace warpwire::bench
