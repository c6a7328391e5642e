#pragma once

#include "moe/device/workspace.hpp"
#include "warpwire/device/quantize.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::detail::moe {
inline namespace WW_TARGET {

/// Lives in shared memory.
struct SendLists {
  Route routes[kMaxWarps][kMaxRowFanOut];
  std::byte* places[kMaxWarps][kMaxRowFanOut];
  union {
    std::uint8_t leads[kMaxWarps][kMaxRowFanOut];    ///< In the expert layouts: the routes that rows take.
    std::uint8_t members[kMaxWarps][kBundleTokens];  ///< In layout "tokens": those of a bundle that go to one rank.
  };
};

/// One warp's means of sending a token's bytes, once to each rank, along routes that somebody else has worked out.
template <bool kByExpert, RowPath kPath>
class TokenSender {
 public:
  WW_DEVICE TokenSender(const DispatchArguments& arguments, const Workspace& workspace, SendLists& lists,
                        RowMover<kPath>& mover)
      : workspace_(workspace), arguments_(arguments), lists_(lists), mover_(mover) {}

  /// To be filled before each `take`.
  WW_DEVICE Route* routes() const { return lists_.routes[Warp{}.index()]; }

  /// The calls that follow are of this token. False if it goes nowhere.
  WW_DEVICE bool take(int token, int route_count) {
    token_ = token;
    count_ = route_count;
    if constexpr (kByExpert) {
      const Warp warp;
      count_ = 0;
      WW_NO_UNROLL
      for (int i = warp.rank(); i - warp.rank() < route_count; i += kWarpSize) {
        const bool leads = i < route_count && routes()[i].rank >= 0 && routes()[i].lead == i;
        const Warp::Tally tally = warp.tally(leads);
        if (leads) lists_.leads[warp.index()][count_ + tally.before] = static_cast<std::uint8_t>(i);
        count_ += tally.total;
      }
      warp.sync();
    }
    return count_ != 0;
  }

  WW_DEVICE void copy_piece(int piece) {
    const std::uint32_t start = piece * arguments_.cut.piece_size;
    copy(arguments_.x + start, arrays().tokens + start, shape().token_bytes,
         lesser(arguments_.cut.piece_size, shape().token_bytes - start));
  }

  WW_DEVICE void quantize_piece(int piece) {
    if (shape().dtype == Dtype::bf16) return quantize_piece_of<Bfloat16>(piece);
    shape().dtype == Dtype::f16 ? quantize_piece_of<Half>(piece) : quantize_piece_of<float>(piece);
  }

  /// The caller's scales, and the extra bytes.
  WW_DEVICE void copy_side_bytes() {
    WW_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const std::byte* from = side == 0 ? arguments_.scales : arguments_.extra;
      const std::uint32_t bytes = side == 0 ? shape().scale_bytes : shape().extra_bytes;
      if (from != nullptr) copy(from, side == 0 ? arrays().scales : arrays().extra, bytes, bytes);
    }
  }

  WW_DEVICE void count_rows() const {
    Counters* counters = workspace_.counters();
    if (counters == nullptr) return;
    for_each(Warp{}, count_, [&](int i) { device_add(&counters[lead(i).rank].dispatch_rows, std::uint64_t{1}); });
  }

 private:
  WW_DEVICE const Shape& shape() const { return workspace_.shape; }
  WW_DEVICE const BufferOffsets& arrays() const { return workspace_.arrays; }
  WW_DEVICE Route lead(int i) const { return routes()[kByExpert ? lists_.leads[Warp{}.index()][i] : i]; }

  WW_DEVICE std::byte* place(int i, std::size_t offset, std::size_t row_bytes) const {
    const Route route = lead(i);
    return workspace_.at<std::byte>(route.rank, offset, route.row * row_bytes);
  }

  WW_DEVICE std::byte* const* places(std::size_t offset, std::size_t row_bytes) const {
    const Warp warp;
    std::byte** list = lists_.places[warp.index()];
    warp.sync();
    for_each(warp, count_, [&](int i) { list[i] = place(i, offset, row_bytes); });
    warp.sync();
    return list;
  }

  WW_DEVICE void copy(const std::byte* rows, std::size_t offset, std::size_t row_bytes, std::uint32_t bytes) {
    // In the expert layouts the receiver reads them again at once.
    mover_.template copy<kByExpert ? Reuse::likely : Reuse::unlikely>(rows + token_ * row_bytes,
                                                                      places(offset, row_bytes), count_, bytes);
  }

  template <class T>
  WW_DEVICE void quantize_piece_of(int piece) {
    const std::uint32_t first = piece * arguments_.cut.piece_size;
    quantize_row<T>(shape().quantize, arguments_.x + static_cast<std::size_t>(token_) * shape().input_bytes,
                    {shape().hidden, first, lesser(arguments_.cut.piece_size, shape().hidden - first)},
                    places(arrays().tokens, shape().token_bytes), count_,
                    [&](int i) { return place(i, arrays().scales, shape().scale_bytes); });
  }

  const Workspace workspace_;
  const DispatchArguments& arguments_;
  SendLists& lists_;
  RowMover<kPath>& mover_;
  int token_ = 0;
  int count_ = 0;
};

}  // namespace WW_TARGET
}  // namespace warpwire::detail::moe
