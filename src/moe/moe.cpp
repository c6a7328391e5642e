#include "warpwire/moe.hpp"

#include "moe/exchange.hpp"
#include "moe/shape.hpp"

namespace warpwire {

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
  return detail::moe::workspace_bytes(detail::moe::Layout(detail::moe::shape_of(ranks, options)));
}

std::int64_t MoeExchange::capacity() const { return exchange().capacity(); }
std::vector<int> MoeExchange::local_experts() const { return exchange().local_experts(); }

Dispatched MoeExchange::dispatch(Rows x, ExpertIds expert_ids, const DispatchOptions& options) {
  return exchange().dispatch(x, expert_ids, options);
}

Dispatched MoeExchange::dispatch(Rows x, const Routing& routing, const DispatchOptions& options) {
  return exchange().dispatch(x, routing, options);
}

void MoeExchange::combine(Rows y, const Routing& got, void* out, const CombineOptions& options) {
  exchange().combine(y, got, out, options);
}

void MoeExchange::combine_weights(Rows g, const Routing& got, float* out, const CombineOptions& options) {
  exchange().combine_weights(g, got, out, options);
}

}  // namespace warpwire
