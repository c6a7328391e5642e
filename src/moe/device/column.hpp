#pragma once

#include "moe/device/workspace.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

struct BinSum {
  std::uint32_t before;  ///< From the lower ranks.
  std::uint32_t rows;
};

/// Waits for what each rank has posted of one bin, in an array of [source][kMaxBins] mailboxes, and adds that up. It
/// clears `ok` if it gives up, and does nothing without.
WW_DEVICE BinSum sum_column(const Workspace& workspace, std::size_t mailboxes, int bin, Operation operation, bool& ok) {
  // Looking at several sources at once saves a trip for each, so the wait for one comes only after some such looks.
  constexpr int kInFlight = 8;
  constexpr int kLooks = kKernelsAreFenced ? 32 : 1;
  const int ranks = workspace.shape.ranks;
  const auto* column = workspace.mine<Mailbox>(mailboxes, bin);
  BinSum sum{0, 0};
  int looks = 0;
  WW_NO_UNROLL
  for (int first = 0; ok && first < ranks;) {
    const std::uint32_t wanted = workspace.taking_part(first, lesser(kInFlight, ranks - first));
    Mailbox copies[kInFlight];
    WW_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      copies[i] = column[std::ptrdiff_t{first + i} * kMaxBins].copy_if((wanted >> i & 1) != 0);
    BinSum more = sum;
    int late = -1;
    WW_UNROLL
    for (int i = kInFlight - 1; i >= 0; --i) {
      const Post post = copies[i].held(operation.call);
      if (!post.arrived && (wanted >> i & 1) != 0) late = first + i;
      more.rows += post.message;
      more.before += first + i < workspace.comm.rank() ? post.message : 0;
    }
    if (late < 0) {
      sum = more;
      first += kInFlight;
    } else if (++looks >= kLooks) {
      ok = workspace.comm.wait_post(column[std::ptrdiff_t{late} * kMaxBins], late, operation.call, operation).arrived;
    }
  }
  return sum;
}

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
