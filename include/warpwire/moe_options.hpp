// How an exchange is shaped. docs/moe.md says which options suit which work.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "warpwire/dtype.hpp"
#include "warpwire/quantize.hpp"

namespace warpwire {

class Window;

/// The order of the received rows. Within a group they are ordered by source rank, then by token.
enum class Layout {
  tokens,          ///< [capacity, hidden]: one row for each token that has an expert here, in one group.
  experts,         ///< [capacity, hidden]: a group for each expert, which starts at a multiple of `alignment`.
  experts_padded,  ///< [local experts, capacity, hidden]
};

std::string_view layout_name(Layout layout);

enum class ScaleOrder { row, column };

/// All but `blocks` and `counters` must be the same on every rank.
struct MoeOptions {
  int num_experts = 0;
  int top_k = 0;
  int hidden = 0;
  int max_tokens = 0;  ///< The most tokens that one rank passes to one dispatch.
  Dtype dtype = Dtype::bf16;
  /// f32, f16 or bf16. By default `dtype`, or bf16 where that is narrower than 16 bits.
  std::optional<Dtype> combine_dtype{};
  int scale_bytes = 0;  ///< Opaque bytes that travel with each token.
  int extra_bytes = 0;  ///< Likewise.
  Layout layout = Layout::tokens;
  int alignment = 1;
  /// Dispatch takes `dtype` rows, and delivers them in this format with their scales. Any but `fp8_cast`.
  Quantize quantize = Quantize::none;
  ScaleOrder scale_order = ScaleOrder::row;
  /// The results travel back in this format: `fp8_cast` or `fp8_block128`.
  Quantize combine_quantize = Quantize::none;
  /// Rows of room, for each expert in `experts_padded`. By default the worst case.
  std::optional<int> capacity{};
  /// The rank of each expert. By default contiguous runs, of which the first `num_experts % ranks` are one longer.
  std::vector<int> expert_ranks{};
  bool local_ids = false;    ///< Received ids are places in `local_experts()`.
  bool zero_unused = false;  ///< Each dispatch zeroes the rows that it does not use.
  /// An upper bound on the SMs (threads, on the CPU) that a call uses. By default the rank's share of its device,
  /// which on a GPU is divided among the buffers, and leaves room for other kernels if ranks share it.
  std::optional<int> blocks{};
  int buffers = 1;  ///< Independent sets of buffers, one for each micro-batch in flight.
  /// A window from `allocate` to work in, which only exchanges write to. Creation is then local, allocates nothing
  /// and is legal during capture.
  const Window* memory = nullptr;
  bool counters = false;  ///< Whether to keep what `MoeExchange::counters` shows.
};

}  // namespace warpwire
