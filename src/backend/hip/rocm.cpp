#include "backend/hip/rocm.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/decision.hpp"
#include "base/libraries.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHipLibrary = "libamdhip64";
constexpr int kHipVersionsInAMajor = 10'000'000;
constexpr int kHipErrorNoDevice = 100;
// They have threads and exit handlers, so they stay.
constexpr int kLoadForGood = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;

[[noreturn]] void throw_no_hip(const std::string& reason) {
  throw Unsupported(
      fmt::format("The hip backend needs the runtime of HIP {0}, but {1}. Install a ROCm that has HIP {0}, or a torch "
                  "built for one. WARPWIRE_ROCM names the folder that holds its lib/.",
                  kHipMajor, reason));
}

/// 6 for libamdhip64.so.6.3.42134 and for links to it.
std::optional<int> major_in_name(const fs::path& file) {
  for (const std::string& name : {resolved(file).filename().string(), file.filename().string()}) {
    const std::size_t suffix = name.find(".so.");
    int major = 0;
    if (suffix != std::string::npos && std::from_chars(&name[suffix + 4], &name[name.size()], major).ec == std::errc{})
      return major;
  }
  return std::nullopt;
}

std::vector<fs::path> folders_with_hip() {
  if (const auto asked = setting("WARPWIRE_ROCM")) return {fs::path(*asked) / "lib"};
  std::vector<fs::path> folders;
  if (const auto prefix = setting("ROCM_PATH")) folders.push_back(fs::path(*prefix) / "lib");
  folders.emplace_back("/opt/rocm/lib");
  folders.push_back(own_library_folder().parent_path().parent_path() / "_rocm_sdk_core" / "lib");
  for (const fs::path& folder : search_folders(dlopen(nullptr, RTLD_NOW))) folders.push_back(folder);
  return folders;
}

/// A runtime cannot be unloaded, so the first that loads is the last that is tried.
void* load_hip() {
  std::vector<std::string> troubles;
  const auto note = [&](const std::string& trouble) {
    if (std::ranges::count(troubles, trouble) == 0) troubles.push_back(trouble);
  };
  for (const fs::path& folder : folders_with_hip()) {
    for (const fs::path& file : copies_in(folder, kHipLibrary)) {
      if (const int major = major_in_name(file).value_or(kHipMajor); major != kHipMajor) {
        note(fmt::format("{} is of HIP {}", resolved(file).string(), major));
      } else if (void* handle = dlopen(file.c_str(), kLoadForGood)) {
        return handle;
      } else {
        note(fmt::format("{} cannot be loaded ({})", resolved(file).string(), dlerror()));
        break;
      }
    }
  }
  const std::string soname = fmt::format("{}.so.{}", kHipLibrary, kHipMajor);
  if (const auto asked = setting("WARPWIRE_ROCM")) {
    if (troubles.empty()) note(fmt::format("WARPWIRE_ROCM=\"{}\" has no lib/{}", *asked, soname));
  } else if (void* cached = dlopen(soname.c_str(), kLoadForGood)) {
    return cached;
  }
  if (troubles.empty()) note(fmt::format("no {} is in ROCM_PATH, /opt/rocm, the pip SDK or the loader's path", soname));
  throw_no_hip(fmt::format("{}", fmt::join(troubles, ", and ")));
}

bool is_among(const fs::path& file, const std::vector<fs::path>& files) {
  return std::ranges::any_of(files, [&](const fs::path& other) { return is_same_file(file, other); });
}

void* reuse_hip(const fs::path& file) {
  if (const auto asked = setting("WARPWIRE_ROCM")) {
    const fs::path folder = fs::path(*asked) / "lib";
    if (const auto wanted = copies_in(folder, kHipLibrary); !is_among(file, wanted)) {
      throw InvalidArgument(fmt::format(
          "WARPWIRE_ROCM asks for {}, but this process has loaded {} already, perhaps for torch, and cannot use two. "
          "Unset WARPWIRE_ROCM, or make the program load the one that it names.",
          (wanted.empty() ? folder / kHipLibrary += ".so" : resolved(wanted.back())).string(),
          resolved(file).string()));
    }
  }
  void* handle = dlopen(file.c_str(), kLoadForGood | RTLD_NOLOAD);
  if (handle == nullptr) throw_no_hip(fmt::format("{} is loaded where warpwire cannot reach it", file.string()));
  return handle;
}

