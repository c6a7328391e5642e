#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "warpwire/communicator.hpp"
#include "warpwire/moe_options.hpp"

namespace warpwire {

namespace detail {
class Exchange;
struct RoutingState;
}  // namespace detail

/// `count` rows that lie end to end in device memory. `data` may be null if there are none.
struct Rows {
  const void* data = nullptr;
  std::int64_t count = 0;
};

/// Room for `count` rows in device memory.
struct RowBuffer {
  void* data = nullptr;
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
  int max_tokens_ = 0;  ///< What the call named, or 0.
  int buffer_ = 0;
  Dtype id_dtype_ = Dtype::i32;
};

/// What a rank received: device arrays that are valid until the buffer's next dispatch.
struct Dispatched : Routing {
  std::int64_t capacity = 0;  ///< The exchange's, or less where the call named a `max_tokens`.
  std::int64_t rows = 0;      ///< `capacity`, times the local experts in `experts_padded`.

  void* tokens = nullptr;  ///< [rows, hidden], or the call's `out`.
  void* scales = nullptr;  ///< Those of each row, or null.
  /// 0 for scales in row order. Else the elements from a column to the next: `capacity`, rounded up to 16 bytes. In
  /// `experts_padded` each expert has its own columns.
  std::int64_t scale_stride = 0;
  void* extra = nullptr;                ///< [rows, extra_bytes], or null
  const std::int32_t* count = nullptr;  ///< The rows in use.
  /// Layout `tokens` only: [rows, top_k], of the input's dtype. Other ranks' slots, and rows past `count`, hold -1.
  ExpertIds expert_ids{};
  /// Layout `tokens`: [rows, top_k], 0 where the id is -1. Else [rows], summed over repeated slots. Null if this rank
  /// sent tokens with no weights.
  const float* weights = nullptr;
  const std::int32_t* source = nullptr;         ///< [rows, 2]: each row's rank and token index.
  const std::int32_t* expert_counts = nullptr;  ///< [local experts]: the distinct tokens of each.
  /// [local experts + 1]: where each one's group starts, or in layout `tokens` the running sum of the counts.
  const std::int32_t* expert_offsets = nullptr;
  /// The expert layouts only: [local experts], the row after each group's last in use.
  const std::int32_t* expert_ends = nullptr;
  /// Layout `tokens` only: [ranks + 1], where each rank's rows start, and then `count`.
  const std::int32_t* source_offsets = nullptr;
  /// [rows, hidden] of the combine dtype. Experts may write here until the first combine, which then copies nothing.
  void* output = nullptr;

  /// A copy of the routing that outlives this dispatch. It allocates, so it cannot be captured in a graph.
  Routing routing(OptionalStream stream = {}) const;
};

struct DispatchOptions {
  const float* weights = nullptr;  ///< [tokens, top_k]. They are only delivered.
  const void* scales = nullptr;    ///< [tokens, scale_bytes]
  const void* extra = nullptr;     ///< [tokens, extra_bytes]
  int buffer = 0;
  /// A tighter bound for this call, the same on all ranks. By default that of a saved routing's own dispatch.
  std::optional<int> max_tokens{};
  /// Takes the rows in use. With too few for them, every rank gets CapacityExceeded.
  std::optional<RowBuffer> out{};
  OptionalStream stream{};
};

struct CombineOptions {
  const float* weights = nullptr;     ///< Expert layouts only: [tokens, top_k], a factor for each slot's row.
  std::array<const void*, 2> bias{};  ///< [tokens, hidden] each, or null. Either may be `out` itself.
  OptionalStream stream{};
};

/// A dispatch whose send half has been queued.
class PendingDispatch {
 private:
  friend class detail::Exchange;

  Dispatched got_;
  std::optional<RowBuffer> out_;
};

/// A combine whose send half has been queued.
class PendingCombine {
 private:
  friend class detail::Exchange;

