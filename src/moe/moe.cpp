#include "warpwire/moe.hpp"

#include "moe/exchange.hpp"
#include "moe/shape.hpp"

namespace warpwire {

using detail::Exchange;

Routing Dispatched::routing(OptionalStream stream) const { return detail::Exchange::save(*this, stream); }

MoeExchange::MoeExchange(Communicator& comm, const MoeOptions& options)
    : exchange_(std::make_unique<detail::Exchange>(detail::state_of(comm), options)) {}

MoeExchange::MoeExchange(MoeExchange&& other) noexcept = default;
MoeExchange& MoeExchange::operator=(MoeExchange&& other) noexcept = default;
MoeExchange::~MoeExchange() = default;

void MoeExchange::close() noexcept { exchange_.reset(); }

detail::Exchange& MoeExchange::exchange() const {
  if (!exchange_) throw InvalidArgument("This exchange has been closed.");
  exchange_->comm().require_open();
  return *exchange_;
}

std::size_t MoeExchange::bytes_needed(int ranks, const MoeOptions& options) {
  return bytes_needed_across({ranks}, options);
}

std::size_t MoeExchange::bytes_needed_across(const std::vector<int>& node_sizes, const MoeOptions& options) {
  return detail::moe::window_bytes(detail::moe::shape_of(node_sizes, options), options.buffers);
}

std::int64_t MoeExchange::capacity() const { return exchange().shape().capacity; }
std::vector<int> MoeExchange::local_experts() const { return exchange().table().local_experts(); }

std::int64_t* MoeExchange::expert_totals() const {
  return reinterpret_cast<std::int64_t*>(exchange().table().for_buffer(0).totals);
}

void MoeExchange::set_expert_ranks(const std::vector<int>& expert_ranks, OptionalStream stream) {
  exchange().set_expert_ranks(expert_ranks, stream);
}

std::vector<PeerCounters> MoeExchange::counters(OptionalStream stream) const { return exchange().counters(stream); }

Dispatched MoeExchange::dispatch(Rows x, ExpertIds expert_ids, const DispatchOptions& options) {
  return Exchange::result_of(exchange().dispatch(Exchange::kWhole, x, expert_ids, nullptr, options));
}

Dispatched MoeExchange::dispatch(Rows x, const Routing& routing, const DispatchOptions& options) {
  return Exchange::result_of(exchange().dispatch(Exchange::kWhole, x, {}, &routing, options));
}

PendingDispatch MoeExchange::dispatch_send(Rows x, ExpertIds expert_ids, const DispatchOptions& options) {
  return exchange().dispatch(Exchange::kSend, x, expert_ids, nullptr, options);
}

PendingDispatch MoeExchange::dispatch_send(Rows x, const Routing& routing, const DispatchOptions& options) {
  return exchange().dispatch(Exchange::kSend, x, {}, &routing, options);
}

Dispatched MoeExchange::dispatch_recv(const PendingDispatch& sent, OptionalStream stream) {
  return exchange().dispatch_recv(sent, stream);
}

void MoeExchange::combine(Rows y, const Routing& got, void* out, const CombineOptions& options) {
  exchange().combine(Exchange::kWhole, y, got, out, options);
}

PendingCombine MoeExchange::combine_send(Rows y, const Routing& got, void* out, const CombineOptions& options) {
  return exchange().combine(Exchange::kSend, y, got, out, options);
}

void MoeExchange::combine_recv(const PendingCombine& sent, OptionalStream stream) {
  exchange().combine_recv(sent, stream);
}

void MoeExchange::combine_weights(Rows g, const Routing& got, float* out, OptionalStream stream) {
  exchange().combine_weights(g, got, out, stream);
}

}  // namespace warpwire
