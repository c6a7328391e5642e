#include "moe/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.hpp"
#include "moe_program.hpp"

namespace warpwire::detail::moe {
namespace {

// Shared memory for each warp's bulk copies, and a bound on what the kernels need beside it.
constexpr std::uint32_t kDispatchStagingBytes = 4096;
constexpr std::uint32_t kCombineStagingBytes = 6144;
constexpr std::size_t kOtherSharedBytes = 16 << 10;

constexpr std::size_t kFewestWarps = 8;
constexpr std::size_t kBytesPerWarp = 8 << 10;

struct Thresholds {
  std::size_t bytes_per_block;  ///< Less traffic than this does not pay for another block.
  std::size_t bulk_bytes;       ///< From so much traffic for each block, the bulk path is the faster.
  std::uint32_t max_piece_bytes;
};

// A CPU thread takes tens of microseconds to wake, and streaming stores pay once the rows outgrow its cache.
constexpr Thresholds kCpu{.bytes_per_block = 1 << 20, .bulk_bytes = 4 << 20, .max_piece_bytes = 1U << 30};
constexpr Thresholds kGpu{.bytes_per_block = 2 << 10, .bulk_bytes = 2 << 20, .max_piece_bytes = 4096};

}  // namespace

Scheduler::Scheduler(Backend& backend, const Shape& shape, Dtype combine_dtype, int max_blocks)
    : shape_(shape),
      max_blocks_(max_blocks),
      warps_(backend.device().max_warps),
      warp_size_(backend.device().warp_size) {
  const std::string path = setting("WARPWIRE_ROW_PATH").value_or("auto");
  if (path != "auto" && path != "vector" && path != "bulk") {
    throw InvalidArgument(fmt::format(R"(WARPWIRE_ROW_PATH="{}" is none of "auto", "vector" and "bulk".)", path));
  }
  const bool staging_fits = warp_size_ == 1 || backend.device().max_dynamic_shared >=
                                                   std::size_t{kCombineStagingBytes} * warps_ + kOtherSharedBytes;
  const auto load = [&](const std::string& name) {
    Kernels kernels{load_required(backend, moe_program(), (name + "_vector").c_str()), {}};
    if (path != "vector" && staging_fits) kernels.bulk = backend.load(moe_program(), (name + "_bulk").c_str());
    if (kernels.bulk) backend.allow_dynamic_shared(*kernels.bulk);
    return kernels;
  };
  dispatch_ = load("dispatch");
  combine_ = load(fmt::format("combine_{}", dtype_name(combine_dtype)));
  combine_weights_ = {load_required(backend, moe_program(), "combine_weights"), {}};
  save_routing_ = {load_required(backend, moe_program(), "save_routing"), {}};
  force_bulk_ = path == "bulk";
  if (force_bulk_ && !dispatch_.bulk) {
    throw Unsupported(fmt::format("WARPWIRE_ROW_PATH=bulk, but this build has no bulk kernels for {}. Unset it.",
                                  backend.device().name));
  }
}

Schedule Scheduler::dispatch(int tokens) const {
  const std::size_t row_bytes = shape_.token_bytes + shape_.scale_bytes + std::size_t{12} * shape_.top_k;
  return schedule(dispatch_, {tokens, shape_.token_bytes, row_bytes * tokens * (shape_.fan_out + 1),
                              shape_.scale_bytes != 0 ? 2 : 1, kDispatchStagingBytes});
}

Schedule Scheduler::combine(int tokens, std::int64_t copied_rows) const {
  const auto rows = static_cast<std::size_t>(std::int64_t{tokens} * (shape_.fan_out + 1) + 2 * copied_rows);
  return schedule(combine_, {tokens, shape_.result_bytes, rows * shape_.result_bytes, 0, kCombineStagingBytes});
}

Schedule Scheduler::combine_weights(int tokens, std::int64_t copied_rows) const {
  const auto row_bytes = static_cast<std::uint32_t>(shape_.top_k * sizeof(float));
  return schedule(combine_weights_,
                  {tokens, row_bytes, static_cast<std::size_t>(tokens + copied_rows) * row_bytes, 0, 0});
}

Schedule Scheduler::save_routing(std::size_t bytes) const { return schedule(save_routing_, {0, 1, bytes, 0, 0}); }

Schedule Scheduler::schedule(const Kernels& kernels, const Job& job) const {
  const bool on_cpu = warp_size_ == 1;
  const Thresholds& thresholds = on_cpu ? kCpu : kGpu;
  const auto blocks =
      static_cast<int>(std::clamp<std::size_t>(job.traffic_bytes / thresholds.bytes_per_block, 1, max_blocks_));
  const bool bulk = kernels.bulk && (force_bulk_ || job.traffic_bytes / blocks >= thresholds.bulk_bytes);

  // Rows are cut finely enough to give every warp a piece, in whole rounds of 16 bytes a lane.
  const auto pieces_wanted = static_cast<std::uint32_t>(std::max(1, blocks * warps_ / std::max(job.tokens, 1)));
  const auto pieces_allowed = static_cast<std::uint32_t>((1 << 30) / std::max(job.tokens, 1024));
  const std::uint32_t fewest_pieces = divide_up(job.row_bytes, thresholds.max_piece_bytes);
  const std::uint32_t piece_bytes =
      round_up(divide_up(job.row_bytes, std::min(pieces_allowed, std::max(pieces_wanted, fewest_pieces))),
               std::max(64, 16 * warp_size_));
  const auto pieces = static_cast<int>(divide_up(job.row_bytes, piece_bytes));
  const Cut cut{pieces, pieces + job.extra_parts, piece_bytes, bulk && !on_cpu ? job.staging_bytes : 0};

  // A small block starts and syncs sooner.
  const std::size_t parts_in_block = divide_up(static_cast<std::size_t>(job.tokens) * cut.parts, blocks);
  const std::size_t warps_wanted = std::max({parts_in_block, job.traffic_bytes / blocks / kBytesPerWarp, kFewestWarps});
  const auto warps = static_cast<int>(std::min<std::size_t>(warps_wanted, warps_));
  return {bulk ? *kernels.bulk : kernels.vector, {blocks, warps, std::size_t{cut.staging_bytes} * warps, true}, cut};
}

}  // namespace warpwire::detail::moe
