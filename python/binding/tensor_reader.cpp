// Reads a torch tensor in one call. Asking for each fact from Python costs an eager dispatch more than its launch.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include "binding.hpp"

namespace warpwire::python {
namespace {

using Describe = int (*)(void* array, nb::dlpack::dltensor* out);

/// The start of DLPack's table of C functions, in major version 1.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older;
  const void* other_functions[3];
  Describe describe;
};

/// Null where the type has none, as in an older torch.
Describe describer_of(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major_version == 1 ? table->describe : nullptr;
}

bool is_contiguous(const nb::dlpack::dltensor& tensor) {
  std::int64_t run = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != run) return false;
    if (__builtin_mul_overflow(run, tensor.shape[axis], &run)) return false;
  }
  return true;
}

nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object shape_of(const nb::dlpack::dltensor& tensor) {
  nb::object shape = owned(PyTuple_New(tensor.ndim));
  for (int axis = 0; axis < tensor.ndim; ++axis)
    PyTuple_SetItem(shape.ptr(), axis, nb::int_(tensor.shape[axis]).release().ptr());
  return shape;
}

class TensorReader {
 public:
  TensorReader(nb::object type, std::pair<int, int> device, nb::dict elements)
      : type_(std::move(type)),
        describe_(describer_of(type_)),
        device_(std::move(device)),
        elements_(std::move(elements)) {}

  /// The address, shape and element of a plain tensor: of exactly that type, contiguous, on that device, with a dtype
  /// among those elements, and neither complex, negated nor in need of a gradient. For anything else it gives None.
  nb::object read(nb::handle array) const {
    if (describe_ == nullptr || !array.type().is(type_)) return nb::none();
    if (owned(PyObject_GetAttr(array.ptr(), requires_grad_.ptr())).is(Py_True)) return nb::none();
    if (owned(PyObject_CallMethodObjArgs(array.ptr(), is_neg_.ptr(), nullptr)).is(Py_True)) return nb::none();
    // Asked of torch, as DLPack gives some of its dtypes the same code.
    const nb::object dtype = owned(PyObject_GetAttr(array.ptr(), dtype_.ptr()));
    const nb::object element = nb::borrow(PyDict_GetItem(elements_.ptr(), dtype.ptr()));
    if (!element.is_valid()) return nb::none();

    nb::dlpack::dltensor tensor;
    if (describe_(array.ptr(), &tensor) != 0) {
      // The package finds out what is wrong with it.
      PyErr_Clear();
      return nb::none();
    }
    const bool may_be_conjugated = tensor.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex);
    const bool is_here = std::pair(tensor.device.device_type, tensor.device.device_id) == device_;
    if (may_be_conjugated || !is_here || !is_contiguous(tensor)) return nb::none();
    return nb::make_tuple(address_of(tensor.data) + tensor.byte_offset, shape_of(tensor), element);
  }

 private:
  nb::object type_;
  Describe describe_;
  std::pair<int, int> device_;
  nb::dict elements_;
  nb::object requires_grad_ = owned(PyUnicode_InternFromString("requires_grad"));
  nb::object is_neg_ = owned(PyUnicode_InternFromString("is_neg"));
  nb::object dtype_ = owned(PyUnicode_InternFromString("dtype"));
};

}  // namespace

void bind_tensor_reader(nb::module_& module) {
  nb::class_<TensorReader>(module, "TensorReader").def("read", &TensorReader::read);
  // torch.compile warns of a constructor that it cannot trace, but not of a function.
  module.def("tensor_reader", [](nb::object type, std::pair<int, int> device, nb::dict elements) {
    return TensorReader(std::move(type), device, std::move(elements));
  });
}

}  // namespace warpwire::python
