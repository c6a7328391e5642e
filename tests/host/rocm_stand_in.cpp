// Tests copy this under the names of ROCm's libraries. Each copy says when it is loaded.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

namespace {

[[gnu::constructor]] void announce() {
  Dl_info info{};
  dladdr(reinterpret_cast<const void*>(&announce), &info);
  std::fprintf(stderr, "loaded %s\n", info.dli_fname);
}

}  // namespace

/// A negative STAND_IN_HIP_VERSION is an error's code.
extern "C" int hipRuntimeGetVersion(int* version) {  // NOLINT(readability-identifier-naming)
  const char* text = std::getenv("STAND_IN_HIP_VERSION");
  *version = text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : 71526333;
  return *version < 0 ? -*version : 0;
}
