// What an exchange must do, written plainly from its documentation. It shares no code with the library.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "warpwire/moe.hpp"

namespace warpwire::test {

using Bytes = std::vector<std::uint8_t>;

/// The value of an f32, f16 or bf16, and the nearest one to a value, ties to even.
float decode(Dtype dtype, std::uint32_t bits);
std::uint32_t encode(Dtype dtype, float value);

/// Adds rows of a dtype in f32, in order, and rounds once.
Bytes sum_rows(Dtype dtype, const std::vector<Bytes>& rows, std::size_t row_bytes);

/// Chooses the id of one slot.
using Router = std::function<std::int64_t(int rank, int token, int slot)>;

struct Received {
  std::int32_t count = 0;
  Bytes tokens;
  Bytes scales;
  std::vector<std::int64_t> ids;  ///< For the whole capacity.
  std::vector<float> weights;     ///< Likewise.
  std::vector<std::int32_t> source;
  std::vector<std::int32_t> expert_counts;
  std::vector<std::int32_t> expert_offsets;
};

/// One round's input on all ranks, made from a seed.
class Batch {
 public:
  /// By default ids are random, with some repeated and some -1.
  Batch(const MoeOptions& options, std::vector<int> tokens, std::uint64_t seed, const Router& router = {});

  /// The same routing, with other rows and results.
  Batch with_new_rows(std::uint64_t seed) const;

  int tokens(int rank) const { return tokens_[rank]; }
  const std::vector<std::int64_t>& ids(int rank) const { return ids_[rank]; }
  std::vector<float> weights(int rank) const;
  Bytes x(int rank) const;
  Bytes scales(int rank) const;

  std::vector<int> experts_of(int rank) const;
  /// The ranks that a token reaches, rising.
  std::vector<int> destinations(int rank, int token) const;
  Received received(int rank) const;
  /// What the experts of a rank make of its received rows.
  Bytes results(int rank) const;
  Bytes sums(int rank) const;

  std::size_t token_bytes() const;
  std::size_t result_bytes() const;

 private:
  int ranks() const { return static_cast<int>(tokens_.size()); }
  Dtype result_dtype() const;
  int owner(std::int64_t expert) const { return expert < 0 ? -1 : owners_[expert]; }
  std::mt19937_64 random_for(int purpose, int rank, int token) const;
  Bytes noise(int purpose, int rank, int token, std::size_t count) const;
  Bytes result_row(int expert_rank, int rank, int token) const;

  MoeOptions options_;
  std::vector<int> tokens_;
  std::uint64_t seed_;
  std::vector<int> owners_;
  std::vector<std::vector<std::int64_t>> ids_;
};

}  // namespace warpwire::test
