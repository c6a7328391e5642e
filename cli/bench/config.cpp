#include "bench/config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "base/arithmetic.hpp"

namespace warpwire::bench {
namespace {

struct Model {
  const char* name;
  int experts;
  int top_k;
  int hidden;
};

constexpr std::array<Model, 6> kModels{{{"deepseek-v3", 256, 8, 7168},
                                        {"kimi-k2", 384, 8, 7168},
                                        {"qwen3-235b", 128, 8, 4096},
                                        {"mixtral", 8, 2, 4096},
                                        {"olmoe", 64, 8, 2048},
                                        {"gpt-oss", 128, 4, 2880}}};

struct Format {
  const char* name;
  Dtype dtype;
  int values_per_scale;
  int bytes_per_scale;
};

constexpr std::array<Format, 5> kFormats{{{"fp8", Dtype::fp8_e4m3, 128, 4},
                                          {"fp4", Dtype::fp4, 32, 1},
                                          {"bf16", Dtype::bf16, 1, 0},
                                          {"f16", Dtype::f16, 1, 0},
                                          {"f32", Dtype::f32, 1, 0}}};

struct NamedLayout {
  const char* name;
  Layout layout;
};

constexpr std::array<NamedLayout, 3> kLayouts{
    {{"tokens", Layout::tokens}, {"experts", Layout::experts}, {"experts_padded", Layout::experts_padded}}};

template <class Table>
std::vector<std::string> names_in(const Table& table) {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

template <class Table>
const auto& find_in(const Table& table, const std::string& name) {
  for (const auto& entry : table) {
    if (name == entry.name) return entry;
  }
  throw InvalidArgument(fmt::format("\"{}\" is none of {}.", name, fmt::join(names_in(table), ", ")));
}

}  // namespace

std::vector<std::string> model_names() { return names_in(kModels); }
std::vector<std::string> dtype_names() { return names_in(kFormats); }
std::vector<std::string> layout_names() { return names_in(kLayouts); }

MoeOptions Config::options_for(int tokens_per_rank) const {
  MoeOptions options = shape;
  options.max_tokens = tokens_per_rank;
  return options;
}

std::size_t Config::token_bytes() const { return static_cast<std::size_t>(shape.hidden) * dtype_bits(shape.dtype) / 8; }
std::size_t Config::result_bytes() const { return static_cast<std::size_t>(shape.hidden) * 2; }

Config resolve(const Request& request, int ranks) {
  const Model& model = find_in(kModels, request.model);
  const Format& format = find_in(kFormats, request.dtype);
  Config config{request,
                {.num_experts = request.experts.value_or(model.experts),
                 .top_k = request.top_k.value_or(model.top_k),
                 .hidden = request.hidden.value_or(model.hidden),
                 .dtype = format.dtype,
                 .combine_dtype = Dtype::bf16,
                 .layout = find_in(kLayouts, request.layout).layout,
                 .capacity = request.capacity,
                 .blocks = request.blocks},
                std::nullopt};
  if (request.quantize && format.dtype != Dtype::fp8_e4m3) {
    throw InvalidArgument(fmt::format("--quantize makes fp8, but --dtype is {}.", request.dtype));
  }
  MoeOptions& shape = config.shape;
  MoeExchange::bytes_needed(ranks, config.options_for(1));
  shape.scale_bytes = detail::divide_up(shape.hidden, format.values_per_scale) * format.bytes_per_scale;
  for (const int tokens : request.tokens) MoeExchange::bytes_needed(ranks, config.options_for(tokens));
  if (!request.routing_file.empty()) {
    config.log = read_router_log(request.routing_file, shape.num_experts, shape.top_k);
  } else if (shape.top_k > shape.num_experts) {
    throw InvalidArgument(
        fmt::format("{} distinct experts cannot be chosen from {}. Lower --top-k.", shape.top_k, shape.num_experts));
  }
  return config;
}

}  // namespace warpwire::bench
