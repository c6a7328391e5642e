// Chooses how a call is spread over the device, and queues its kernels. Nothing here changes a result.
#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "moe/arguments.hpp"

namespace warpwire::detail::moe {

struct Launch {
  KernelEntry kernel;
  LaunchShape shape;
};

class Scheduler {
 public:
  struct Blocks {
    int most;
    int share;  ///< The rank's, of the device.
    bool device_is_shared;
  };

  Scheduler() = default;
  /// Loads the kernels. WARPWIRE_ROW_PATH may force one kind.
  Scheduler(Backend& backend, const Shape& shape, Dtype combine_dtype, Blocks blocks);

  // These fill in the arguments' cuts, deals and staging.
  void queue(DispatchArguments& arguments, Stream stream) const;
  /// `stages` says that `y` is first brought into the buffer.
  void queue(CombineArguments& arguments, bool stages, Stream stream) const;
  void queue_slots(const CombineArguments& arguments, Stream stream) const;
  void queue(const SaveArguments& arguments, Stream stream) const;

 private:
  static constexpr std::size_t kFewestWarps = 8;

  struct Kernels {
    KernelEntry vector;
    KernelEntry lean;  ///< For the plainest calls. It may be the same.
    std::optional<KernelEntry> bulk;
  };

  /// Beside `dispatch_`, which packs.
  struct RelayKernels {
    KernelEntry turn;
    KernelEntry census;
    KernelEntry survey;
    KernelEntry forward;
  };

  /// `unstaged` is the bulk kernel with no shared memory, which then moves rows as the vector path does.
  enum class Sending : std::uint8_t { vector, bulk, unstaged };

  /// About what a call reads and writes.
  struct Traffic {
    std::size_t known_bytes;
    std::size_t possible_bytes = 0;  ///< Beside those, if the other ranks' batches are full.
    int tokens = 0;
  };

  Launch schedule(DispatchArguments& arguments) const;
  Launch schedule(CombineArguments& arguments, bool stages) const;
  template <class Arguments>
  void run(const Launch& launch, const Arguments& arguments, Stream stream) const;
  void take_turn(const Site& site, bool of_dispatch, Stream stream) const;
  Traffic forwarded(int max_tokens, std::size_t row_bytes) const;

  bool on_cpu() const { return warp_size_ == 1; }
  bool is_hopper_or_later() const { return dispatch_.vector.can_start_early; }
  int blocks_for(Traffic traffic) const;
  int as_speakers(int blocks, Traffic traffic, std::size_t bytes_for_each) const;
  int most_warps(Traffic traffic, int blocks) const;
  int working_warps(Traffic traffic, int blocks) const;
  bool wants_bulk(const Kernels& kernels, std::size_t bytes, int blocks) const;
  Cut cut_rows(std::uint32_t row_size, int pieces_wanted, std::uint32_t unit, int rows) const;
  Sending sending_of(const DispatchArguments& arguments, Traffic traffic, int blocks) const;
  Cut cut_tokens(const DispatchArguments& arguments, int warps, Sending sending) const;
  int experts_to_tally(int tokens, int blocks) const;
  Deal deal(const Cut& cut, int rows, const LaunchShape& shape, bool may_interleave, bool bulk) const;
  Launch launch_of(KernelEntry kernel, int blocks, Traffic traffic, std::size_t parts) const;
  static Launch bulk_launch(const Kernels& kernels, int blocks, int warps, std::uint32_t staging_bytes);

  Backend* backend_ = nullptr;
  Shape shape_{};
  int max_blocks_ = 1;
  bool fills_device_ = false;
  bool device_is_shared_ = false;
  int warps_ = 1;
  int warp_size_ = 1;
  bool force_bulk_ = false;
  Kernels dispatch_{};
  Kernels combine_{};
  KernelEntry combine_weights_{};
  KernelEntry save_routing_{};
  RelayKernels relay_{};
};

}  // namespace warpwire::detail::moe
