#pragma once

#include "support/device.hpp"
#include "support/reference.hpp"

namespace warpwire::test {

struct Manner {
  bool wide_ids = false;
  bool weights = true;
  bool in_output = true;  ///< Whether the experts write into `Dispatched::output`.
  std::size_t skew = 0;   ///< Bytes by which the caller's rows are moved off their alignment.
};

/// One rank's exchange, with the arrays that a caller needs, and comparisons with the reference.
class MoeRig {
 public:
  MoeRig(Communicator& communicator, const MoeOptions& shape, Manner how = {});

  /// A whole round. Outputs are poisoned first, and every element is compared.
  Dispatched round(const Batch& batch);

  void upload_inputs(const Batch& batch);
  Dispatched dispatch(int tokens, OptionalStream stream = {});
  void expect_received(const Batch& batch, const Dispatched& got);
  /// Puts the experts' results where `combine` will take them from, and poisons `out`.
  void upload_results(const Batch& batch, const Dispatched& got);
  void combine(const Dispatched& got, OptionalStream stream = {});
  void expect_sums(const Batch& batch);

  Communicator& comm;
  MoeOptions options;
  Manner manner;
  Kernels kernels;
  MoeExchange moe;
  std::size_t result_bytes;
  std::byte* x = nullptr;
  std::byte* scales = nullptr;
  std::byte* ids = nullptr;
  std::byte* weights = nullptr;
  std::byte* y = nullptr;
  std::byte* out = nullptr;

 private:
  View arrays_;
  std::optional<Dispatched> last_;
};

/// Runs each batch of token counts in turn on one exchange, with a rank for each count.
void check_rounds(const MoeOptions& options, const std::vector<std::vector<int>>& token_counts, Manner manner = {},
                  const Router& router = {});

}  // namespace warpwire::test
