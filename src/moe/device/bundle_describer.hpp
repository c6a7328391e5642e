// A long batch of layout "tokens" is described a bundle of tokens at a time. A bundle's rows are neighbours on each
// rank, so the stores fill whole lines, where those for single tokens would each fill a part of one.
#pragma once

#include "moe/device/descriptions.hpp"
#include "moe/device/expert_groups.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// One warp's means of writing all that `describe_to_ranks` does but the routes. It also sends the side bytes, if the
/// cut has no part for them.
class BundleDescriber {
 public:
  /// `members` is the warp's own, in shared memory, with room for a bundle.
  WW_DEVICE BundleDescriber(const DispatchArguments& arguments, const Workspace& workspace, Divisor even,
                            const PeerTerms& peers, std::uint8_t* members)
      : arguments_(arguments), workspace_(workspace), even_(even), peers_(peers), members_(members) {}

  /// The block's warps share out its bundles in the planner's tile. Each has a job for each rank, and one to be kept.
  template <class Planner>
  WW_DEVICE void describe_tile(const Planner& planner, const Totals& totals) const {
    const Span own = bundles_of_block(arguments_.cut, arguments_.deal, arguments_.tokens);
    const Span tile = planner.bundles();
    const int first = own.begin > tile.begin ? own.begin : tile.begin;
    const int jobs_each = shape().ranks + 1;
    WW_NO_UNROLL
    for (int job = Warp{}.index(); job < (lesser(own.end, tile.end) - first) * jobs_each; job += Warp{}.count()) {
      const int bundle = first + job / jobs_each;
      const int rank = job % jobs_each;
      if (rank == shape().ranks) {
        keep(bundle * kBundleTokens);
      } else if (workspace_.takes_part(rank)) {
        const BundleRows rows = planner.rows_of(bundle, rank);
        describe(bundle * kBundleTokens, rows.marks, rank, rows.first + totals.before[rank]);
      }
    }
  }

 private:
  struct alignas(kGatheredUnitBytes) Unit {
    std::uint32_t words[kGatheredUnitBytes / 4];
  };

  WW_DEVICE const Shape& shape() const { return workspace_.shape; }

  WW_DEVICE void keep(int first_token) const {
    const RoutingOffsets kept(shape(), arguments_.tokens);
    for_each(Warp{}, lesser(kBundleTokens, arguments_.tokens - first_token) * shape().top_k, [&](int i) {
      SentSlot(arguments_, workspace_, even_, first_token * shape().top_k + i).keep(workspace_, kept);
    });
  }

  WW_DEVICE void describe(int first_token, std::uint32_t marks, int rank, std::size_t first_row) const {
    const Warp warp;
    const int top_k = shape().top_k;
    const int rows = list_members(marks);
    for_each(warp, rows, [&](int row) { show_source(workspace_, rank, first_row + row, first_token + members_[row]); });
    for_each(warp, rows * top_k, [&](int i) {
      const int row = shape().top_k_divisor.into(i);
      SentSlot(arguments_, workspace_, even_, (first_token + members_[row] - row) * top_k + i)
          .show(workspace_, peers_, rank, first_row * top_k + i);
    });
    if (arguments_.cut.parts != arguments_.cut.pieces) return;
    WW_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const std::byte* from = side == 0 ? arguments_.scales : arguments_.extra;
      const std::size_t bytes = side == 0 ? shape().scale_bytes : shape().extra_bytes;
      const std::size_t array = side == 0 ? workspace_.arrays.scales : workspace_.arrays.extra;
      if (from == nullptr) continue;
      gather(from + first_token * bytes, workspace_.at<std::byte>(rank, array, first_row * bytes), rows,
             static_cast<int>(bytes / sizeof(Unit)));
    }
  }

  WW_DEVICE int list_members(std::uint32_t marks) const {
    const Warp warp;
    int count = 0;
    warp.sync();
    WW_NO_UNROLL
    for (int member = warp.rank(); member - warp.rank() < kBundleTokens; member += kWarpSize) {
      const bool goes = member < kBundleTokens && (marks >> member & 1) != 0;
      const Warp::Tally tally = warp.tally(goes);
      if (goes) members_[count + tally.before] = static_cast<std::uint8_t>(member);
      count += tally.total;
    }
    warp.sync();
    return count;
  }

  /// Copies the members' rows, of so many units each, to neighbouring places.
  WW_DEVICE void gather(const std::byte* from, std::byte* to, int rows, int row_units) const {
    constexpr int kInFlight = kWarpSize == 1 ? 1 : 4;
    const int units = rows * row_units;
    if (units == 0) return;
    const Divisor by_row = Divisor::of(row_units);
    WW_NO_UNROLL
    for (int first = Warp{}.rank(); first < units; first += kInFlight * kWarpSize) {
      Unit values[kInFlight];
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int unit = lesser(first + i * kWarpSize, units - 1);
        const int row = by_row.into(unit);
        const std::byte* source = from + sizeof(Unit) * ((members_[row] - row) * row_units + unit);
        __builtin_memcpy(&values[i], __builtin_assume_aligned(source, sizeof(Unit)), sizeof(Unit));
      }
      WW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int unit = first + i * kWarpSize;
        if (unit < units) store_streaming(reinterpret_cast<Unit*>(to) + unit, values[i]);
      }
    }
  }

  const DispatchArguments& arguments_;
  const Workspace workspace_;
  const Divisor even_;
  const PeerTerms& peers_;
  std::uint8_t* members_;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