  Routing routing_;
  CombineOptions options_;
  void* out_ = nullptr;
  std::uint64_t serial_ = 0;
};

/// What this rank has moved to and from one peer, and how long it has waited for it.
struct PeerCounters {
  std::uint64_t dispatch_rows = 0;   ///< Written to the peer.
  std::uint64_t dispatch_bytes = 0;  ///< Of those rows, with their scales and extra bytes.
  std::uint64_t combine_rows = 0;    ///< Read from the peer.
  std::uint64_t combine_bytes = 0;
  std::uint64_t wait_ns = 0;
  /// All that this rank has put to a peer on another node: rows, their descriptions, and flags.
  std::uint64_t network_transfers = 0;
  std::uint64_t network_bytes = 0;
};

/// The token exchange of a mixture-of-experts layer. Its calls are collective and stream-ordered, and may be
/// captured in a graph. Calls on different streams must be ordered by the caller, unless they use different buffers.
class MoeExchange {
 public:
  /// Collective, unless it is given `memory`.
  MoeExchange(Communicator& comm, const MoeOptions& options);
  MoeExchange(MoeExchange&& other) noexcept;
  MoeExchange& operator=(MoeExchange&& other) noexcept;
  MoeExchange(const MoeExchange&) = delete;
  MoeExchange& operator=(const MoeExchange&) = delete;
  ~MoeExchange();

  /// The device memory that an exchange takes on each rank of one node.
  static std::size_t bytes_needed(int ranks, const MoeOptions& options);
  /// The same for nodes with so many ranks each.
  static std::size_t bytes_needed_across(const std::vector<int>& node_sizes, const MoeOptions& options);

  /// The rows of room on each rank.
  std::int64_t capacity() const;
  /// This rank's experts. In rising order.
  std::vector<int> local_experts() const;
  /// [local experts] in device memory: the tokens of each, over all dispatches but those along a saved routing. The
  /// caller may zero it.
  std::int64_t* expert_totals() const;
  /// Moves the experts and zeroes their totals, once the stream's work is done. Every rank calls it between the same
  /// two steps. Captured graphs follow the change.
  void set_expert_ranks(const std::vector<int>& expert_ranks, OptionalStream stream = {});
  /// For each rank, since the exchange was created with `counters`. It waits for the stream.
  std::vector<PeerCounters> counters(OptionalStream stream = {}) const;

  /// Sends each row of `x`, [tokens, hidden], once to each rank that has one of its experts.
  Dispatched dispatch(Rows x, ExpertIds expert_ids, const DispatchOptions& options = {});
  /// Sends new rows along a saved routing.
  Dispatched dispatch(Rows x, const Routing& routing, const DispatchOptions& options = {});

  /// Takes one row of `y` for each received row, and writes each token's sum to `out`, [tokens, hidden]. It sums in
  /// f32, in a fixed order, and rounds once, or across nodes each node's sum first. `y` may end after the last row in
  /// use.
  void combine(Rows y, const Routing& got, void* out, const CombineOptions& options = {});
  /// Takes f32 rows shaped like `Dispatched::weights` home. `out`, [tokens, top_k], gets each slot's value, or 0.
  void combine_weights(Rows g, const Routing& got, float* out, OptionalStream stream = {});

  // The calls in two halves, between which the exchange holds no SM and the buffer takes no other call. Inputs may be
  // overwritten once the send half has run, and `out` is the exchange's until the receive half has.
  [[nodiscard]] PendingDispatch dispatch_send(Rows x, ExpertIds expert_ids, const DispatchOptions& options = {});
  [[nodiscard]] PendingDispatch dispatch_send(Rows x, const Routing& routing, const DispatchOptions& options = {});
  Dispatched dispatch_recv(const PendingDispatch& sent, OptionalStream stream = {});
  [[nodiscard]] PendingCombine combine_send(Rows y, const Routing& got, void* out, const CombineOptions& options = {});
  void combine_recv(const PendingCombine& sent, OptionalStream stream = {});

  /// Local, and never waits. The memory is freed once no Dispatched refers to it.
  void close() noexcept;

 private:
  detail::Exchange& exchange() const;

  std::unique_ptr<detail::Exchange> exchange_;
};

}  // namespace warpwire
