#include "moe/shape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>

#include "base/arithmetic.hpp"
#include "comm/membership.hpp"
#include "moe/relay_layout.hpp"
#include "warpwire/error.hpp"

namespace warpwire {

std::string_view layout_name(Layout layout) {
  static constexpr std::array kNames{"tokens", "experts", "experts_padded"};
  const auto index = static_cast<std::size_t>(layout);
  if (index >= kNames.size()) throw InvalidArgument(fmt::format("{} is not a Layout.", static_cast<int>(layout)));
  return kNames[index];
}

namespace detail::moe {
namespace {

template <class... Values>
void require(bool condition, fmt::format_string<Values...> trouble, Values&&... values) {
  if (!condition) throw InvalidArgument("MoeExchange: " + fmt::format(trouble, std::forward<Values>(values)...));
}

void require_range(const char* name, int value, int least, int most) {
  require(value >= least && value <= most, "{}={} is not in [{}, {}].", name, value, least, most);
}

bool can_be_summed(Dtype dtype) { return dtype == Dtype::f32 || dtype == Dtype::f16 || dtype == Dtype::bf16; }

std::uint32_t row_bytes(int hidden, Dtype dtype) {
  return static_cast<std::uint32_t>(std::int64_t{hidden} * dtype_bits(dtype) / 8);
}

int check_nodes(std::span<const int> node_sizes) {
  require_range("nodes", static_cast<int>(std::min<std::size_t>(node_sizes.size(), INT_MAX)), 1, kMaxRanks);
  for (const int size : node_sizes)
    require_range(node_sizes.size() == 1 ? "ranks" : "the ranks of a node", size, 1, kMaxLocalRanks);
  const int ranks = std::accumulate(node_sizes.begin(), node_sizes.end(), 0);
  require_range("ranks", ranks, 1, kMaxRanks);
  const Spread spread = spread_of(node_sizes);
  require(
      spread.inlets() <= kMaxInlets,
      "{} nodes, of which the largest has {} times the ranks of the smallest, are too uneven. The product may be {}.",
      spread.nodes, spread.inlets_per_node, kMaxInlets);
  return ranks;
}

void check_sizes(const MoeOptions& options) {
  require_range("num_experts", options.num_experts, 1, kMaxExperts);
  require_range("top_k", options.top_k, 1, kMaxTopK);
  require_range("hidden", options.hidden, 1, kMaxHidden);
  require_range("max_tokens", options.max_tokens, 1, kMaxTokens);
  require_range("scale_bytes", options.scale_bytes, 0, kMaxSideBytes);
  require_range("extra_bytes", options.extra_bytes, 0, kMaxSideBytes);
  require_range("alignment", options.alignment, 1, kMaxAlignment);
  require_range("capacity", options.capacity.value_or(1), 1, INT_MAX);
  require_range("blocks", options.blocks.value_or(1), 1, INT_MAX);
  require_range("buffers", options.buffers, 1, kMaxBuffers);
}

void check_layout(const MoeOptions& options) {
  const std::string_view layout = layout_name(options.layout);
  require(options.layout == Layout::tokens || options.num_experts <= kMaxBins,
          R"(num_experts={}, but layout "{}" takes at most {}. Use layout "tokens".)", options.num_experts, layout,
          kMaxBins);
  require(options.alignment == 1 || options.layout == Layout::experts,
          R"(alignment={} is for layout "experts", and this is "{}".)", options.alignment, layout);
  require(!options.local_ids || options.layout == Layout::tokens,
          R"(local_ids is for layout "tokens". In "{}" a row's group tells its expert.)", layout);
}

void check_formats(const MoeOptions& options) {
  require((options.dtype != Dtype::fp4 && options.quantize != Quantize::mxfp4) || options.hidden % 2 == 0,
          "hidden={} is odd, but fp4 packs two values in a byte.", options.hidden);
  require(can_be_summed(combine_dtype_of(options)), "combine_dtype is {}, but it must be f32, f16 or bf16.",
          dtype_name(combine_dtype_of(options)));
  const Quantize back = options.combine_quantize;
  require(back == Quantize::none || back == Quantize::fp8_cast || back == Quantize::fp8_block128,
          "combine_quantize is {}, but it must be fp8_cast or fp8_block128.", quantize_name(back));
  const std::string_view format = quantize_name(options.quantize);
  if (options.quantize == Quantize::none) {
    require(options.scale_order == ScaleOrder::row || (options.scale_bytes != 0 && options.scale_bytes % 4 == 0),
            "scale_order is column, which needs quantize, or scales of 4 bytes each, but scale_bytes={}.",
            options.scale_bytes);
    return;
  }
  require(options.quantize != Quantize::fp8_cast, "quantize is fp8_cast, which is only for combine_quantize.");
  require(can_be_summed(options.dtype), "quantize={} takes rows of f32, f16 or bf16, but dtype is {}.", format,
          dtype_name(options.dtype));
  require(options.scale_bytes == 0,
          "quantize={} makes its own scales, but scale_bytes={}. Use extra_bytes for other data.", format,
          options.scale_bytes);
}

void size_rows(Shape& shape, const MoeOptions& options) {
  shape.hidden = static_cast<std::uint32_t>(options.hidden);
  shape.input_bytes = shape.token_bytes = row_bytes(options.hidden, options.dtype);
  shape.scale_bytes = static_cast<std::uint32_t>(options.scale_bytes);
  shape.extra_bytes = static_cast<std::uint32_t>(options.extra_bytes);
  shape.result_bytes = row_bytes(options.hidden, combine_dtype_of(options));
  const QuantizedRow out{options.quantize, shape.hidden};
  if (options.quantize != Quantize::none) {
    shape.token_bytes = out.bytes_of(shape.hidden);
    shape.scale_bytes = out.scale_bytes();
  }
  if (options.scale_order == ScaleOrder::column) shape.column_bytes = out.is_mx() ? 1 : 4;
  if (options.combine_quantize != Quantize::none) {
    const std::uint32_t scale_bytes = QuantizedRow{options.combine_quantize, shape.hidden}.scale_bytes();
    shape.packed_scales = scale_bytes != 0 ? round_up(shape.hidden, 16) : 0;
    shape.packed_bytes = round_up(round_up(shape.hidden, 16) + scale_bytes, 32);
  }
}

}  // namespace

Dtype combine_dtype_of(const MoeOptions& options) {
  return options.combine_dtype.value_or(dtype_bits(options.dtype) < 16 ? Dtype::bf16 : options.dtype);
}

std::int64_t worst_case(const Shape& shape, int max_tokens) {
  const std::int64_t tokens = std::int64_t{shape.ranks} * max_tokens;
  if (shape.layout != Layout::experts) return tokens;
  const std::int64_t experts = shape.most_experts_yet;
  return round_up(tokens * std::min<std::int64_t>(shape.top_k, experts) + experts * (shape.alignment - 1),
                  shape.alignment);
}

Shape shape_of(std::span<const int> node_sizes, const MoeOptions& options) {
  const int ranks = check_nodes(node_sizes);
  check_sizes(options);
  check_layout(options);
  check_formats(options);
  Shape shape{};
  shape.ranks = ranks;
  shape.experts = options.num_experts;
  shape.top_k = options.top_k;
  shape.max_tokens = options.max_tokens;
  shape.layout = options.layout;
  shape.spread = spread_of(node_sizes);
  shape.bins = shape.by_expert() ? shape.experts : shape.spread.largest_node;
  shape.fan_out = shape.by_expert() || shape.spans_nodes() ? shape.top_k : std::min(shape.top_k, ranks);
  shape.tile_tokens = std::min(kMaxTileTokens, kPlanWords / shape.bins * kBundleTokens);
  shape.top_k_divisor = Divisor::of(shape.top_k);
  shape.ranks_divisor = Divisor::of(ranks);
  shape.alignment = options.alignment;
  shape.most_experts_yet = check_expert_ranks("MoeExchange", ranks_of_experts(ranks, options), shape.experts, ranks);
  shape.most_experts = shape.padded() ? shape.most_experts_yet : shape.experts;
  shape.dtype = options.dtype;
  shape.quantize = options.quantize;
  shape.combine_quantize = options.combine_quantize;
  shape.local_ids = options.local_ids;
  shape.zero_unused = options.zero_unused;
  size_rows(shape, options);
  if (shape.spans_nodes()) shape.staging_bytes = Staging(shape, 0).end;

  const std::int64_t capacity = options.capacity ? *options.capacity : worst_case(shape, shape.max_tokens);
  const std::int64_t rows = capacity * (shape.padded() ? shape.most_experts : 1);
  const std::int64_t slots = std::int64_t{ranks} * shape.max_tokens * std::min(shape.top_k, shape.experts);
  require(std::max(rows, slots) <= INT_MAX - 16,
          "{} ranks, max_tokens={}, top_k={} and {} rows of room could overflow the int32 offsets. Lower max_tokens or "
          "capacity.",
          ranks, shape.max_tokens, shape.top_k, rows);
  shape.capacity = static_cast<int>(capacity);
  shape.rows = static_cast<int>(rows);
  return shape;
}

std::string describe(const MoeOptions& options) {
  std::string text = fmt::format("num_experts={}, top_k={}, hidden={}, max_tokens={}, dtype={}, combine_dtype={}",
                                 options.num_experts, options.top_k, options.hidden, options.max_tokens,
                                 dtype_name(options.dtype), dtype_name(combine_dtype_of(options)));
  const auto add = [&](bool unusual, const char* name, const auto& value) {
    if (unusual) text += fmt::format(", {}={}", name, value);
  };
  add(options.scale_bytes != 0, "scale_bytes", options.scale_bytes);
  add(options.extra_bytes != 0, "extra_bytes", options.extra_bytes);
  add(options.layout != Layout::tokens, "layout", layout_name(options.layout));
  add(options.alignment != 1, "alignment", options.alignment);
  add(options.quantize != Quantize::none, "quantize", quantize_name(options.quantize));
  add(options.scale_order != ScaleOrder::row, "scale_order", "column");
  add(options.combine_quantize != Quantize::none, "combine_quantize", quantize_name(options.combine_quantize));
  add(options.capacity.has_value(), "capacity", options.capacity.value_or(0));
  add(options.local_ids, "local_ids", true);
  add(options.zero_unused, "zero_unused", true);
  add(options.buffers != 1, "buffers", options.buffers);
  return text;
}

std::size_t shared_bytes(const Shape& shape, int buffers) {
  return ControlOffsets::bytes(shape.ranks) + buffers * BufferOffsets(shape, 0).end;
}

std::size_t window_bytes(const Shape& shape, int buffers) {
  return round_up(shared_bytes(shape, buffers) + TableOffsets(shape, buffers).bytes, std::size_t{2} << 20);
}

std::vector<int> ranks_of_experts(int ranks, const MoeOptions& options) {
  std::vector<int> expert_ranks = options.expert_ranks;
  for (int rank = 0; options.expert_ranks.empty() && rank < ranks; ++rank) {
    expert_ranks.insert(expert_ranks.end(), options.num_experts / ranks + (rank < options.num_experts % ranks ? 1 : 0),
                        rank);
  }
  return expert_ranks;
}

int check_expert_ranks(std::string_view operation, const std::vector<int>& expert_ranks, int experts, int ranks) {
  if (std::ssize(expert_ranks) != experts) {
    throw InvalidArgument(
        fmt::format("{}: expert_ranks has {} entries, but num_experts={}.", operation, expert_ranks.size(), experts));
  }
  std::vector<int> counts(ranks);
  for (int expert = 0; expert < experts; ++expert) {
    const int rank = expert_ranks[expert];
    if (rank < 0 || rank >= ranks) {
      throw InvalidArgument(fmt::format("{}: expert_ranks[{}]={} is not in [0, {}).", operation, expert, rank, ranks));
    }
    ++counts[rank];
  }
  return std::ranges::max(counts);
}

}  // namespace detail::moe
}  // namespace warpwire
