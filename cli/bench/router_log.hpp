#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace warpwire::bench {

/// A router's output for a run of tokens. Both arrays are [tokens, top_k].
struct Choices {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

/// Reads JSON Lines: records with `topk_ids` and, optionally, `topk_weights`. Other records are passed over.
/// Throws InvalidArgument, which names the line of a bad record.
Choices read_router_log(const std::string& path, int experts, int top_k);

/// The same, from a file's bytes. `name` is for errors.
Choices parse_router_log(std::string_view bytes, const std::string& name, int experts, int top_k);

}  // namespace warpwire::bench
