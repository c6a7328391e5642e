// The host's part of a dispatch.
#include "backend/trace.hpp"
#include "comm/array_check.hpp"
#include "moe/exchange.hpp"

namespace warpwire::detail {
namespace {

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> trouble, Values&&... values) {
  throw InvalidArgument("dispatch: " + fmt::format(trouble, std::forward<Values>(values)...));
}

}  // namespace

PendingDispatch Exchange::dispatch(moe::Halves halves, Rows x, ExpertIds ids, const Routing* routing,
                                   const DispatchOptions& options) {
  const TraceRange range(halves.receive ? "warpwire dispatch" : "warpwire dispatch_send");
  return comm_->run_or_tell_peers([&] {
    int max_tokens = shape_.max_tokens;
    if (routing != nullptr) {
      require_usable("dispatch", *routing);
      if (!routing->state_->saved) refuse("a Dispatched is replaced by the next dispatch. Pass its routing() instead.");
      if (x.count != routing->tokens_) refuse("{} tokens, but the routing is of {}.", x.count, routing->tokens_);
      ids = reinterpret_cast<const std::int32_t*>(routing->state_->record +
                                                  moe::RoutingOffsets(shape_, routing->tokens_).experts);
      if (routing->max_tokens_ != 0) max_tokens = std::min(max_tokens, routing->max_tokens_);
      if (shape_.padded()) max_tokens = std::min(max_tokens, routing->state_->shape.max_tokens);
    }
    max_tokens = options.max_tokens.value_or(max_tokens);
    check_dispatch(x, ids, options, max_tokens);

    PendingDispatch call;
    call.got_ = received(options, static_cast<int>(x.count), max_tokens);
    call.got_.id_dtype_ = call.got_.expert_ids.dtype = routing != nullptr ? routing->id_dtype_ : ids.dtype;
    call.got_.serial_ = serial_of(++dispatch_calls_);
    call.out_ = options.out;
    moe::DispatchArguments arguments = dispatch_arguments(halves, call);
    arguments.x = static_cast<const std::byte*>(x.data);
    arguments.scales = static_cast<const std::byte*>(options.scales);
    arguments.extra = static_cast<const std::byte*>(options.extra);
    arguments.weights = options.weights;
    arguments.ids = ids.data;
    arguments.id_bytes = dtype_bits(ids.dtype) / 8;
    if (routing != nullptr) arguments.replayed = reinterpret_cast<const moe::RoutingHeader*>(routing->state_->record);
    const Stream stream = comm_->stream_for(options.stream);
    check_arrays(arguments, stream);
    scheduler_.queue(arguments, stream);
    return call;
  });
}

Dispatched Exchange::dispatch_recv(const PendingDispatch& sent, OptionalStream stream) {
  const TraceRange range("warpwire dispatch_recv");
  return comm_->run_or_tell_peers([&] {
    if (!sent.got_.state_ || sent.got_.state_->exchange != this) {
      throw InvalidArgument("dispatch_recv: this handle did not come from this exchange's dispatch_send.");
    }
    moe::DispatchArguments arguments = dispatch_arguments(kReceive, sent);
    scheduler_.queue(arguments, comm_->stream_for(stream));
    return sent.got_;
  });
}

void Exchange::check_dispatch(Rows x, ExpertIds ids, const DispatchOptions& options, int max_tokens) const {
  if (max_tokens < 1 || max_tokens > shape_.max_tokens)
    refuse("max_tokens={} is not in [1, {}], the exchange's own.", max_tokens, shape_.max_tokens);
  if (x.count < 0) refuse("the token count is {}.", x.count);
  if (x.count > max_tokens) {
    refuse("{} tokens, but this {} max_tokens={}. Split the batch or raise max_tokens.", x.count,
           max_tokens == shape_.max_tokens ? "exchange was created with" : "call has", max_tokens);
  }
  if (options.buffer < 0 || options.buffer >= std::ssize(buffers_)) {
    refuse("buffer={}, but this exchange was created with buffers={}.", options.buffer, buffers_.size());
  }
  if (ids.dtype != Dtype::i32 && ids.dtype != Dtype::i64)
    refuse("expert_ids are {}, but must be i32 or i64.", dtype_name(ids.dtype));
  if (options.scales != nullptr && (shape_.scale_bytes == 0 || shape_.quantize != Quantize::none)) {
    refuse("scales were passed, but this exchange was created with scale_bytes=0.");
  }
  if (options.extra != nullptr && shape_.extra_bytes == 0)
    refuse("extra was passed, but this exchange was created with extra_bytes=0.");
  if (!options.out) return;
  const std::int64_t least =
      shape_.padded() ? std::int64_t{capacity_for(max_tokens)} * std::ssize(table_.local_experts()) : 0;
  if (options.out->count < least || options.out->count > INT32_MAX) {
    refuse("out has {} rows, but must have from {} to {}.", options.out->count, least, INT32_MAX);
  }
}

