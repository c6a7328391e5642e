#pragma once

#include <array>

#include "support/device.hpp"
#include "support/reference.hpp"

namespace warpwire::test {

inline constexpr std::array kLayouts{Layout::tokens, Layout::experts, Layout::experts_padded};

struct Manner {
  bool wide_ids = false;
  bool weights = true;
  bool in_output = true;  ///< Whether the experts write into `Dispatched::output`.
  std::size_t skew = 0;   ///< Bytes by which the caller's rows are moved off their alignment.
  bool halves = false;    ///< The inputs are spoilt between them.
  bool into_out = false;  ///< Whether the rows go to an array of the caller's.
  bool weighted = false;  ///< Of the combine.
  int biases = 0;
  int buffer = 0;
  std::optional<int> max_tokens{};
};

/// One rank's exchange, with the arrays that a caller needs, and comparisons with the reference.
class MoeRig {
 public:
  MoeRig(Communicator& communicator, const MoeOptions& shape, Manner how = {});

  /// A whole round. Outputs are poisoned first, and every element is compared.
  Dispatched round(const Batch& batch);

  void upload_inputs(const Batch& batch);
  Dispatched dispatch(int tokens, OptionalStream stream = {});
  DispatchOptions dispatch_options(int tokens, OptionalStream stream = {}) const;
  ExpertIds typed_ids(int tokens) const;
  /// Poisons the rows that the next dispatch will fill.
  void spoil(const Dispatched& got);
  void expect_received(const Batch& batch, const Dispatched& got);
  /// Puts the experts' results where `combine` will take them from, and poisons `out`.
  void upload_results(const Batch& batch, const Dispatched& got);
  void combine(const Dispatched& got, OptionalStream stream = {});
  CombineOptions combine_options(OptionalStream stream = {}) const;
  void expect_sums(const Batch& batch);

  Communicator& comm;
  MoeOptions options;
  Manner manner;
  Kernels kernels;
  MoeExchange moe;
  std::size_t result_bytes = 0;
  std::byte* x = nullptr;
  std::byte* scales = nullptr;
  std::byte* extra = nullptr;
  std::byte* ids = nullptr;
  std::byte* weights = nullptr;
  std::byte* taken = nullptr;
  std::byte* factors = nullptr;
  std::array<std::byte*, 2> biases{};
  std::byte* y = nullptr;
  std::byte* out = nullptr;

 private:
  Bytes scales_by_row(const Batch& batch, const Dispatched& got);

  std::int64_t rows_ = 0;  ///< Of `y` and `taken`.
  std::size_t token_bytes_ = 0;
  std::size_t scale_bytes_ = 0;
  std::size_t input_bytes_ = 0;
  View arrays_;
  std::optional<Dispatched> last_;
};

/// Runs each batch of token counts in turn on one exchange, with a rank for each count.
void check_rounds(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner = {},
                  const Router& router = {});

/// The same from graphs, one for each set of token counts, with every third round made eagerly. Each graph names the
/// tightest `max_tokens`. `router_of(round)` may be empty.
void check_graphs(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner,
                  const std::function<Router(int)>& router_of = {});

inline std::size_t bytes_needed(const Communicator& comm, const MoeOptions& options) {
  return MoeExchange::bytes_needed_across(detail::state_of(comm)->membership().node_sizes(), options);
}

/// Reads what the library's own copy would refuse to, after an error.
template <class T = std::int32_t>
std::vector<T> peek(Communicator& comm, const void* data, std::size_t count) {
  std::vector<T> values(count);
  backend_of(comm).copy(values.data(), data, count * sizeof(T), comm.stream());
  return values;
}

/// Each rank finds a disagreement itself or hears of it from another, whichever comes first.
void expect_disagreement(const std::function<void()>& call, const std::string& phrase);

}  // namespace warpwire::test
