#include "backend/gpu/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "backend/gpu/vendor.hpp"
#include "base/decision.hpp"

namespace warpwire::detail::WW_VENDOR {
namespace {

std::string describe(const Driver& calls, Result result) {
  const char* name = error_name(calls, result);
  return fmt::format("{} ({})", name != nullptr ? name : "an unknown error", static_cast<int>(result));
}

[[noreturn]] void refuse(const std::string& trouble) {
  throw Unsupported(fmt::format("{} {}. Install a current driver, or use backend \"cpu\".", kLibrary, trouble));
}

Driver load_driver() {
  void* library = open_library();
  Driver calls{};
  bool is_needed = false;
  const auto find = [&]<class Pointer>(Call<Pointer>& call, const char* name, const char* symbol) {
    call = {reinterpret_cast<Pointer>(dlsym(library, symbol)), name};
    if (call.function == nullptr && is_needed) refuse(fmt::format("is too old: it has no {}", symbol));
  };
#define WW_QUOTE(versioned_name) #versioned_name
#define WW_FIND_SHARED(call, of_cuda, of_hip) \
  find(calls.call, WW_PICK(#of_cuda, #of_hip), WW_PICK(WW_QUOTE(of_cuda), WW_QUOTE(of_hip)));
#define WW_FIND(call) find(calls.call, #call, WW_QUOTE(call));
  WW_OPTIONAL_CALLS(WW_FIND)
  is_needed = true;
  WW_SHARED_CALLS(WW_FIND_SHARED)
  WW_VENDOR_CALLS(WW_FIND)
#undef WW_FIND
#undef WW_FIND_SHARED
#undef WW_QUOTE
  if (const Result result = calls.init.function(0); result != kSuccess)
    refuse(fmt::format("offers no GPU: {} failed with {}", calls.init.name, describe(calls, result)));
  return calls;
}

}  // namespace

const Driver& driver() { return decided<load_driver>(); }

void check(Result result, const char* call) {
  if (result == kSuccess) return;
  if (result == kNotInCapture) {
    throw InvalidArgument(
        fmt::format("This call cannot be made while a graph is being captured ({} failed with {}). "
                    "Make it before the capture begins.",
                    call, describe(driver(), result)));
  }
  throw DriverError(call, describe(driver(), result), result == kNoMemory);
}

}  // namespace warpwire::detail::WW_VENDOR