HipRuntime choose_hip() {
  const auto loaded = loaded_copies(kHipLibrary);
  void* handle = loaded.empty() ? load_hip() : reuse_hip(loaded.front());
  HipRuntime runtime{{handle, library_file(handle)}, 0};
  const std::string subject = runtime.file + (loaded.empty() ? "" : ", which this process has loaded already,");
  // The call starts the runtime, which is not worth it for one that will be refused.
  if (const int major = major_in_name(runtime.file).value_or(kHipMajor); major != kHipMajor)
    throw_no_hip(fmt::format("{} is of HIP {}", subject, major));
  const auto get_version = reinterpret_cast<int (*)(int*)>(dlsym(handle, "hipRuntimeGetVersion"));
  if (get_version == nullptr) throw_no_hip(subject + " has no hipRuntimeGetVersion");
  const int code = get_version(&runtime.version);
  if (code == kHipErrorNoDevice)
    throw Unsupported(fmt::format("{} finds no AMD GPU (hipErrorNoDevice). See what `warpwire doctor` says.", subject));
  if (code != 0) throw_no_hip(fmt::format("hipRuntimeGetVersion of {} failed with code {}", runtime.file, code));
  if (runtime.version / kHipVersionsInAMajor != kHipMajor)
    throw_no_hip(fmt::format("{} is of HIP {}", subject, hip_version_text(runtime.version)));
  if (const auto mixture = describe_mixed_rocm(runtime)) log_warning(*mixture);
  return runtime;
}

/// What the loader would give the runtime, were it to ask by the name that its own copy has.
std::vector<fs::path> copies_to_come(const HipRuntime& runtime, const std::vector<fs::path>& own) {
  // Sorted by name, the soname is the first with a version.
  auto name = std::ranges::find_if(own, [](const fs::path& file) { return file.extension() != ".so"; });
  if (name == own.end()) name = own.begin();
  if (name == own.end()) return {};
  for (const fs::path& folder : search_folders(runtime.handle)) {
    std::error_code ignored;
    if (fs::exists(folder / name->filename(), ignored)) return {folder / name->filename()};
  }
  return {};
}

SharedLibrary choose_hsakmt() {
  const fs::path rocms = fs::path(hip_runtime().file).parent_path() / "libhsakmt.so.1";
  const fs::path ours = own_library_folder() / "libwarpwire_hsakmt.so";
  std::string reason = fmt::format("there is neither {} nor {}", rocms.string(), ours.string());
  for (const fs::path& file : {rocms, ours}) {
    std::error_code ignored;
    if (!fs::exists(file, ignored)) continue;
    if (void* handle = dlopen(file.c_str(), kLoadForGood)) return {handle, resolved(file)};
    reason = fmt::format("{} cannot be loaded ({})", file.string(), dlerror());
  }
  throw Unsupported(
      fmt::format("SDMA queues need hsakmt, but {}. Build warpwire where ROCm's libhsakmt.a is installed, or put a "
                  "shared libhsakmt.so.1 beside the HIP runtime.",
                  reason));
}

}  // namespace

const HipRuntime& hip_runtime() { return decided<choose_hip>(); }
const SharedLibrary& hsakmt_library() { return decided<choose_hsakmt>(); }

std::string hip_version_text(int version) {
  return fmt::format("{}.{}.{}", version / kHipVersionsInAMajor, version / 100'000 % 100, version % 100'000);
}

std::optional<std::string> describe_mixed_rocm(const HipRuntime& runtime) {
  const fs::path home = fs::path(runtime.file).parent_path();
  std::vector<std::string> strangers;
  for (const char* part : {kHipLibrary, "libhsa-runtime64", "libamd_comgr"}) {
    const auto own = copies_in(home, part);
    const auto loaded = loaded_copies(part);
    for (const fs::path& file : loaded.empty() ? copies_to_come(runtime, own) : loaded) {
      // Spack and Nix give each part a folder of its own, so another folder alone proves nothing.
      const bool has_a_twin = !own.empty() || !copies_in(resolved(file).parent_path(), kHipLibrary).empty();
      if (has_a_twin && !is_among(file, own)) strangers.push_back(resolved(file));
    }
  }
  if (strangers.empty()) return std::nullopt;
  return fmt::format(
      "Two ROCm installations are mixed in this process: the HIP runtime is {}, but it has or will load {}. That can "
      "show as \"out of memory\" on an empty GPU. Take the other installation out of LD_LIBRARY_PATH and LD_PRELOAD, "
      "or name it in WARPWIRE_ROCM.",
      runtime.file, fmt::join(strangers, " and "));
}

}  // namespace warpwire::detail
