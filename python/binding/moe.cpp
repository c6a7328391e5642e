#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "lent_exchanges.hpp"
#include "moe/exchange.hpp"
#include "rank.hpp"

namespace warpwire::python {
namespace {

Dtype id_dtype(bool wide) { return wide ? Dtype::i64 : Dtype::i32; }

/// A dispatch, whole or between its halves.
struct Call : Dispatched {
  explicit Call(PendingDispatch call, std::int64_t rows_of_out)
      : Dispatched(detail::Exchange::result_of(PendingDispatch(call))), sent(std::move(call)), out_rows(rows_of_out) {}

  PendingDispatch sent;
  std::int64_t out_rows;
};

class Exchange {
 public:
  Exchange(std::shared_ptr<Rank> rank, MoeOptions options, const Window* memory) : rank_(std::move(rank)) {
    // Another thread may close the window meanwhile.
    const auto held = memory != nullptr ? std::optional(detail::share(*memory)) : std::nullopt;
    options.memory = held ? &*held : nullptr;
    exchange_ = rank_->run(
        [&](Communicator& comm) { return std::make_shared<detail::Exchange>(detail::state_of(comm), options); });
    exchange_->assume_arrays_are_on_the_device();
  }

  /// A call holds its own reference, as another thread may close the exchange meanwhile.
  std::shared_ptr<detail::Exchange> open() const {
    if (!exchange_) throw InvalidArgument("This exchange has been closed.");
    rank_->communicator();
    return exchange_;
  }

  /// Queues a kernel.
  template <class Call>
  auto run(const Call& call) const {
    const auto exchange = open();
    if constexpr (std::is_void_v<decltype(call(*exchange))>) {
      rank_->queue([&](Communicator&) { call(*exchange); });
    } else {
      std::optional<decltype(call(*exchange))> result;
      rank_->queue([&](Communicator&) { result.emplace(call(*exchange)); });
      return std::move(*result);
    }
  }

  bool lend(std::int64_t number, nb::object await_compiled) {
    const auto exchange = open();
    if (const int threads = exchange->comm().membership().crowding.in_process; threads > 1) {
      throw Unsupported(
          fmt::format("{} ranks are threads that share a device, on which each one's compiled functions would wait "
                      "behind the others'. Run the ranks as processes.",
                      threads));
    }
    return detail::immortal<LentExchanges>().add(number, {rank_->lend(std::move(await_compiled)), exchange});
  }

  void close() { exchange_.reset(); }

