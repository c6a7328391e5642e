// Chooses how a call is spread over the device. Nothing here changes a result.
#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "moe/arguments.hpp"
#include "warpwire/dtype.hpp"

namespace warpwire::detail::moe {

struct Schedule {
  KernelEntry kernel;
  LaunchShape launch;
  Cut cut;
};

class Scheduler {
 public:
  Scheduler() = default;
  /// Loads the kernels. WARPWIRE_ROW_PATH may force one kind.
  Scheduler(Backend& backend, const Shape& shape, Dtype combine_dtype, int max_blocks);

  Schedule dispatch(int tokens) const;
  /// `copied_rows` bounds the rows that are first copied into the workspace.
  Schedule combine(int tokens, std::int64_t copied_rows) const;
  Schedule combine_weights(int tokens, std::int64_t copied_rows) const;
  Schedule save_routing(std::size_t bytes) const;

 private:
  struct Kernels {
    KernelEntry vector;
    std::optional<KernelEntry> bulk;
  };

  struct Job {
    int tokens;
    std::uint32_t row_bytes;
    std::size_t traffic_bytes;  ///< About what the whole call reads and writes.
    int extra_parts;            ///< For each token, beside the pieces of its row.
    std::uint32_t staging_bytes;
  };

  Schedule schedule(const Kernels& kernels, const Job& job) const;

  Shape shape_{};
  int max_blocks_ = 1;
  int warps_ = 1;
  int warp_size_ = 1;
  bool force_bulk_ = false;
  Kernels dispatch_{};
  Kernels combine_{};
  Kernels combine_weights_{};
  Kernels save_routing_{};
};

}  // namespace warpwire::detail::moe
