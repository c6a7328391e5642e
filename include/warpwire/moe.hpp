#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "warpwire/communicator.hpp"
#include "warpwire/dtype.hpp"

namespace warpwire {

namespace detail {
class Exchange;
struct RoutingState;
}  // namespace detail

/// The shape of an exchange. All but `blocks` must be the same on every rank.
struct MoeOptions {
  int num_experts = 0;
  int top_k = 0;
  int hidden = 0;
  int max_tokens = 0;  ///< The most tokens that one rank passes to one dispatch.
  Dtype dtype = Dtype::bf16;
  /// f32, f16 or bf16. By default `dtype`, or bf16 where that is narrower than 16 bits.
  std::optional<Dtype> combine_dtype{};
  int scale_bytes = 0;  ///< Opaque bytes that travel with each token.
  /// An upper bound on the SMs (threads, on the CPU) to use. By default the rank's share of its device.
  std::optional<int> blocks{};
};

/// `count` rows that lie end to end in device memory. `data` may be null if there are none.
struct Rows {
  const void* data = nullptr;
  std::int64_t count = 0;
};

/// [tokens, top_k] expert ids in device memory, as int32 or int64. An id of -1 skips its slot.
struct ExpertIds {
  ExpertIds() = default;
  ExpertIds(std::nullptr_t /*no_tokens*/) {}
  ExpertIds(const std::int32_t* ids) : data(ids) {}
  ExpertIds(const std::int64_t* ids) : data(ids), dtype(Dtype::i64) {}

  const void* data = nullptr;
  Dtype dtype = Dtype::i32;
};

/// Where the tokens of one dispatch went. A `Dispatched` converts to one that is valid as long as it is;
/// `Dispatched::routing` makes one that lasts.
class Routing {
 private:
  friend class detail::Exchange;
  friend struct Dispatched;

  std::shared_ptr<const detail::RoutingState> state_;
  std::uint64_t serial_ = 0;
  int tokens_ = 0;
  Dtype id_dtype_ = Dtype::i32;
};

/// What a rank received: device arrays that are valid until the exchange's next dispatch. There is one row for each
/// token that has an expert here, ordered by source rank, then by token.
struct Dispatched : Routing {
  void* tokens = nullptr;               ///< [capacity, hidden]
  void* scales = nullptr;               ///< [capacity, scale_bytes], or null
  const std::int32_t* count = nullptr;  ///< The rows received.
  /// [capacity, top_k], of the input's dtype. Other ranks' slots, and rows past `count`, hold -1.
  ExpertIds expert_ids{};
  /// [capacity, top_k], 0 where the id is -1. Null if this rank sent tokens with no weights.
  const float* weights = nullptr;
  const std::int32_t* source = nullptr;          ///< [capacity, 2]: each row's rank and token index.
  const std::int32_t* expert_counts = nullptr;   ///< [local experts]: the distinct tokens of each.
  const std::int32_t* expert_offsets = nullptr;  ///< [local experts + 1]: the running sum of those.
  /// [capacity, hidden] of the combine dtype. Experts may write here until the first combine, which then copies
  /// nothing.
  void* output = nullptr;

  /// A copy of the routing that outlives this dispatch. It allocates, so it cannot be captured in a graph.
  Routing routing(OptionalStream stream = {}) const;
};

struct DispatchOptions {
  const float* weights = nullptr;  ///< [tokens, top_k]. They are only delivered.
  const void* scales = nullptr;    ///< [tokens, scale_bytes]
  OptionalStream stream{};
};

struct CombineOptions {
  OptionalStream stream{};
};

/// The token exchange of a mixture-of-experts layer. Its calls are collective and stream-ordered, and may be
/// captured in a graph. Calls on different streams must be ordered by the caller.
class MoeExchange {
 public:
  /// Collective.
  MoeExchange(Communicator& comm, const MoeOptions& options);
  MoeExchange(MoeExchange&& other) noexcept;
  MoeExchange& operator=(MoeExchange&& other) noexcept;
  MoeExchange(const MoeExchange&) = delete;
  MoeExchange& operator=(const MoeExchange&) = delete;
  ~MoeExchange();

  /// The device memory that an exchange takes on each rank.
  static std::size_t bytes_needed(int ranks, const MoeOptions& options);

  /// The rows of room on each rank.
  std::int64_t capacity() const;
  /// This rank's experts. They lie in contiguous runs, and the first `num_experts % ranks` ranks have one more.
  std::vector<int> local_experts() const;

  /// Sends each row of `x`, [tokens, hidden], once to each rank that has one of its experts.
  Dispatched dispatch(Rows x, ExpertIds expert_ids, const DispatchOptions& options = {});
  /// Sends new rows along a saved routing.
  Dispatched dispatch(Rows x, const Routing& routing, const DispatchOptions& options = {});

  /// Takes one row of `y` for each received row, and writes each token's sum to `out`, [tokens, hidden].
  /// It sums in f32, in rank order, and rounds once. `y` may end after the last row in use.
  void combine(Rows y, const Routing& got, void* out, const CombineOptions& options = {});
  /// Takes f32 rows shaped like `Dispatched::weights` home. `out`, [tokens, top_k], gets each slot's value, or 0.
  void combine_weights(Rows g, const Routing& got, float* out, const CombineOptions& options = {});

  /// Local, and never waits. The memory is freed once no Dispatched refers to it.
  void close() noexcept;

 private:
  detail::Exchange& exchange() const;

  std::unique_ptr<detail::Exchange> exchange_;
};

}  // namespace warpwire
