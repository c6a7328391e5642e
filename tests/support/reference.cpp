#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

namespace warpwire::test {
namespace {

struct Format {
  explicit Format(Dtype dtype) : fraction_bits(dtype == Dtype::f16 ? 10 : 7), bias(dtype == Dtype::f16 ? 15 : 127) {}

  std::uint32_t infinity() const { return static_cast<std::uint32_t>(2 * bias + 1) << fraction_bits; }

  int fraction_bits;
  int bias;
};

std::size_t element_bytes(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

template <class T>
void append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

enum Purpose { kIds, kWeights, kRows, kScales, kResults };

}  // namespace

float decode(Dtype dtype, std::uint32_t bits) {
  if (dtype == Dtype::f32) return std::bit_cast<float>(bits);
  const Format format(dtype);
  const std::uint32_t rest = bits & 0x7fff;
  const int exponent = static_cast<int>(rest >> format.fraction_bits);
  const std::uint32_t fraction = rest % (1U << format.fraction_bits) + (exponent != 0 ? 1U << format.fraction_bits : 0);
  float size = std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (rest >= format.infinity()) size = rest == format.infinity() ? INFINITY : NAN;
  return bits >= 0x8000 ? -size : size;
}

std::uint32_t encode(Dtype dtype, float value) {
  if (dtype == Dtype::f32) return std::bit_cast<std::uint32_t>(value);
  const Format format(dtype);
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(value == 0 ? -1000 : std::ilogb(value), 1 - format.bias);
  const auto steps =
      static_cast<std::uint32_t>(std::nearbyint(std::ldexp(std::abs(double{value}), format.fraction_bits - exponent)));
  return sign | std::min(format.infinity(),
                         (static_cast<std::uint32_t>(exponent + format.bias - 1) << format.fraction_bits) + steps);
}

Bytes sum_rows(Dtype dtype, const std::vector<Bytes>& rows, std::size_t row_bytes) {
  const std::size_t width = element_bytes(dtype);
  Bytes sums(row_bytes);
  for (std::size_t at = 0; at < row_bytes; at += width) {
    float sum = 0;
    for (const Bytes& row : rows) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &row[at], width);
      sum += decode(dtype, bits);
    }
    const std::uint32_t bits = encode(dtype, sum);
    std::memcpy(&sums[at], &bits, width);
  }
  return sums;
}

Batch::Batch(const MoeOptions& options, std::vector<int> tokens, std::uint64_t seed, const Router& router)
    : options_(options), tokens_(std::move(tokens)), seed_(seed), ids_(tokens_.size()) {
  // Dealing the experts round gives the ranks their counts, and sorting makes the runs contiguous.
  for (int expert = 0; expert < options.num_experts; ++expert) owners_.push_back(expert % ranks());
  std::sort(owners_.begin(), owners_.end());
  for (int rank = 0; rank < ranks(); ++rank) {
    std::mt19937_64 random = random_for(kIds, rank, 0);
    for (int index = 0; index < tokens_[rank] * options.top_k; ++index) {
      const int slot = index % options.top_k;
      const std::uint64_t dice = random() % 16;
      auto id = static_cast<std::int64_t>(random() % options.num_experts);
      if (dice == 0) id = -1;
      if (dice == 1 && slot > 0) id = ids_[rank][index - 1 - random() % slot];
      ids_[rank].push_back(router ? router(rank, index / options.top_k, slot) : id);
    }
  }
}

Batch Batch::with_new_rows(std::uint64_t seed) const {
  Batch other = *this;
  other.seed_ = seed;
  return other;
}

std::mt19937_64 Batch::random_for(int purpose, int rank, int token) const {
  return std::mt19937_64(((seed_ * 1009 + purpose) * 1009 + rank) * 1000003 + token);
}