 private:
  std::shared_ptr<Rank> rank_;
  std::shared_ptr<detail::Exchange> exchange_;
};

void bind_results(nb::module_& module) {
  nb::class_<Routing>(module, "Routing");                // NOLINT(bugprone-unused-raii)
  nb::class_<PendingCombine>(module, "PendingCombine");  // NOLINT(bugprone-unused-raii)
  nb::class_<Call, Routing> dispatched(module, "Dispatched");
  dispatched.def_ro("capacity", &Call::capacity)
      .def_ro("scale_stride", &Call::scale_stride)
      .def_ro("out_rows", &Call::out_rows);
  const auto field = [&](const char* name, auto get) {
    dispatched.def_prop_ro(name, [=](const Call& got) { return Memory{std::make_shared<Dispatched>(got), get(got)}; });
  };
  field("tokens", std::mem_fn(&Dispatched::tokens));
  field("scales", std::mem_fn(&Dispatched::scales));
  field("extra", std::mem_fn(&Dispatched::extra));
  field("count", std::mem_fn(&Dispatched::count));
  field("expert_ids", [](const Dispatched& got) { return got.expert_ids.data; });
  field("weights", std::mem_fn(&Dispatched::weights));
  field("source", std::mem_fn(&Dispatched::source));
  field("expert_counts", std::mem_fn(&Dispatched::expert_counts));
  field("expert_offsets", std::mem_fn(&Dispatched::expert_offsets));
  field("expert_ends", std::mem_fn(&Dispatched::expert_ends));
  field("source_offsets", std::mem_fn(&Dispatched::source_offsets));
  field("output", std::mem_fn(&Dispatched::output));
}

detail::moe::Halves halves_of(bool whole) { return whole ? detail::Exchange::kWhole : detail::Exchange::kSend; }

void bind_facts(nb::class_<Exchange>& exchange) {
  exchange.def("close", &Exchange::close);
  exchange.def("require_open", [](const Exchange& self) { self.open(); });
  exchange.def_prop_ro("capacity", [](const Exchange& self) { return self.open()->shape().capacity; });
  exchange.def_prop_ro("most_rows", [](const Exchange& self) { return self.open()->shape().rows; });
  exchange.def("capacity_for", [](const Exchange& self, int bound) {
    return bound != 0 ? self.open()->capacity_for(bound) : self.open()->shape().capacity;
  });
  exchange.def_prop_ro("received_bytes", [](const Exchange& self) {
    return std::pair(self.open()->shape().token_bytes, self.open()->shape().scale_bytes);
  });
  exchange.def_prop_ro("local_experts", [](const Exchange& self) { return self.open()->table().local_experts(); });
  exchange.def_prop_ro("expert_totals", [](const Exchange& self) {
    const auto moe = self.open();
    return Memory{moe->table().memory(), moe->table().for_buffer(0).totals};
  });
  exchange.def("set_expert_ranks", [](const Exchange& self, const std::vector<int>& expert_ranks, Address stream) {
    self.run([&](detail::Exchange& moe) { moe.set_expert_ranks(expert_ranks, stream_at(stream)); });
  });
  exchange.def("counters", [](const Exchange& self, Address stream) {
    std::vector<std::array<std::uint64_t, 7>> rows;
    for (const PeerCounters& peer : self.run([&](detail::Exchange& moe) { return moe.counters(stream_at(stream)); })) {
      rows.push_back({peer.dispatch_rows, peer.dispatch_bytes, peer.combine_rows, peer.combine_bytes, peer.wait_ns,
                      peer.network_transfers, peer.network_bytes});
    }
    return rows;
  });
}

void bind_calls(nb::class_<Exchange>& exchange) {
  // A `routing` of False, a `bound` of 0 and `out_rows` of -1 stand for none.
  exchange.def("dispatch", [](const Exchange& self, bool whole, Address x, std::int64_t tokens, Address ids,
                              bool wide_ids, nb::handle routing, Address weights, Address scales, Address extra,
                              int buffer, int bound, Address out, std::int64_t out_rows, Address stream) {
    const Routing* along = routing.is(Py_False) ? nullptr : nb::cast<const Routing*>(routing);
    const ExpertIds expert_ids = wide_ids ? ExpertIds(pointer<std::int64_t>(ids)) : pointer<std::int32_t>(ids);
    const DispatchOptions options{
        .weights = pointer<float>(weights),
        .scales = pointer(scales),
        .extra = pointer(extra),
        .buffer = buffer,
        .max_tokens = bound != 0 ? std::optional(bound) : std::nullopt,
        .out = out_rows >= 0 ? std::optional(RowBuffer{pointer(out), out_rows}) : std::nullopt,
        .stream = stream_at(stream)};
    return self.run([&](detail::Exchange& moe) {
      return Call(moe.dispatch(halves_of(whole), {pointer(x), tokens}, expert_ids, along, options), out_rows);
    });
  });
  exchange.def("dispatch_recv", [](const Exchange& self, const Call& call, Address stream) {
    self.run([&](detail::Exchange& moe) { moe.dispatch_recv(call.sent, stream_at(stream)); });
  });
  exchange.def("combine", [](const Exchange& self, bool whole, Address y, std::int64_t rows, const Routing& got,
                             Address weights, Address first_bias, Address second_bias, Address out, Address stream) {
    const CombineOptions options{
        pointer<float>(weights), {pointer(first_bias), pointer(second_bias)}, stream_at(stream)};
    PendingCombine call = self.run([&](detail::Exchange& moe) {
      return moe.combine(halves_of(whole), {pointer(y), rows}, got, pointer(out), options);
    });
    return whole ? std::nullopt : std::optional(std::move(call));
  });
  exchange.def("combine_recv", [](const Exchange& self, const PendingCombine& call, Address stream) {
    self.run([&](detail::Exchange& moe) { moe.combine_recv(call, stream_at(stream)); });
  });
  exchange.def("combine_weights",
               [](const Exchange& self, Address g, std::int64_t rows, const Routing& got, Address out, Address stream) {
                 self.run([&](detail::Exchange& moe) {
                   moe.combine_weights({pointer(g), rows}, got, pointer<float>(out), stream_at(stream));
                 });
               });
  exchange.def("let_ids_be_written", [](const Exchange& self) { self.open()->let_ids_be_written(); });
}

void bind_routings(nb::class_<Exchange>& exchange) {
  exchange.def_prop_ro("routing_bytes", [](const Exchange& self) {
    using detail::moe::RoutingOffsets;
    return std::pair(RoutingOffsets::most_fixed_bytes(self.open()->shape()),
                     RoutingOffsets::bytes_per_token(self.open()->shape()));
  });
  using ArrayCopy = std::tuple<Address, Address, std::size_t, std::size_t, bool>;
  exchange.def("copy_out", [](const Exchange& self, const Routing& got, Address record,
                              const std::vector<ArrayCopy>& wanted, Address stream) {
    std::vector<detail::moe::ArrayCopy> arrays;
    arrays.reserve(wanted.size());
    for (const auto& [from, to, rows, row_bytes, zero_unused] : wanted) {
      arrays.push_back({pointer<std::byte>(from), pointer<std::byte>(to), rows, row_bytes, zero_unused});
    }
    self.run([&](detail::Exchange& moe) { moe.copy_out(got, pointer<std::byte>(record), arrays, stream_at(stream)); });
  });
  exchange.def("routing_at",
               [](const Exchange& self, Address record, int tokens, bool wide_ids, int bound, int buffer) {
                 return self.open()->saved_at(pointer<std::byte>(record), {tokens, id_dtype(wide_ids), bound, buffer});
               });
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_results(module);
  bind_moe_options(module);
  nb::class_<Exchange> exchange(module, "Exchange");
  exchange.def(nb::init<std::shared_ptr<Rank>, MoeOptions, const Window*>(), nb::arg(), nb::arg(), nb::arg().none());
  bind_facts(exchange);
  bind_calls(exchange);
  bind_routings(exchange);
  exchange.def("lend", &Exchange::lend);
  exchange.def_static("compiled_entry", [] { return reinterpret_cast<Address>(&run_compiled_call); });
}

}  // namespace warpwire::python
