#include "net/ucx_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <vector>

#include "base/libraries.hpp"
#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail::ucx {
namespace {

namespace fs = std::filesystem;

constexpr const char* kName = "libucp.so.0";

/// A process can hold only one UCX, whose parts find each other by name. So the first that exists is the only one
/// tried.
std::string choose_file() {
  if (const auto prefix = setting("WARPWIRE_UCX")) return fs::path(*prefix) / "lib" / kName;
  // In a wheel this library lies in site-packages/warpwire/lib, and UCX's own wheel in site-packages/libucx.
  const fs::path own_prefix = file_of(reinterpret_cast<const void*>(&choose_file)).parent_path().parent_path();
  for (const fs::path& prefix : {fs::path(setting("CONDA_PREFIX").value_or("")), own_prefix, fs::path(WW_UCX_PREFIX),
                                 own_prefix.parent_path() / "libucx"}) {
    std::error_code ignored;
    if (!prefix.empty() && fs::exists(prefix / "lib" / kName, ignored)) return prefix / "lib" / kName;
  }
  return kName;
}

class Loader {
 public:
  Loader() {
    void* loaded = dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
    const std::string file = choose_file();
    // It has threads and exit handlers, so it stays.
    void* handle = loaded != nullptr ? loaded : dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (handle == nullptr) {
      trouble = dlerror();
      return;
    }
#define WW_LOAD(Result, function, ...) load(handle, #function, functions.function);
    WW_UCX_FUNCTIONS(WW_LOAD)
#undef WW_LOAD
    // A library must not take the program's signals.
    if (loaded == nullptr && functions.ucs_debug_disable_signals != nullptr) functions.ucs_debug_disable_signals();
    if (functions.ucp_get_version != nullptr) check_version(loaded != nullptr);
  }

  Library functions{};
  std::string trouble;

 private:
  template <class Function>
  void load(void* handle, const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) trouble = fmt::format("{} has no {}", kName, name);
  }

  void check_version(bool was_loaded) {
    functions.file = file_of(reinterpret_cast<const void*>(functions.ucp_get_version));
    unsigned major = 0;
    unsigned minor = 0;
    unsigned release = 0;
    functions.ucp_get_version(&major, &minor, &release);
    if (major == kMajor && minor >= kLeastMinor) return;
    trouble = fmt::format("{} is version {}.{}.{}", functions.file, major, minor, release);
    if (was_loaded)
      trouble +=
          ", and this process has loaded it already, perhaps for MPI. Put the newer one first in LD_LIBRARY_PATH";
  }
};

}  // namespace

bool is_installed() { return immortal<Loader>().trouble.empty(); }

const Library& library() {
  const Loader& loader = immortal<Loader>();
  if (loader.trouble.empty()) return loader.functions;
  throw Unsupported(
      fmt::format("The network path needs UCX {}.{} or later: {}. Install conda-forge's `ucx`, or for TCP alone `pip "
                  "install libucx-cu13`. WARPWIRE_UCX names the folder that holds its lib/.",
                  kMajor, kLeastMinor, loader.trouble));
}

void check(Status status, const char* call) {
  if (status != Status::ok)
    throw Error(fmt::format("{} failed with \"{}\".", call, library().ucs_status_string(status)));
}

}  // namespace warpwire::detail::ucx
