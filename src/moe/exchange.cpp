// Creating an exchange, and what is asked of it between steps.
#include "moe/exchange.hpp"

#include <fmt/format.h>

#include "moe/shape.hpp"

namespace warpwire::detail {
namespace {

std::size_t hash_of(const std::string& text) { return std::hash<std::string>{}(text); }

/// A cluster of another library's kernel needs up to 8 empty SMs in one group of 16 or more. It finds them if the
/// waiting blocks of the ranks that share the GPU leave 7 in each 16.
int blocks_that_spare_clusters(const CommState& comm) {
  const int units = comm.backend().device().compute_units;
  const int others = comm.membership().crowding.on_device - 1;
  return others == 0 ? units : units * 9 / 16 / others;
}

}  // namespace

Exchange::Exchange(std::shared_ptr<CommState> comm, const MoeOptions& options) : comm_(std::move(comm)) {
  options.memory != nullptr ? borrow_window(options) : create_window(options);
  saved_key_ =
      hash_of(fmt::format("{} {} {} {}", comm_->name(), shape_.experts, shape_.top_k, layout_name(shape_.layout)));
}

Exchange::~Exchange() {
  for (const Buffer& buffer : buffers_) buffer.routing->exchange = nullptr;
}

void Exchange::prepare(const MoeOptions& options) {
  shape_ = moe::shape_of(comm_->membership().node_sizes(), options);
  if (shape_.spans_nodes()) comm_->network().require_rails("MoeExchange");
  // Buffers may be used on several streams at once, and the waiting blocks of all must then fit on the GPU together.
  const int share = comm_->block_share();
  const int usual = comm_->backend().device().warp_size == 1
                        ? share
                        : std::max(1, std::min(share, blocks_that_spare_clusters(*comm_)) / options.buffers);
  scheduler_ = moe::Scheduler(
      comm_->backend(), shape_, moe::combine_dtype_of(options),
      {std::min(options.blocks.value_or(usual), share), share, comm_->membership().crowding.on_device > 1});
}

void Exchange::create_window(const MoeOptions& options) {
  std::string terms = moe::describe(options);
  if (!options.expert_ranks.empty()) {
    constexpr std::size_t kShown = 16;
    terms += fmt::format(
        ", expert_ranks=[{}{}] with hash {:08x}",
        fmt::join(std::span(options.expert_ranks).first(std::min(kShown, options.expert_ranks.size())), ", "),
        options.expert_ranks.size() > kShown ? ", ..." : "", moe::hash_of(options.expert_ranks));
  }
  comm_->agree("MoeExchange", terms, [&] {
    comm_->require_not_capturing("MoeExchange", comm_->backend().stream());
    prepare(options);
    return Contribution{};
  });
  window_ = allocate_window(*comm_, "MoeExchange", moe::window_bytes(shape_, options.buffers));
  const std::size_t bytes = moe::shared_bytes(shape_, options.buffers);
  comm_->windows().make_workspace(*window_, {moe::ControlOffsets::bytes(shape_.ranks), bytes});
  table_ = {comm_->backend(), {window_, window_->local() + bytes}, shape_, options, comm_->rank()};
  divide_window(options, bytes);
}

void Exchange::borrow_window(const MoeOptions& options) {
  const auto& [owner, window] = state_of(*options.memory);
  if (owner != comm_ || window->registered) {
    throw InvalidArgument(
        fmt::format("MoeExchange: memory is a window {}, but must come from this communicator's allocate().",
                    owner != comm_ ? "of another communicator" : "that was registered"));
  }
  prepare(options);
  if (window->handle.nbytes < moe::shared_bytes(shape_, options.buffers)) {
    throw InvalidArgument(
        fmt::format("MoeExchange: memory has {} bytes, but bytes_needed is {} for these options{}.",
                    window->handle.nbytes, moe::window_bytes(shape_, options.buffers),
                    shape_.spans_nodes() ? " on this communicator's nodes, which it must be told of" : ""));
  }
  window_ = window;
  comm_->windows().make_workspace(*window_, {moe::ControlOffsets::bytes(shape_.ranks), window->handle.nbytes});
  table_ = {comm_->backend(), comm_->allocate_small("MoeExchange", moe::TableOffsets(shape_, options.buffers).bytes),
            shape_, options, comm_->rank()};
  divide_window(options, window->handle.nbytes);
}

// Equal shares, so that exchanges with as many buffers have each at the same place, whatever their shapes.
void Exchange::divide_window(const MoeOptions& options, std::size_t bytes) {
  constexpr std::size_t kLine = moe::Carver::kLineBytes;
  const std::size_t start = moe::ControlOffsets::bytes(shape_.ranks);
  const std::size_t share = (bytes - start) / options.buffers / kLine * kLine;
  const auto terms = static_cast<std::uint32_t>(hash_of(fmt::format(
      "{} {} {}", moe::describe(options), shape_.rows, shape_.most_experts_yet * (shape_.by_expert() ? 1 : 0))));
  for (int buffer = 0; buffer < options.buffers; ++buffer) {
    const moe::Site site{
        .comm = comm_->handle(),
        .window = window_->handle,
        .shape = shape_,
        .control = moe::ControlOffsets(shape_.ranks, buffer),
        .arrays = moe::BufferOffsets(shape_, start + buffer * share),
        .table = table_.for_buffer(buffer),
        .buffer = buffer,
        .options = terms | 1,
        .salt = static_cast<std::uint32_t>(hash_of(fmt::format("{}/{}/{}", comm_->name(), window_->serial, buffer))),
        .shared = options.memory != nullptr};
    const RoutingState live{comm_, shape_, window_->local() + site.arrays.routing, window_, false, this};
    buffers_.push_back({site, std::make_shared<RoutingState>(live)});
  }
}

int Exchange::capacity_for(int max_tokens) const {
  if (max_tokens == shape_.max_tokens) return shape_.capacity;
  return static_cast<int>(std::min<std::int64_t>(shape_.capacity, moe::worst_case(shape_, max_tokens)));
}

void Exchange::set_expert_ranks(const std::vector<int>& expert_ranks, OptionalStream stream) {
  const Stream chosen = comm_->stream_for(stream);
  comm_->require_not_capturing("set_expert_ranks", chosen);
  comm_->synchronize_all({&chosen, 1});
  for (const Buffer& buffer : buffers_) {
    moe::State state{};
    comm_->backend().copy(&state, window_->local() + buffer.site.control.state, sizeof state, chosen);
    if (state.pending == 0) continue;
    throw InvalidArgument(
        fmt::format("set_expert_ranks: buffer {} is between the halves of a call. Make its receive half first.",
                    buffer.site.buffer));
  }
  shape_.most_experts_yet = std::max(shape_.most_experts_yet, table_.place(expert_ranks, chosen));
}

std::vector<PeerCounters> Exchange::counters(OptionalStream stream) const {
  const Stream chosen = comm_->stream_for(stream);
  comm_->require_not_capturing("counters", chosen);
  comm_->synchronize(chosen);
  const std::uint64_t out_bytes = shape_.token_bytes + shape_.scale_bytes + shape_.extra_bytes;
  const std::uint64_t back_bytes =
      shape_.packed_bytes != 0 ? shape_.hidden + QuantizedRow{shape_.combine_quantize, shape_.hidden}.scale_bytes()
                               : shape_.result_bytes;
  std::vector<PeerCounters> peers;
  for (const auto& [out, back, wait_ns, transfers, bytes] : table_.counters(chosen))
    peers.push_back({out, out * out_bytes, back, back * back_bytes, wait_ns, transfers, bytes});
  return peers;
}

}  // namespace warpwire::detail