Bytes Batch::noise(int purpose, int rank, int token, std::size_t count) const {
  std::uint64_t state = ((seed_ * 1009 + purpose) * 1009 + rank) * 1000003 + token;
  Bytes bytes(count + 8);
  for (std::size_t at = 0; at < count; at += 8) {
    std::uint64_t word = state += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    word ^= word >> 31;
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(count);
  return bytes;
}

Dtype Batch::result_dtype() const {
  const bool wide = options_.dtype == Dtype::f32 || options_.dtype == Dtype::f16;
  return options_.combine_dtype.value_or(wide ? options_.dtype : Dtype::bf16);
}

std::size_t Batch::token_bytes() const {
  return static_cast<std::size_t>(options_.hidden) * dtype_bits(options_.dtype) / 8;
}
std::size_t Batch::result_bytes() const { return options_.hidden * element_bytes(result_dtype()); }

std::vector<float> Batch::weights(int rank) const {
  std::mt19937_64 random = random_for(kWeights, rank, 0);
  std::vector<float> weights(ids_[rank].size());
  for (float& weight : weights) weight = std::uniform_real_distribution<float>(0.1F, 1)(random);
  return weights;
}

Bytes Batch::x(int rank) const {
  Bytes rows;
  for (int token = 0; token < tokens_[rank]; ++token) append(rows, noise(kRows, rank, token, token_bytes()));
  return rows;
}

Bytes Batch::scales(int rank) const {
  Bytes rows;
  for (int token = 0; token < tokens_[rank]; ++token) append(rows, noise(kScales, rank, token, options_.scale_bytes));
  return rows;
}

std::vector<int> Batch::experts_of(int rank) const {
  std::vector<int> experts;
  for (int expert = 0; expert < options_.num_experts; ++expert) {
    if (owners_[expert] == rank) experts.push_back(expert);
  }
  return experts;
}

std::vector<int> Batch::destinations(int rank, int token) const {
  std::set<int> found;
  for (int slot = 0; slot < options_.top_k; ++slot) found.insert(owner(ids_[rank][token * options_.top_k + slot]));
  found.erase(-1);
  return {found.begin(), found.end()};
}

Received Batch::received(int rank) const {
  const std::vector<int> experts = experts_of(rank);
  Received got;
  got.expert_counts.resize(experts.size());
  for (int source = 0; source < ranks(); ++source) {
    const std::vector<float> sent_weights = weights(source);
    for (int token = 0; token < tokens_[source]; ++token) {
      const std::vector<int> reached = destinations(source, token);
      if (std::count(reached.begin(), reached.end(), rank) == 0) continue;
      ++got.count;
      append(got.tokens, noise(kRows, source, token, token_bytes()));
      append(got.scales, noise(kScales, source, token, options_.scale_bytes));
      append(got.source, {source, token});
      std::set<std::int64_t> distinct;
      for (int index = token * options_.top_k; index < (token + 1) * options_.top_k; ++index) {
        const std::int64_t id = ids_[source][index];
        got.ids.push_back(owner(id) == rank ? id : -1);
        got.weights.push_back(owner(id) == rank ? sent_weights[index] : 0);
        if (owner(id) == rank && distinct.insert(id).second) ++got.expert_counts[id - experts[0]];
      }
    }
  }
  got.ids.resize(static_cast<std::size_t>(ranks()) * options_.max_tokens * options_.top_k, -1);
  got.weights.resize(got.ids.size(), 0);
  got.expert_offsets = {0};
  for (const std::int32_t count : got.expert_counts) got.expert_offsets.push_back(got.expert_offsets.back() + count);
  return got;
}

// The values span many exponents, so a sum in another order, or rounded twice, has other bits.
Bytes Batch::result_row(int expert_rank, int rank, int token) const {
  Bytes row = noise(kResults + expert_rank, rank, token, result_bytes());
  const std::size_t width = element_bytes(result_dtype());
  for (std::size_t top = width - 1; top < row.size(); top += width) {
    row[top] = result_dtype() == Dtype::f16 ? row[top] & 0xbf : (row[top] & 0x8f) | 0x30;
  }
  return row;
}

Bytes Batch::results(int rank) const {
  Bytes rows;
  for (int source = 0; source < ranks(); ++source) {
    for (int token = 0; token < tokens_[source]; ++token) {
      for (const int reached : destinations(source, token)) {
        if (reached == rank) append(rows, result_row(rank, source, token));
      }
    }
  }
  return rows;
}

Bytes Batch::sums(int rank) const {
  Bytes sums;
  for (int token = 0; token < tokens_[rank]; ++token) {
    std::vector<Bytes> rows;
    for (const int reached : destinations(rank, token)) rows.push_back(result_row(reached, rank, token));
    append(sums, sum_rows(result_dtype(), rows, result_bytes()));
  }
  return sums;
}

}  // namespace warpwire::test
