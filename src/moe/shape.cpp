#include "moe/shape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "base/arithmetic.hpp"

namespace warpwire::detail::moe {
namespace {

void require_range(const char* name, int value, int least, int most) {
  if (value < least || value > most) {
    throw InvalidArgument(fmt::format("MoeExchange: {}={} is not in [{}, {}].", name, value, least, most));
  }
}

bool can_be_summed(Dtype dtype) { return dtype == Dtype::f32 || dtype == Dtype::f16 || dtype == Dtype::bf16; }

std::uint32_t row_bytes(int hidden, Dtype dtype) {
  return static_cast<std::uint32_t>(std::int64_t{hidden} * dtype_bits(dtype) / 8);
}

}  // namespace

Dtype combine_dtype_of(const MoeOptions& options) {
  return options.combine_dtype.value_or(dtype_bits(options.dtype) < 16 ? Dtype::bf16 : options.dtype);
}

Shape shape_of(int ranks, const MoeOptions& options) {
  require_range("ranks", ranks, 1, kMaxLocalRanks);
  require_range("num_experts", options.num_experts, 1, kMaxExperts);
  require_range("top_k", options.top_k, 1, kMaxTopK);
  require_range("hidden", options.hidden, 1, kMaxHidden);
  require_range("max_tokens", options.max_tokens, 1, kMaxTokens);
  require_range("scale_bytes", options.scale_bytes, 0, kMaxScaleBytes);
  require_range("blocks", options.blocks.value_or(1), 1, INT_MAX);
  if (options.dtype == Dtype::fp4 && options.hidden % 2 != 0) {
    throw InvalidArgument(
        fmt::format("MoeExchange: hidden={} is odd, but fp4 packs two values in a byte.", options.hidden));
  }
  const Dtype combine_dtype = combine_dtype_of(options);
  if (!can_be_summed(combine_dtype)) {
    throw InvalidArgument(
        fmt::format("MoeExchange: combine_dtype is {}, but it must be f32, f16 or bf16.", dtype_name(combine_dtype)));
  }
  const Shape shape{.ranks = ranks,
                    .experts = options.num_experts,
                    .top_k = options.top_k,
                    .fan_out = std::min(options.top_k, ranks),
                    .per_slot = divide_up(1U << Shape::kPerSlotBits, static_cast<unsigned>(options.top_k)),
                    .capacity = ranks * options.max_tokens,
                    .max_local_experts = divide_up(options.num_experts, ranks),
                    .token_bytes = row_bytes(options.hidden, options.dtype),
                    .scale_bytes = static_cast<std::uint32_t>(options.scale_bytes),
                    .result_bytes = row_bytes(options.hidden, combine_dtype)};
  if (std::int64_t{shape.capacity} * std::min(shape.top_k, shape.max_local_experts) > INT_MAX) {
    throw InvalidArgument(
        fmt::format("MoeExchange: {} ranks, max_tokens={} and top_k={} could overflow the int32 expert "
                    "offsets. Lower max_tokens.",
                    ranks, options.max_tokens, options.top_k));
  }
  return shape;
}

std::string describe(const MoeOptions& options) {
  return fmt::format("num_experts={}, top_k={}, hidden={}, max_tokens={}, dtype={}, combine_dtype={}, scale_bytes={}",
                     options.num_experts, options.top_k, options.hidden, options.max_tokens, dtype_name(options.dtype),
                     dtype_name(combine_dtype_of(options)), options.scale_bytes);
}

std::size_t workspace_bytes(const Layout& layout) { return round_up(layout.bytes, std::size_t{2} << 20); }

std::vector<Placement> default_placements(const Shape& shape) {
  std::vector<Placement> placements;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const int count = shape.experts / shape.ranks + (rank < shape.experts % shape.ranks ? 1 : 0);
    for (int index = 0; index < count; ++index) placements.push_back({rank, index});
  }
  return placements;
}

}  // namespace warpwire::detail::moe
