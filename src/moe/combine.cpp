// The host's part of a combine.
#include "backend/trace.hpp"
#include "comm/array_check.hpp"
#include "moe/exchange.hpp"

namespace warpwire::detail {
namespace {

// A combine's serial has it, and so is never a dispatch's.
constexpr std::uint64_t kOfCombine = std::uint64_t{1} << 63;

void require_row_count(const char* operation, Rows rows) {
  if (rows.count < 0) throw InvalidArgument(fmt::format("{}: the row count is {}.", operation, rows.count));
}

}  // namespace

PendingCombine Exchange::combine(moe::Halves halves, Rows y, const Routing& got, void* out,
                                 const CombineOptions& options) {
  const TraceRange range(halves.receive ? "warpwire combine" : "warpwire combine_send");
  return comm_->run_or_tell_peers([&] {
    require_usable("combine", got);
    require_row_count("combine", y);
    if (options.weights != nullptr && !shape_.by_expert()) {
      throw InvalidArgument(
          R"(combine: weights are for the expert layouts. In layout "tokens" a row holds the sum over a rank's experts, so apply got.weights there.)");
    }
    PendingCombine call;
    call.routing_ = got;
    call.options_ = options;
    call.out_ = out;
    call.serial_ = serial_of(++combine_calls_) | kOfCombine;
    moe::CombineArguments arguments = combine_arguments(halves, call, y);
    const Stream stream = comm_->stream_for(options.stream);
    check_arrays(arguments, stream);
    if (!halves.receive) keep_inputs(arguments);
    launch(arguments, stream);
    return call;
  });
}

void Exchange::combine_recv(const PendingCombine& sent, OptionalStream stream) {
  const TraceRange range("warpwire combine_recv");
  comm_->run_or_tell_peers([&] {
    if (sent.serial_ >> 32 != (serial_of(0) | kOfCombine) >> 32) {
      throw InvalidArgument("combine_recv: this handle did not come from this exchange's combine_send.");
    }
    moe::CombineArguments arguments = combine_arguments(kReceive, sent, {});
    keep_inputs(arguments);
    launch(arguments, comm_->stream_for(stream));
  });
}

void Exchange::combine_weights(Rows g, const Routing& got, float* out, OptionalStream stream) {
  const TraceRange range("warpwire combine_weights");
  comm_->run_or_tell_peers([&] {
    require_usable("combine_weights", got);
    require_row_count("combine_weights", g);
    PendingCombine call;
    call.routing_ = got;
    call.out_ = out;
    moe::CombineArguments arguments = combine_arguments(kWhole, call, g);
    const Stream chosen = comm_->stream_for(stream);
    const moe::BufferOffsets& arrays = arguments.site.arrays;
    const ArrayCheck check(comm_->backend(), chosen, "combine_weights",
                           {window_->local() + arrays.weight_results, arrays.results - arrays.weight_results},
                           arrays_on_the_device_);
    check("the input", {g.data, sizeof(float) * std::min<std::int64_t>(g.count, shape_.rows) * shape_.weights_in_row()},
          sizeof(float));
    check("out", {out, sizeof(float) * got.tokens_ * shape_.top_k}, sizeof(float));
    scheduler_.queue_slots(arguments, chosen);
  });
}

moe::CombineArguments Exchange::combine_arguments(moe::Halves halves, const PendingCombine& call, Rows y) const {
  const Routing& got = call.routing_;
  moe::CombineArguments arguments{};
  arguments.site = buffers_[got.buffer_ < std::ssize(buffers_) ? got.buffer_ : 0].site;
  arguments.halves = halves;
  arguments.tokens = got.tokens_;
  arguments.y = static_cast<const std::byte*>(y.data);
  arguments.y_rows = y.count;
  arguments.weights = call.options_.weights;
  for (const void* bias : call.options_.bias) {
    if (bias != nullptr) arguments.biases[arguments.bias_count++] = static_cast<const std::byte*>(bias);
  }
  arguments.out = static_cast<std::byte*>(call.out_);
  arguments.routing = got.state_->record;
  arguments.routing_serial = got.serial_;
  arguments.serial = call.serial_;
  return arguments;
}

void Exchange::check_arrays(const moe::CombineArguments& arguments, Stream stream) const {
  const moe::BufferOffsets& arrays = arguments.site.arrays;
  const bool packed = shape_.packed_bytes != 0;
  const std::byte* base = window_->local();
  const std::size_t shown = packed ? arrays.packed_results : arrays.results;
  const ByteRange kept{base + arrays.kept_weights,
                       arguments.halves.receive ? 0 : arrays.weight_results - arrays.kept_weights};
  const ArrayCheck check(comm_->backend(), stream, "combine", {base + shown, arrays.end - shown}, arrays_on_the_device_,
                         kept);
  const std::size_t element_bytes = shape_.result_bytes / shape_.hidden;
  const auto tokens = static_cast<std::size_t>(arguments.tokens);
  const std::size_t copied_rows =
      !packed && arguments.y == base + shown ? 0 : std::min<std::int64_t>(arguments.y_rows, shape_.rows);
  const ByteRange input{arguments.y, copied_rows * shape_.result_bytes};
  const ByteRange out{arguments.out, tokens * shape_.result_bytes};
  const auto apart_from_out = [&](const char* name, ByteRange array) {
    if (!array.overlaps(out)) return;
    throw InvalidArgument(fmt::format("combine: {} ({} bytes at {}) overlaps out ({} bytes at {}).", name, array.bytes,
                                      array.data, out.bytes, out.data));
  };
  check("the input", input, element_bytes);
  check("out", out, element_bytes);
  if (arguments.weights != nullptr) {
    const ByteRange weights{arguments.weights, tokens * shape_.top_k * sizeof(float)};
    check("weights", weights, sizeof(float));
    apart_from_out("weights", weights);
  }
  for (const std::byte* bias : std::span(arguments.biases).first(arguments.bias_count)) {
    check("bias", {bias, out.bytes}, element_bytes);
    if (bias != arguments.out) apart_from_out("bias", {bias, out.bytes});
  }
  if (arguments.bias_count == moe::kMaxBiases && !arguments.halves.receive) apart_from_out("the input", input);
}

// The buffer has room for one bias, and a second waits in `out`.
void Exchange::keep_inputs(moe::CombineArguments& arguments) const {
  const auto keep = [&](const void* from, std::byte* to, std::size_t row_bytes) {
    if (arguments.halves.send)
      arguments.kept[arguments.kept_count++] = {static_cast<const std::byte*>(from), to, row_bytes * arguments.tokens};
    return to;
  };
  if (arguments.tokens > shape_.max_tokens && (arguments.weights != nullptr || arguments.bias_count != 0)) {
    throw InvalidArgument(fmt::format(
        "combine_send: the routing is of {} tokens, but this exchange can keep weights and biases for max_tokens={}.",
        arguments.tokens, shape_.max_tokens));
  }
  std::byte* base = window_->local();
  // Across nodes the send half passes the weights on.
  if (arguments.weights != nullptr && !shape_.spans_nodes()) {
    arguments.weights = reinterpret_cast<float*>(
        keep(arguments.weights, base + arguments.site.arrays.kept_weights, shape_.top_k * sizeof(float)));
  }
  std::byte* place = base + arguments.site.arrays.kept_bias;
  for (const std::byte*& bias : std::span(arguments.biases).first(arguments.bias_count)) {
    if (bias != arguments.out) bias = keep(bias, std::exchange(place, arguments.out), shape_.result_bytes);
  }
}

void Exchange::launch(moe::CombineArguments& arguments, Stream stream) const {
  const bool stages = shape_.packed_bytes != 0 || arguments.y != window_->local() + arguments.site.arrays.results;
  const ByteRange y{arguments.y, static_cast<std::size_t>(std::min<std::int64_t>(arguments.y_rows, shape_.rows)) *
                                     shape_.result_bytes};
  arguments.spares_own_rows =
      stages && arguments.halves.send && arguments.halves.receive && shape_.packed_bytes == 0 && !shape_.by_expert() &&
      !shape_.spans_nodes() &&
      !y.overlaps({arguments.out, static_cast<std::size_t>(arguments.tokens) * shape_.result_bytes});
  scheduler_.queue(arguments, stages && arguments.halves.send, stream);
}

}  // namespace warpwire::detail
