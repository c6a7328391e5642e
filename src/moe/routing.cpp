// Saved routings, and which routings an exchange can use.
#include <fmt/format.h>

#include "moe/exchange.hpp"

namespace warpwire::detail {

void Exchange::require_usable(const char* operation, const Routing& routing) const {
  const auto refuse = [&](std::string_view trouble) {
    throw InvalidArgument(fmt::format("{}: {}.", operation, trouble));
  };
  const RoutingState* state = routing.state_.get();
  if (state == nullptr) refuse("this routing did not come from a dispatch");
  if (state->exchange == this) return;
  if (!state->saved) refuse("this Dispatched belongs to another exchange. Its routing() can be used on this one");
  if (state->comm != comm_) refuse("this routing was saved on another communicator");
  const moe::Shape& theirs = state->shape;
  if (theirs.experts != shape_.experts || theirs.top_k != shape_.top_k) {
    refuse(fmt::format("this routing has num_experts={} and top_k={}, but the exchange has {} and {}", theirs.experts,
                       theirs.top_k, shape_.experts, shape_.top_k));
  }
  if (theirs.layout != shape_.layout) {
    refuse(fmt::format(R"(this routing is of layout "{}", but the exchange has "{}")", layout_name(theirs.layout),
                       layout_name(shape_.layout)));
  }
  if (shape_.spans_nodes() && routing.tokens_ > shape_.max_tokens) {
    refuse(fmt::format("this routing is of {} tokens, but across nodes this exchange has room for max_tokens={}",
                       routing.tokens_, shape_.max_tokens));
  }
}

Routing Exchange::save(const Routing& got, OptionalStream stream) {
  if (!got.state_) throw InvalidArgument("routing: this Dispatched did not come from a dispatch.");
  const RoutingState& live = *got.state_;
  live.comm->require_open();
  if (live.exchange == nullptr) throw InvalidArgument("routing: the exchange has been closed.");
  const Stream chosen = live.comm->stream_for(stream);
  const auto record =
      live.comm->allocate_private("routing", moe::RoutingOffsets(live.shape, got.tokens_).bytes, chosen);
  live.exchange->copy_out(got, record.get(), {}, chosen);
  return live.exchange->saved_at(record.get(), {got.tokens_, got.id_dtype_, got.max_tokens_, got.buffer_}, record);
}

void Exchange::copy_out(const Routing& got, std::byte* record, std::span<const moe::ArrayCopy> arrays,
                        Stream stream) const {
  comm_->errors().check();
  if (!got.state_ || got.state_->exchange != this || arrays.size() > moe::kMaxArrayCopies) {
    throw InvalidArgument(
        fmt::format("routing: {} arrays were asked for, of another exchange or too many.", arrays.size()));
  }
  moe::SaveArguments arguments{
      .comm = comm_->handle(),
      .from = got.state_->record,
      .to = record,
      .bytes = moe::RoutingOffsets(shape_, got.tokens_).bytes,
      .state = reinterpret_cast<moe::State*>(window_->local() + buffers_[got.buffer_].site.control.state),
      .serial = got.serial_,
      .saved_serial = saved_serial(got.tokens_),
      .array_count = static_cast<int>(arrays.size()),
      .arrays = {}};
  std::ranges::copy(arrays, arguments.arrays);
  scheduler_.queue(arguments, comm_->stream_for(stream));
}

Routing Exchange::saved_at(const std::byte* record, RoutingFacts facts, std::shared_ptr<const void> owner) const {
  Routing saved;
  saved.state_ = std::make_shared<RoutingState>(RoutingState{comm_, shape_, record, std::move(owner), true, nullptr});
  saved.serial_ = saved_serial(facts.tokens);
  saved.tokens_ = facts.tokens;
  saved.max_tokens_ = facts.max_tokens;
  saved.buffer_ = facts.buffer;
  saved.id_dtype_ = facts.id_dtype;
  return saved;
}

}  // namespace warpwire::detail
