// The routings that the benchmark runs, and what must come of them. It shares no code with the exchange.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/config.hpp"

namespace warpwire::bench {

struct TokenName {
  std::int32_t rank;
  std::int32_t index;
  bool operator==(const TokenName&) const = default;
};

struct Place {
  int rank;
  int row;            ///< Among the rank's rows in use.
  int group = 0;      ///< The expert, or in layout "tokens" the rank.
  bool leads = true;  ///< Whether it is the token's first on that rank.
};

/// Of a rank's rows in use.
struct RowRun {
  int first;
  int count;
};

/// One dispatch and combine, on all ranks.
class Round {
 public:
  /// Deals `choices` out in order, `tokens_per_rank` to each rank until they run out.
  Round(const Config& config, int ranks, int tokens_per_rank, int number, Choices choices);

  int tokens(int rank) const;
  const std::int32_t* ids(TokenName token) const { return choices_.ids.data() + flat(token) * top_k_; }
  const float* weights(TokenName token) const { return choices_.weights.data() + flat(token) * top_k_; }
  int owner(int expert) const;

  /// By rising rank, or in the expert layouts by slot.
  const std::vector<Place>& places(TokenName token) const { return places_[flat(token)]; }
  const std::vector<TokenName>& received(int rank) const { return received_[rank]; }
  /// One for each of its experts, or in layout "tokens" one for all.
  std::vector<RowRun> groups(int rank) const;
  std::int64_t rows() const;

  // A key picks a row's pattern, and is never 0.
  std::uint32_t token_key(TokenName token) const;
  std::uint32_t result_key(TokenName token, int group) const;

  std::vector<std::uint32_t> sent_keys(int rank) const;
  std::vector<std::uint32_t> received_keys(int rank) const;
  std::vector<std::uint32_t> result_keys(int rank) const;
  /// [tokens, top_k]: the results that each of a rank's tokens sums, node by node, then zeros.
  std::vector<std::uint32_t> summed_keys(int rank, const std::vector<std::vector<int>>& nodes) const;
  /// Those of a rank that have an expert on a node.
  int tokens_for(int rank, const std::vector<int>& node) const;

 private:
  std::size_t flat(TokenName token) const;

  int owner_of_group(int group) const { return by_expert_ ? owner(group) : group; }

  bool by_expert_;
  int ranks_;
  int experts_;
  int top_k_;
  int tokens_per_rank_;
  int number_;
  Choices choices_;
  std::vector<std::vector<Place>> places_;
  std::vector<std::vector<TokenName>> received_;
  std::vector<RowRun> groups_;
};

/// One round of distinct, uniform choices, or as many rounds as the log fills.
std::vector<Round> make_rounds(const Config& config, int ranks, int tokens_per_rank);

}  // namespace warpwire::bench
