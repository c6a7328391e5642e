#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "moe/exchange.hpp"
#include "moe/shape.hpp"
#include "rank.hpp"

namespace warpwire::python {
namespace {

Dtype id_dtype(bool wide) { return wide ? Dtype::i64 : Dtype::i32; }

class Exchange {
 public:
  Exchange(std::shared_ptr<Rank> rank, const MoeOptions& options)
      : rank_(std::move(rank)), exchange_(rank_->run([&](Communicator& comm) {
          return std::make_shared<detail::Exchange>(detail::state_of(comm), options);
        })) {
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

  void close() { exchange_.reset(); }

 private:
  std::shared_ptr<Rank> rank_;
  std::shared_ptr<detail::Exchange> exchange_;
};

void bind_results(nb::module_& module) {
  nb::class_<Routing>(module, "Routing");  // NOLINT(bugprone-unused-raii)
  nb::class_<Dispatched, Routing> dispatched(module, "Dispatched");
  const auto field = [&](const char* name, auto get) {
    dispatched.def_prop_ro(name,
                           [=](const Dispatched& got) { return Memory{std::make_shared<Dispatched>(got), get(got)}; });
  };
  field("tokens", std::mem_fn(&Dispatched::tokens));
  field("scales", std::mem_fn(&Dispatched::scales));
  field("count", std::mem_fn(&Dispatched::count));
  field("expert_ids", [](const Dispatched& got) { return got.expert_ids.data; });
  field("weights", std::mem_fn(&Dispatched::weights));
  field("source", std::mem_fn(&Dispatched::source));
  field("expert_counts", std::mem_fn(&Dispatched::expert_counts));
  field("expert_offsets", std::mem_fn(&Dispatched::expert_offsets));
  field("output", std::mem_fn(&Dispatched::output));
}

void bind_options(nb::module_& module) {
  nb::class_<MoeOptions>(module, "MoeOptions")
      .def(
          "__init__",
          [](MoeOptions* self, int num_experts, int top_k, int hidden, int max_tokens, const std::string& dtype,
             const std::optional<std::string>& combine_dtype, int scale_bytes, std::optional<int> blocks) {
            new (self) MoeOptions{num_experts, top_k, hidden, max_tokens, dtype_named(dtype), {}, scale_bytes, blocks};
            if (combine_dtype) self->combine_dtype = dtype_named(*combine_dtype);
          },
          nb::arg("num_experts"), nb::arg("top_k"), nb::arg("hidden"), nb::arg("max_tokens"), nb::arg("dtype"),
          nb::arg("combine_dtype").none(), nb::arg("scale_bytes"), nb::arg("blocks").none())
      .def_ro("top_k", &MoeOptions::top_k)
      .def_ro("hidden", &MoeOptions::hidden)
      .def_ro("scale_bytes", &MoeOptions::scale_bytes)
      .def_prop_ro("dtype", [](const MoeOptions& self) { return std::string(dtype_name(self.dtype)); })
      .def_prop_ro("combine_dtype",
                   [](const MoeOptions& self) { return std::string(dtype_name(detail::moe::combine_dtype_of(self))); })
      .def("bytes_needed", [](const MoeOptions& self, int ranks) { return MoeExchange::bytes_needed(ranks, self); });
}

DispatchOptions dispatch_options(Address weights, Address scales, Address stream) {
  return {.weights = pointer<float>(weights), .scales = pointer(scales), .stream = stream_at(stream)};
}

void bind_exchange(nb::module_& module) {
  nb::class_<Exchange> exchange(module, "Exchange");
  exchange.def(nb::init<std::shared_ptr<Rank>, const MoeOptions&>());
  exchange.def("close", &Exchange::close);
  exchange.def("require_open", [](const Exchange& self) { self.open(); });
  exchange.def_prop_ro("capacity", [](const Exchange& self) { return self.open()->capacity(); });
  exchange.def_prop_ro("local_experts", [](const Exchange& self) { return self.open()->local_experts(); });

  exchange.def("dispatch", [](const Exchange& self, Address x, std::int64_t tokens, Address ids, bool wide_ids,
                              Address weights, Address scales, Address stream) {
    const ExpertIds expert_ids = wide_ids ? ExpertIds(pointer<std::int64_t>(ids)) : pointer<std::int32_t>(ids);
    return self.run([&](detail::Exchange& moe) {
      return moe.dispatch({pointer(x), tokens}, expert_ids, dispatch_options(weights, scales, stream));
    });
  });
  exchange.def("dispatch_along", [](const Exchange& self, Address x, std::int64_t tokens, const Routing& routing,
                                    Address weights, Address scales, Address stream) {
    return self.run([&](detail::Exchange& moe) {
      return moe.dispatch({pointer(x), tokens}, routing, dispatch_options(weights, scales, stream));
    });
  });
  exchange.def("combine",
               [](const Exchange& self, Address y, std::int64_t rows, const Routing& got, Address out, Address stream) {
                 self.run([&](detail::Exchange& moe) {
                   moe.combine({pointer(y), rows}, got, pointer(out), {.stream = stream_at(stream)});
                 });
               });
  exchange.def("combine_weights",
               [](const Exchange& self, Address g, std::int64_t rows, const Routing& got, Address out, Address stream) {
                 self.run([&](detail::Exchange& moe) {
                   moe.combine_weights({pointer(g), rows}, got, pointer<float>(out), {.stream = stream_at(stream)});
                 });
               });

  exchange.def_prop_ro("routing_bytes", [](const Exchange& self) {
    using detail::moe::RoutingOffsets;
    return std::pair(RoutingOffsets::kMostFixedBytes, RoutingOffsets::bytes_per_token(self.open()->shape()));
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
  exchange.def("routing_at", [](const Exchange& self, Address record, int tokens, bool wide_ids) {
    return self.open()->saved_at(pointer<std::byte>(record), tokens, id_dtype(wide_ids));
  });
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_results(module);
  bind_options(module);
  bind_exchange(module);
}

}  // namespace warpwire::python
