#pragma once

#include "comm/window_memory.hpp"
#include "moe/expert_table.hpp"
#include "moe/schedule.hpp"
#include "warpwire/moe.hpp"

namespace warpwire::detail {

/// What a Routing refers to. All of a buffer's Dispatched share one, so a dispatch allocates nothing.
struct RoutingState {
  std::shared_ptr<CommState> comm;
  moe::Shape shape;
  const std::byte* record;  ///< Laid out as RoutingOffsets says.
  /// The record's own memory, if any, where it is saved; else the window, so that a Dispatched's arrays stay mapped.
  std::shared_ptr<const void> memory;
  bool saved;
  const Exchange* exchange;  ///< Null for a saved routing, and once the exchange has closed.
};

/// What the host knows of a routing whose record lies in a caller's array.
struct RoutingFacts {
  int tokens;
  Dtype id_dtype;
  int max_tokens;
  int buffer;
};

/// The host side of a MoeExchange: it checks each call and queues its kernels. dispatch.cpp, combine.cpp and
/// routing.cpp hold those calls.
class Exchange {
 public:
  static constexpr moe::Halves kWhole{.send = true, .receive = true};
  static constexpr moe::Halves kSend{.send = true, .receive = false};
  static constexpr moe::Halves kReceive{.send = false, .receive = true};

  Exchange(std::shared_ptr<CommState> comm, const MoeOptions& options);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  CommState& comm() const { return *comm_; }
  const moe::Shape& shape() const { return shape_; }
  const moe::ExpertTable& table() const { return table_; }
  /// The rows of room in a call with this bound.
  int capacity_for(int max_tokens) const;
  void set_expert_ranks(const std::vector<int>& expert_ranks, OptionalStream stream);
  std::vector<PeerCounters> counters(OptionalStream stream) const;
  /// For a caller that knows which device each array is on. It spares each call a question to the driver about each.
  void assume_arrays_are_on_the_device() { arrays_on_the_device_ = true; }
  /// For a caller that may write to the received ids. Each dispatch then sets those of all unused rows to -1 again.
  void let_ids_be_written() { ids_are_written_ = true; }

  /// `halves` is kWhole or kSend, and `routing` is null or stands for `ids`.
  PendingDispatch dispatch(moe::Halves halves, Rows x, ExpertIds ids, const Routing* routing,
                           const DispatchOptions& options);
  Dispatched dispatch_recv(const PendingDispatch& sent, OptionalStream stream);
  /// For a dispatch that was made whole.
  static Dispatched result_of(PendingDispatch&& sent) { return std::move(sent.got_); }

  PendingCombine combine(moe::Halves halves, Rows y, const Routing& got, void* out, const CombineOptions& options);
  void combine_recv(const PendingCombine& sent, OptionalStream stream);
  void combine_weights(Rows g, const Routing& got, float* out, OptionalStream stream);

  /// Copies the routing to new memory.
  static Routing save(const Routing& got, OptionalStream stream);
  /// Copies the routing to the caller's `record`, unless that is null, and `arrays` with it in one kernel.
  void copy_out(const Routing& got, std::byte* record, std::span<const moe::ArrayCopy> arrays, Stream stream) const;
  /// The routing that `copy_out` left in `record`, or that was copied there since. A combine checks it on the device.
  Routing saved_at(const std::byte* record, RoutingFacts facts, std::shared_ptr<const void> owner = {}) const;

 private:
  struct Buffer {
    moe::Site site;
    std::shared_ptr<RoutingState> routing;
  };

  void prepare(const MoeOptions& options);
  void borrow_window(const MoeOptions& options);
  void create_window(const MoeOptions& options);
  void divide_window(const MoeOptions& options, std::size_t bytes);
  /// Exchanges that share a window never give the same one.
  std::uint64_t serial_of(std::uint32_t call) const { return std::uint64_t{table_.number()} << 32 | call; }

  void check_dispatch(Rows x, ExpertIds ids, const DispatchOptions& options, int max_tokens) const;
  void check_arrays(const moe::DispatchArguments& arguments, Stream stream) const;
  moe::DispatchArguments dispatch_arguments(moe::Halves halves, const PendingDispatch& call) const;
  Dispatched received(const DispatchOptions& options, int tokens, int max_tokens) const;

  moe::CombineArguments combine_arguments(moe::Halves halves, const PendingCombine& call, Rows y) const;
  void check_arrays(const moe::CombineArguments& arguments, Stream stream) const;
  void keep_inputs(moe::CombineArguments& arguments) const;
  void launch(moe::CombineArguments& arguments, Stream stream) const;

  void require_usable(const char* operation, const Routing& routing) const;
  std::uint64_t saved_serial(int tokens) const { return (saved_key_ + tokens) | moe::RoutingHeader::kSaved; }

  std::shared_ptr<CommState> comm_;
  bool arrays_on_the_device_ = false;
  bool ids_are_written_ = false;
  moe::Shape shape_{};
  moe::Scheduler scheduler_;
  std::shared_ptr<const WindowMemory> window_;
  moe::ExpertTable table_;
  std::vector<Buffer> buffers_;
  std::uint64_t saved_key_ = 0;  ///< Equal for exchanges that can use each other's routings.
  std::uint32_t dispatch_calls_ = 0;
  std::uint32_t combine_calls_ = 0;
};

}  // namespace warpwire::detail