void Exchange::check_arrays(const moe::DispatchArguments& arguments, Stream stream) const {
  const moe::BufferOffsets& arrays = arguments.site.arrays;
  const auto tokens = static_cast<std::size_t>(arguments.tokens);
  const std::size_t slots = tokens * shape_.top_k;
  const ArrayCheck check(comm_->backend(), stream, "dispatch",
                         {window_->local() + arrays.routing, arrays.kept_weights - arrays.routing},
                         arrays_on_the_device_);
  const bool quantizes = shape_.quantize != Quantize::none;
  check("x", {arguments.x, tokens * shape_.input_bytes}, quantizes ? shape_.input_bytes / shape_.hidden : 1);
  check("expert_ids", {arguments.ids, slots * arguments.id_bytes}, arguments.id_bytes);
  if (!quantizes) check("scales", {arguments.scales, tokens * shape_.scale_bytes}, 1);
  check("extra", {arguments.extra, tokens * shape_.extra_bytes}, 1);
  if (arguments.weights != nullptr) check("weights", {arguments.weights, slots * sizeof(float)}, sizeof(float));
  check("out", {arguments.out, static_cast<std::size_t>(arguments.out_rows) * shape_.token_bytes}, 1);
}

// Both halves take these.
moe::DispatchArguments Exchange::dispatch_arguments(moe::Halves halves, const PendingDispatch& call) const {
  const Dispatched& got = call.got_;
  moe::DispatchArguments arguments{};
  arguments.site = buffers_[got.buffer_].site;
  arguments.halves = halves;
  arguments.tokens = got.tokens_;
  arguments.max_tokens = got.max_tokens_ != 0 ? got.max_tokens_ : shape_.max_tokens;
  arguments.room = arguments.capacity = static_cast<int>(got.capacity);
  arguments.received_id_bytes = got.id_dtype_ == Dtype::i64 ? 8 : 4;
  arguments.ids_are_written = ids_are_written_;
  arguments.arranges = shape_.by_expert() || shape_.column_bytes != 0 || shape_.zero_unused || call.out_;
  arguments.serial = got.serial_;
  if (call.out_) {
    arguments.out = static_cast<std::byte*>(call.out_->data);
    arguments.out_rows = call.out_->count;
    if (!shape_.padded()) arguments.room = static_cast<int>(std::min(got.capacity, call.out_->count));
  }
  return arguments;
}

Dispatched Exchange::received(const DispatchOptions& options, int tokens, int max_tokens) const {
  const Buffer& buffer = buffers_[options.buffer];
  const moe::BufferOffsets& arrays = buffer.site.arrays;
  std::byte* base = window_->local();
  const auto integers = [&](std::size_t offset) { return reinterpret_cast<const std::int32_t*>(base + offset); };
  Dispatched got;
  got.state_ = buffer.routing;
  got.tokens_ = tokens;
  got.max_tokens_ = max_tokens != shape_.max_tokens ? max_tokens : 0;
  got.buffer_ = options.buffer;
  got.capacity = capacity_for(max_tokens);
  got.rows = got.capacity * (shape_.padded() ? std::ssize(table_.local_experts()) : 1);
  got.tokens = options.out ? options.out->data : base + arrays.tokens;
  if (shape_.scale_bytes != 0) got.scales = base + (shape_.column_bytes != 0 ? arrays.scale_columns : arrays.scales);
  if (shape_.column_bytes != 0) got.scale_stride = shape_.scale_stride(static_cast<int>(got.capacity));
  if (shape_.extra_bytes != 0) got.extra = base + arrays.extra;
  got.count = integers(arrays.routing + offsetof(moe::RoutingHeader, count));
  if (!shape_.by_expert()) got.expert_ids.data = base + arrays.ids;
  if (options.weights != nullptr || tokens == 0) got.weights = reinterpret_cast<const float*>(base + arrays.weights);
  got.source = integers(arrays.source);
  got.expert_counts = integers(arrays.expert_counts);
  got.expert_offsets = integers(arrays.expert_offsets);
  (shape_.by_expert() ? got.expert_ends : got.source_offsets) = integers(arrays.bounds);
  got.output = base + arrays.results;
  return got;
}

}  // namespace warpwire::detail
