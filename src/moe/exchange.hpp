#pragma once

#include "comm/window_memory.hpp"
#include "moe/schedule.hpp"
#include "warpwire/moe.hpp"

namespace warpwire::detail {

/// What a Routing refers to. All of an exchange's Dispatched share one, so a dispatch allocates nothing.
struct RoutingState {
  std::shared_ptr<CommState> comm;
  moe::Shape shape;
  const std::byte* record;  ///< Laid out as RoutingOffsets says.
  /// The record's own memory, if any, where it is saved; else the workspace, so that a Dispatched's arrays stay mapped.
  std::shared_ptr<const void> memory;
  bool saved;
  const Exchange* exchange;  ///< Null for a saved routing, and once the exchange has closed.
};

/// The host side of a MoeExchange: it checks each call and launches one kernel.
class Exchange {
 public:
  Exchange(std::shared_ptr<CommState> comm, const MoeOptions& options);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() { live_routing_->exchange = nullptr; }

  CommState& comm() const { return *comm_; }
  std::int64_t capacity() const { return site_.shape.capacity; }
  const std::vector<int>& local_experts() const { return local_experts_; }
  /// For a caller that knows which device each array is on. It spares each call a question to the driver about each.
  void assume_arrays_are_on_the_device() { arrays_on_the_device_ = true; }

  Dispatched dispatch(Rows x, ExpertIds ids, const DispatchOptions& options);
  Dispatched dispatch(Rows x, const Routing& routing, const DispatchOptions& options);
  void combine(Rows y, const Routing& got, void* out, const CombineOptions& options);
  void combine_weights(Rows g, const Routing& got, float* out, const CombineOptions& options);

  /// Copies the routing to new memory.
  static Routing save(const Routing& got, OptionalStream stream);
  /// Copies the routing to the caller's `record`, unless that is null, and `arrays` with it in one kernel.
  void copy_out(const Routing& got, std::byte* record, std::span<const moe::ArrayCopy> arrays, Stream stream) const;
  const moe::Shape& shape() const { return site_.shape; }
  /// The routing that `copy_out` left in `record`, or that was copied there since. A combine checks it on the device.
  Routing saved_at(const std::byte* record, int tokens, Dtype id_dtype, std::shared_ptr<const void> owner = {}) const;

 private:
  struct CombineKind;

  Dispatched launch_dispatch(Rows x, ExpertIds ids, const Routing* replayed, const DispatchOptions& options);
  void launch_combine(const CombineKind& kind, Rows y, const Routing& got, void* out, const CombineOptions& options);
  void require_usable(const char* operation, const Routing& routing) const;
  std::uint64_t saved_serial(int tokens) const { return (saved_key_ + tokens) | moe::RoutingHeader::kSaved; }
  Dispatched received(int tokens, Dtype id_dtype, bool with_weights) const;

  std::shared_ptr<CommState> comm_;
  int max_tokens_;
  bool arrays_on_the_device_ = false;
  std::size_t result_element_bytes_ = 0;
  moe::Scheduler scheduler_;
  moe::Site site_{};
  std::vector<int> local_experts_;
  std::shared_ptr<const WindowMemory> workspace_;
  std::shared_ptr<RoutingState> live_routing_;
  std::uint32_t number_ = 0;
  std::uint64_t saved_key_ = 0;  ///< Equal for exchanges that can use each other's routings.
  std::uint64_t dispatch_calls_ = 0;
};

}  // namespace warpwire::detail
