// Reads and makes DLPack capsules.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "binding.hpp"

namespace warpwire::python {
namespace {

/// DLPack's type code, bits and lanes.
using ElementCode = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;

/// Another library's array, whose memory stays alive while this does.
struct Borrowed {
  nb::ndarray<nb::ro> array;
};

std::optional<Borrowed> borrow(nb::handle capsule, bool for_writing) {
  nb::ndarray<> writable;
  Borrowed borrowed;
  if (!for_writing) return nb::try_cast(capsule, borrowed.array, false) ? std::optional(borrowed) : std::nullopt;
  if (!nb::try_cast(capsule, writable, false)) return std::nullopt;
  return Borrowed{nb::ndarray<nb::ro>(writable)};
}

/// An object with `__dlpack__`.
nb::ndarray<nb::array_api> lend(nb::handle memory, ElementCode element, const std::vector<std::size_t>& shape,
                                const std::vector<std::int64_t>& strides, std::pair<int, int> device) {
  const auto [code, bits, lanes] = element;
  void* data = const_cast<void*>(nb::cast<const Memory&>(memory).data);
  return {data, shape.size(), shape.data(), memory, strides.data(), {code, bits, lanes}, device.first, device.second};
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  const auto list = [](const std::int64_t* values, std::size_t count) {
    return values != nullptr ? std::vector(values, values + count) : std::vector<std::int64_t>();
  };
  nb::class_<Borrowed>(module, "Borrowed")
      .def_prop_ro("address", [](const Borrowed& self) { return address_of(self.array.data()); })
      .def_prop_ro("shape", [=](const Borrowed& self) { return list(self.array.shape_ptr(), self.array.ndim()); })
      .def_prop_ro("strides", [=](const Borrowed& self) { return list(self.array.stride_ptr(), self.array.ndim()); })
      .def_prop_ro("element", [](const Borrowed& self) {
        const nb::dlpack::dtype dtype = self.array.dtype();
        return ElementCode{dtype.code, dtype.bits, dtype.lanes};
      });
  module.def("borrow", borrow);
  module.def("lend", lend);
}

}  // namespace warpwire::python
