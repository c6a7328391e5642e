#include "binding.hpp"
#include "warpwire/error.hpp"

namespace warpwire::python {
namespace {

template <class... Details>
void set_error(const char* name, const Error& error, const Details&... details) {
  const nb::object type = nb::module_::import_("warpwire._errors").attr(name);
  // A message can quote a peer, or a name that was cut in the middle of a character.
  const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(type.ptr(), type(message, details...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PeerError& error) {
    set_error("PeerError", error, error.ranks());
  } catch (const InvalidArgument& error) {
    set_error("InvalidArgument", error);
  } catch (const Unsupported& error) {
    set_error("Unsupported", error);
  } catch (const OutOfMemory& error) {
    set_error("OutOfMemory", error);
  } catch (const CapacityExceeded& error) {
    set_error("CapacityExceeded", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

}  // namespace
}  // namespace warpwire::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_core, module) {
  using namespace warpwire::python;
  // A program may exit with nothing closed.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("VERSION") = WW_VERSION;
  nb::class_<Memory>(module, "Memory").def_prop_ro("address", [](const Memory& self) { return address_of(self.data); });
  bind_communicator(module);
  bind_device_handles(module);
  bind_dlpack(module);
  bind_kernels(module);
  bind_moe(module);
  bind_shareable_memory(module);
  bind_tensor_reader(module);
}
