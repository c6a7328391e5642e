// Rounds of puts or gets between ranks 0 and 1, or of barriers among all, timed inside the kernel.
#pragma once

#include "bench/device/channel_arguments.hpp"
#include "warpwire/device/channel.hpp"

namespace warpwire::bench {
inline namespace WW_TARGET {

template <class Group>
class Rounds {
 public:
  WW_DEVICE explicit Rounds(const ChannelArguments& arguments) : a_(arguments), comm_(arguments.comm) {}

  WW_DEVICE void barriers() const {
    time([&](std::uint64_t) { return comm_.barrier(group_); });
  }

  WW_DEVICE void batches() const {
    time([&](std::uint64_t signals) { return take_round(signals); });
  }

  /// A batch of one put with a signal. It is so short that the choices in `batches` would show.
  WW_DEVICE void volleys() const {
    const Channel to_peer = channel();
    const Slice to = DeviceWindow(a_.destination).slice(0, a_.bytes);
    const Slice from = DeviceWindow(a_.source).slice(0, a_.bytes);
    const Signal slot = signal();
    if (comm_.rank() == 1 && !comm_.wait_signal(group_, 0, slot, a_.signals_so_far + 1)) return;
    const std::uint64_t last = a_.signals_so_far + a_.warm_up_rounds + a_.rounds;
    time([&](std::uint64_t signals) {
      const std::uint64_t next = signals + comm_.rank();
      return to_peer.put(group_, to, from, slot) && comm_.wait_signal(group_, peer(), slot, next < last ? next : last);
    });
  }

 private:
  template <class Round>
  WW_DEVICE void time(Round take) const {
    std::uint64_t start_ns = 0;
    WW_NO_UNROLL
    for (int round = 0; round < a_.warm_up_rounds + a_.rounds; ++round) {
      if (round == a_.warm_up_rounds) start_ns = now_ns();
      if (!take(a_.signals_so_far + round + 1)) return;
    }
    if (group_.rank() == 0) a_.spans[Block{}.index()] = {start_ns, now_ns()};
  }

  WW_DEVICE int peer() const { return 1 - comm_.rank(); }
  WW_DEVICE Signal signal() const { return {a_.first_slot + Block{}.index()}; }
  WW_DEVICE Channel channel() const { return comm_.channel(peer(), a_.manner.path, Block{}.index() % kQueues); }

  WW_DEVICE bool take_round(std::uint64_t signals) const {
    const Manner& manner = a_.manner;
    if (!manner.by_signal) return post_batch() && channel().flush(group_);
    if (manner.primitive == Primitive::get)
      return post_batch() && comm_.wait_signal(group_, comm_.rank(), signal(), signals);
    if (comm_.rank() == 0) return post_batch() && comm_.wait_signal(group_, peer(), signal(), signals);
    // One transfer is answered in kind, so that half the round is one way. A batch is only acknowledged.
    return comm_.wait_signal(group_, peer(), signal(), signals) &&
           (a_.batch == 1 ? post_batch() : channel().signal(group_, signal()));
  }

  WW_DEVICE std::size_t start_of(int part) const {
    const std::size_t start = a_.piece_bytes * (Block{}.index() * a_.manner.parts + part);
    return start < a_.bytes ? start : a_.bytes;
  }

  WW_DEVICE bool post_batch() const {
    const Manner& manner = a_.manner;
    bool ok = true;
    WW_NO_UNROLL
    for (int transfer = 0; ok && transfer < a_.batch; ++transfer) {
      WW_NO_UNROLL
      for (int part = 0; ok && part < manner.parts; ++part) {
        const std::size_t start = start_of(part);
        const Slice from = DeviceWindow(a_.source).slice(start, start_of(part + 1) - start);
        const Slice to = DeviceWindow(a_.destination).slice(start, from.bytes);
        const bool signals = manner.by_signal && transfer == a_.batch - 1 && part == manner.parts - 1;
        const Signal at_end = signals ? signal() : Signal{detail::kNoSlot};
        ok = manner.primitive == Primitive::put
                 ? channel().put(group_, to, from, {.remote_signal = at_end, .deferred = manner.one_commit})
                 : channel().get(group_, to, from, {.local_signal = at_end, .deferred = manner.one_commit});
      }
    }
    return ok && (!manner.one_commit || channel().commit(group_));
  }

  const ChannelArguments& a_;
  const DeviceComm comm_;
  const Group group_{};
};

}  // namespace WW_TARGET
}  // namespace warpwire::bench
