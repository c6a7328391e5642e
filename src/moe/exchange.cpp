#include "moe/exchange.hpp"

#include "comm/array_check.hpp"
#include "moe/shape.hpp"

namespace warpwire::detail {

struct Exchange::CombineKind {
  const char* operation;
  std::size_t offset;  ///< Of the rows that peers read.
  std::size_t row_bytes;
  std::size_t element_bytes;
  moe::Schedule (moe::Scheduler::*schedule)(int, std::int64_t) const;
};

Exchange::Exchange(std::shared_ptr<CommState> comm, const MoeOptions& options)
    : comm_(std::move(comm)), max_tokens_(options.max_tokens) {
  Backend& backend = comm_->backend();
  comm_->agree("MoeExchange", moe::describe(options), [&] {
    comm_->require_not_capturing("MoeExchange", backend.stream());
    if (const std::size_t locals = comm_->membership().team(Team::local).size();
        std::cmp_not_equal(locals, comm_->size())) {
      throw Unsupported(
          fmt::format("MoeExchange: only {} of the {} ranks are on rank {}'s node, and an exchange cannot "
                      "span nodes. Split the communicator by node.",
                      locals, comm_->size(), comm_->rank()));
    }
    site_.shape = moe::shape_of(comm_->size(), options);
    const int blocks = std::min(options.blocks.value_or(comm_->block_share()), comm_->block_share());
    scheduler_ = moe::Scheduler(backend, site_.shape, moe::combine_dtype_of(options), blocks);
    return Contribution{};
  });
  result_element_bytes_ = dtype_bits(moe::combine_dtype_of(options)) / 8;
  site_.layout = moe::Layout(site_.shape);

  const std::vector<moe::Placement> placements = moe::default_placements(site_.shape);
  for (int expert = 0; expert < site_.shape.experts; ++expert) {
    if (placements[expert].rank == comm_->rank()) local_experts_.push_back(expert);
  }
  workspace_ = allocate_window(*comm_, "MoeExchange", moe::workspace_bytes(site_.layout), [&](std::byte* local) {
    moe::State state{};
    state.local_experts = static_cast<std::int32_t>(local_experts_.size());
    backend.copy(local + site_.layout.control.state, &state, sizeof state, backend.stream());
    backend.copy(local + site_.layout.placements, placements.data(), placements.size() * sizeof placements[0],
                 backend.stream());
  });
  number_ =
      static_cast<std::uint32_t>(std::hash<std::string>{}(fmt::format("{}/{}", comm_->name(), comm_->next_serial())));
  saved_key_ = std::hash<std::string>{}(fmt::format("{} {} {}", comm_->name(), options.num_experts, options.top_k));
  site_.comm = comm_->handle();
  site_.workspace = workspace_->handle;
  live_routing_ = std::make_shared<RoutingState>(
      RoutingState{comm_, site_.shape, workspace_->local() + site_.layout.routing, workspace_, false, this});
}

Dispatched Exchange::dispatch(Rows x, ExpertIds ids, const DispatchOptions& options) {
  return comm_->run_or_tell_peers([&] { return launch_dispatch(x, ids, nullptr, options); });
}

Dispatched Exchange::dispatch(Rows x, const Routing& routing, const DispatchOptions& options) {
  return comm_->run_or_tell_peers([&] {
    require_usable("dispatch", routing);
    if (!routing.state_->saved) {
      throw InvalidArgument("dispatch: a Dispatched is replaced by the next dispatch. Pass its routing() instead.");
    }
    if (x.count != routing.tokens_) {
      throw InvalidArgument(fmt::format("dispatch: {} tokens, but the routing is of {}.", x.count, routing.tokens_));
    }
    const std::byte* ids = routing.state_->record + moe::RoutingOffsets(site_.shape, routing.tokens_).experts;
    return launch_dispatch(x, reinterpret_cast<const std::int32_t*>(ids), &routing, options);
  });
}

Dispatched Exchange::launch_dispatch(Rows x, ExpertIds ids, const Routing* replayed, const DispatchOptions& options) {
  const moe::Shape& shape = site_.shape;
  if (x.count < 0) throw InvalidArgument(fmt::format("dispatch: the token count is {}.", x.count));
  if (x.count > max_tokens_) {
    throw InvalidArgument(
        fmt::format("dispatch: {} tokens, but this exchange was created with max_tokens={}. Split the "
                    "batch or raise max_tokens.",
                    x.count, max_tokens_));
  }
  if (ids.dtype != Dtype::i32 && ids.dtype != Dtype::i64) {
    throw InvalidArgument(fmt::format("dispatch: expert_ids are {}, but must be i32 or i64.", dtype_name(ids.dtype)));
  }
  if (options.scales != nullptr && shape.scale_bytes == 0) {
    throw InvalidArgument("dispatch: scales were passed, but this exchange was created with scale_bytes=0.");
  }
  const Stream stream = comm_->stream_for(options.stream);
  const auto tokens = static_cast<std::size_t>(x.count);
  const std::size_t id_bytes = dtype_bits(ids.dtype) / 8;
  const ArrayCheck check(comm_->backend(), stream, "dispatch", {workspace_->local(), site_.layout.weight_results},
                         arrays_on_the_device_);
  check("x", {x.data, tokens * shape.token_bytes}, 1);
  check("expert_ids", {ids.data, tokens * shape.top_k * id_bytes}, id_bytes);
  check("scales", {options.scales, tokens * shape.scale_bytes}, 1);
  if (options.weights != nullptr)
    check("weights", {options.weights, tokens * shape.top_k * sizeof(float)}, sizeof(float));

  const Dtype id_dtype = replayed != nullptr ? replayed->id_dtype_ : ids.dtype;
  const moe::Schedule schedule = scheduler_.dispatch(static_cast<int>(tokens));
  const moe::DispatchArguments arguments{
      .site = site_,
      .cut = schedule.cut,
      .tokens = static_cast<int>(tokens),
      .x = static_cast<const std::byte*>(x.data),
      .scales = static_cast<const std::byte*>(options.scales),
      .weights = options.weights,
      .ids = ids.data,
      .id_bytes = static_cast<int>(id_bytes),
      .received_id_bytes = dtype_bits(id_dtype) / 8,
      .serial = ++dispatch_calls_,
      .exchange_number = number_,
      .replayed =
          replayed != nullptr ? reinterpret_cast<const moe::RoutingHeader*>(replayed->state_->record) : nullptr};
  comm_->backend().launch_with(schedule.kernel, schedule.launch, arguments, stream);
  return received(arguments.tokens, id_dtype, options.weights != nullptr || tokens == 0);
}

Dispatched Exchange::received(int tokens, Dtype id_dtype, bool with_weights) const {
  const moe::Layout& layout = site_.layout;
  std::byte* base = workspace_->local();
  const auto integers = [&](std::size_t offset) { return reinterpret_cast<const std::int32_t*>(base + offset); };
  Dispatched got;
  got.state_ = live_routing_;
  got.serial_ = dispatch_calls_;
  got.tokens_ = tokens;
  got.id_dtype_ = id_dtype;
  got.tokens = base + layout.tokens;
  got.scales = site_.shape.scale_bytes != 0 ? base + layout.scales : nullptr;
  got.count = integers(layout.routing + offsetof(moe::RoutingHeader, count));
  got.expert_ids.data = base + layout.ids;
  got.expert_ids.dtype = id_dtype;
  got.weights = with_weights ? reinterpret_cast<const float*>(base + layout.weights) : nullptr;
  got.source = integers(layout.source);
  got.expert_counts = integers(layout.expert_counts);
  got.expert_offsets = integers(layout.expert_offsets);
  got.output = base + layout.results;
  return got;
}

void Exchange::combine(Rows y, const Routing& got, void* out, const CombineOptions& options) {
  const CombineKind kind{"combine", site_.layout.results, site_.shape.result_bytes, result_element_bytes_,
                         &moe::Scheduler::combine};
  comm_->run_or_tell_peers([&] { launch_combine(kind, y, got, out, options); });
}

void Exchange::combine_weights(Rows g, const Routing& got, float* out, const CombineOptions& options) {
  const CombineKind kind{"combine_weights", site_.layout.weight_results, site_.shape.top_k * sizeof(float),
                         sizeof(float), &moe::Scheduler::combine_weights};
  comm_->run_or_tell_peers([&] { launch_combine(kind, g, got, out, options); });
}

void Exchange::launch_combine(const CombineKind& kind, Rows y, const Routing& got, void* out,
                              const CombineOptions& options) {
  require_usable(kind.operation, got);
  if (y.count < 0) throw InvalidArgument(fmt::format("{}: the row count is {}.", kind.operation, y.count));
  const Stream stream = comm_->stream_for(options.stream);
  const std::byte* shown = workspace_->local() + kind.offset;
  const std::int64_t copied_rows = y.data == shown ? 0 : std::min(y.count, capacity());
  const ArrayCheck check(comm_->backend(), stream, kind.operation, {shown, capacity() * kind.row_bytes},
                         arrays_on_the_device_);
  const ByteRange input{y.data, copied_rows * kind.row_bytes};
  check("the input", input, kind.element_bytes);
  check("out", {out, got.tokens_ * kind.row_bytes}, kind.element_bytes);

  const moe::Schedule schedule = (scheduler_.*kind.schedule)(got.tokens_, copied_rows);
  const moe::CombineArguments arguments{.site = site_,
                                        .cut = schedule.cut,
                                        .tokens = got.tokens_,
                                        .y = static_cast<const std::byte*>(y.data),
                                        .y_rows = y.count,
                                        .out = static_cast<std::byte*>(out),
                                        .routing = got.state_->record,
                                        .serial = got.serial_};
  comm_->backend().launch_with(schedule.kernel, schedule.launch, arguments, stream);
}

void Exchange::require_usable(const char* operation, const Routing& routing) const {
  const auto refuse = [&](std::string_view trouble) {
    throw InvalidArgument(fmt::format("{}: {}.", operation, trouble));
  };
  const RoutingState* state = routing.state_.get();
  if (state == nullptr) refuse("this routing did not come from a dispatch");
  if (state == live_routing_.get()) return;
  if (!state->saved) refuse("this Dispatched belongs to another exchange. Its routing() can be used on this one");
  if (state->comm != comm_) refuse("this routing was saved on another communicator");
  if (state->shape.experts != site_.shape.experts || state->shape.top_k != site_.shape.top_k) {
    refuse(fmt::format("this routing has num_experts={} and top_k={}, but the exchange has {} and {}",
                       state->shape.experts, state->shape.top_k, site_.shape.experts, site_.shape.top_k));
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
  return live.exchange->saved_at(record.get(), got.tokens_, got.id_dtype_, record);
}

void Exchange::copy_out(const Routing& got, std::byte* record, std::span<const moe::ArrayCopy> arrays,
                        Stream stream) const {
  comm_->errors().check();
  if (got.state_ != live_routing_ || arrays.size() > moe::kMaxArrayCopies) {
    throw InvalidArgument(
        fmt::format("routing: {} arrays were asked for, of another exchange or too many.", arrays.size()));
  }
  moe::SaveArguments arguments{.comm = comm_->handle(),
                               .from = live_routing_->record,
                               .to = record,
                               .bytes = moe::RoutingOffsets(site_.shape, got.tokens_).bytes,
                               .serial = got.serial_,
                               .saved_serial = saved_serial(got.tokens_),
                               .array_count = static_cast<int>(arrays.size()),
                               .arrays = {}};
  std::ranges::copy(arrays, arguments.arrays);
  std::size_t traffic_bytes = arguments.bytes;
  for (const moe::ArrayCopy& array : arrays) traffic_bytes += array.rows * array.row_bytes;
  const moe::Schedule schedule = scheduler_.save_routing(traffic_bytes);
  comm_->backend().launch_with(schedule.kernel, schedule.launch, arguments, comm_->stream_for(stream));
}

Routing Exchange::saved_at(const std::byte* record, int tokens, Dtype id_dtype,
                           std::shared_ptr<const void> owner) const {
  Routing saved;
  saved.state_ =
      std::make_shared<RoutingState>(RoutingState{comm_, site_.shape, record, std::move(owner), true, nullptr});
  saved.serial_ = saved_serial(tokens);
  saved.tokens_ = tokens;
  saved.id_dtype_ = id_dtype;
  return saved;
}

}  // namespace warpwire::detail
