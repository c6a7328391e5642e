#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/router_log.hpp"
#include "warpwire/moe.hpp"

namespace warpwire::bench {

/// The benchmark's flags.
struct Request {
  std::string model = "deepseek-v3";
  std::optional<int> experts;
  std::optional<int> top_k;
  std::optional<int> hidden;
  std::vector<int> tokens;
  std::string dtype = "fp8";
  std::string layout = "tokens";
  std::optional<int> capacity;
  bool quantize = false;  ///< Whether dispatch takes bf16, and makes the fp8 itself.
  bool halves = false;    ///< Whether the round trip is also timed in halves.
  bool copy_in = false;   ///< Likewise with the results outside `output`.
  bool tail = false;      ///< Likewise one by one.
  std::optional<int> blocks;
  std::string routing_file;
};

/// A request that has been checked, with its defaults filled in.
struct Config {
  MoeOptions options_for(int tokens_per_rank) const;
  bool by_expert() const { return shape.layout != Layout::tokens; }
  std::size_t token_bytes() const;
  std::size_t result_bytes() const;

  Request request;
  MoeOptions shape;  ///< All but `max_tokens`.
  std::optional<Choices> log;
};

std::vector<std::string> model_names();
std::vector<std::string> dtype_names();
std::vector<std::string> layout_names();

/// Throws InvalidArgument.
Config resolve(const Request& request, int ranks);

}  // namespace warpwire::bench
