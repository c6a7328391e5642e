#include "backend/cuda/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "backend/backend.hpp"

namespace warpwire::detail::cuda {
namespace {

std::string describe(const Driver& functions, CUresult result) {
  const char* name = "an unknown error";
  functions.cuGetErrorName(result, &name);
  return fmt::format("{} ({})", name != nullptr ? name : "an unknown error", static_cast<int>(result));
}

struct LoadedDriver {
  LoadedDriver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      trouble = fmt::format("The NVIDIA driver cannot be loaded ({})", dlerror());
      return;
    }
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
      if (function == nullptr) trouble = fmt::format("The NVIDIA driver is too old: it has no {}", name);
    };
#define WW_QUOTE(versioned_name) #versioned_name
#define WW_FIND(function) find(functions.function, WW_QUOTE(function));
    WW_CUDA_OPTIONAL_FUNCTIONS(WW_FIND)
    trouble.clear();
    WW_CUDA_FUNCTIONS(WW_FIND)
#undef WW_FIND
#undef WW_QUOTE
    if (!trouble.empty()) return;
    if (const CUresult result = functions.cuInit(0); result != CUDA_SUCCESS) {
      trouble = fmt::format("The NVIDIA driver offers no GPU: cuInit failed with {}", describe(functions, result));
    }
  }

  Driver functions{};
  std::string trouble;
};

}  // namespace

const Driver& driver() {
  const LoadedDriver& loaded = immortal<LoadedDriver>();
  if (!loaded.trouble.empty()) throw Unsupported(loaded.trouble + ". Install a current one, or use backend \"cpu\".");
  return loaded.functions;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    throw InvalidArgument(
        fmt::format("This call cannot be made while a graph is being captured ({} failed with {}). "
                    "Make it before the capture begins.",
                    call, describe(driver(), result)));
  }
  throw DriverError(call, describe(driver(), result), result == CUDA_ERROR_OUT_OF_MEMORY);
}

}  // namespace warpwire::detail::cuda
