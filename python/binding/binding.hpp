// `warpwire._core`: a thin, private layer that takes addresses. The package refuses bad arrays and gives the names.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "warpwire/dtype.hpp"
#include "warpwire/stream.hpp"

namespace warpwire::python {

namespace nb = nanobind;

/// How Python holds a pointer or a stream.
using Address = std::uintptr_t;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}
inline Address address_of(const void* data) { return reinterpret_cast<Address>(data); }
inline Stream stream_at(Address address) { return {pointer(address)}; }

inline Dtype dtype_named(const std::string& name) {
  // dtype_name throws past the last.
  for (int index = 0;; ++index) {
    if (dtype_name(static_cast<Dtype>(index)) == name) return static_cast<Dtype>(index);
  }
}

/// Device memory that stays mapped while this lives.
struct Memory {
  std::shared_ptr<const void> owner;
  const void* data;
};

void bind_communicator(nb::module_& module);
void bind_device_handles(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_moe_options(nb::module_& module);
void bind_shareable_memory(nb::module_& module);
void bind_tensor_reader(nb::module_& module);

}  // namespace warpwire::python
