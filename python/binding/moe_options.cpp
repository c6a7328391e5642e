// An exchange's options, and the shape that comes of them.
#include "binding.hpp"
#include "moe/shape.hpp"
#include "warpwire/moe.hpp"

namespace warpwire::python {

void bind_moe_options(nb::module_& module) {
  nb::enum_<Layout> layouts(module, "Layout");
  for (const Layout layout : {Layout::tokens, Layout::experts, Layout::experts_padded}) {
    layouts.value(std::string(layout_name(layout)).c_str(), layout);
  }
  nb::enum_<Quantize> formats(module, "Quantize");
  for (int index = 0; index <= static_cast<int>(Quantize::fp8_cast); ++index) {
    formats.value(std::string(quantize_name(static_cast<Quantize>(index))).c_str(), static_cast<Quantize>(index));
  }
  nb::enum_<ScaleOrder>(module, "ScaleOrder").value("row", ScaleOrder::row).value("column", ScaleOrder::column);

  nb::class_<MoeOptions>(module, "MoeOptions")
      .def(nb::init<>())
      .def_rw("num_experts", &MoeOptions::num_experts)
      .def_rw("top_k", &MoeOptions::top_k)
      .def_rw("hidden", &MoeOptions::hidden)
      .def_rw("max_tokens", &MoeOptions::max_tokens)
      .def_prop_rw(
          "dtype", [](const MoeOptions& self) { return std::string(dtype_name(self.dtype)); },
          [](MoeOptions& self, const std::string& name) { self.dtype = dtype_named(name); })
      .def_prop_rw(
          "combine_dtype",
          [](const MoeOptions& self) { return std::string(dtype_name(detail::moe::combine_dtype_of(self))); },
          [](MoeOptions& self, const std::string& name) { self.combine_dtype = dtype_named(name); })
      .def_rw("scale_bytes", &MoeOptions::scale_bytes)
      .def_rw("extra_bytes", &MoeOptions::extra_bytes)
      .def_rw("layout", &MoeOptions::layout)
      .def_rw("alignment", &MoeOptions::alignment)
      .def_rw("quantize", &MoeOptions::quantize)
      .def_rw("scale_order", &MoeOptions::scale_order)
      .def_rw("combine_quantize", &MoeOptions::combine_quantize)
      .def_rw("capacity", &MoeOptions::capacity)
      .def_rw("expert_ranks", &MoeOptions::expert_ranks)
      .def_rw("local_ids", &MoeOptions::local_ids)
      .def_rw("zero_unused", &MoeOptions::zero_unused)
      .def_rw("blocks", &MoeOptions::blocks)
      .def_rw("buffers", &MoeOptions::buffers)
      .def_rw("counters", &MoeOptions::counters)
      .def("bytes_needed", [](const MoeOptions& self, const std::vector<int>& node_sizes) {
        return MoeExchange::bytes_needed_across(node_sizes, self);
      });
}

}  // namespace warpwire::python
