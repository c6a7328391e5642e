#include "topology/pci_tree.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <memory>

#include "base/system.hpp"
#include "warpwire/error.hpp"

#if __has_include(<hwloc.h>)
#include <hwloc.h>
#endif

namespace warpwire::detail {
namespace {

using Ancestors = std::map<std::string, std::vector<std::uint64_t>>;

[[noreturn]] void throw_no_hwloc(const std::string& reason) {
  throw Unsupported(
      fmt::format("Finding the network card nearest to each GPU needs hwloc 2, but {}, or name one device for each "
                  "rank, in that rank's own options or WARPWIRE_NET_DEVICES.",
                  reason));
}

#if defined(HWLOC_API_VERSION) && HWLOC_API_VERSION >> 16 == 2

void* load(const char* library) {
  // Never closed: the libraries that hwloc brings in are not all safe to unload.
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw_no_hwloc(fmt::format("it cannot be loaded ({}). Install hwloc (Debian's libhwloc15)", dlerror()));
  }
  return handle;
}

void* find(void* handle, const char* name) {
  void* function = dlsym(handle, name);
  if (function == nullptr) throw_no_hwloc(fmt::format("the one here has no {}. Install hwloc again", name));
  return function;
}

void check(int result, const char* call) {
  if (result == 0) return;
  const int code = errno;
  const auto file = setting("HWLOC_XMLFILE");
  throw_no_hwloc(fmt::format("{} failed with {}. {}", call, describe_errno(code),
                             file ? fmt::format("Check HWLOC_XMLFILE=\"{}\"", *file) : "See what `lstopo` says"));
}

// The header's inline helpers call into the library directly, so none of them may be used.
#define WW_FIND(function) reinterpret_cast<decltype(&function)>(find(handle, #function))
#define WW_CALL(function, ...) check(WW_FIND(function)(__VA_ARGS__), #function)

Ancestors read_ancestors(const char* library) {
  void* handle = load(library);
  const auto destroy = WW_FIND(hwloc_topology_destroy);
  hwloc_topology_t topology = nullptr;
  WW_CALL(hwloc_topology_init, &topology);
  const std::unique_ptr<hwloc_topology, decltype(destroy)> owner(topology, destroy);
  // Ranks that are confined to different cores must still see the same tree.
  WW_CALL(hwloc_topology_set_flags, topology, HWLOC_TOPOLOGY_FLAG_WHOLE_SYSTEM);
  WW_CALL(hwloc_topology_set_type_filter, topology, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
  WW_CALL(hwloc_topology_set_type_filter, topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  WW_CALL(hwloc_topology_load, topology);

  Ancestors ancestors;
  const hwloc_obj* device = WW_FIND(hwloc_get_obj_by_depth)(topology, HWLOC_TYPE_DEPTH_PCI_DEVICE, 0);
  for (; device != nullptr; device = device->next_cousin) {
    const auto& pci = device->attr->pcidev;
    auto& chain = ancestors[fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func)];
    for (const hwloc_obj* above = device->parent; above->parent != nullptr; above = above->parent) {
      chain.insert(chain.begin(), above->gp_index);
    }
  }
  return ancestors;
}

#undef WW_CALL
#undef WW_FIND

#else

Ancestors read_ancestors(const char* /*library*/) {
  throw_no_hwloc("warpwire was built without it. Install hwloc (Debian's libhwloc-dev) and build again");
}

#endif

}  // namespace

std::string as_in_sysfs(std::string address) {
  while (address.size() > std::string_view("0000:00:00.0").size() && address.front() == '0') address.erase(0, 1);
  for (char& letter : address) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return address;
}

PciTree::PciTree(const char* library) : ancestors_(read_ancestors(library)) {}

int PciTree::nearness(const std::string& first, const std::string& second) const {
  const auto one = ancestors_.find(as_in_sysfs(first));
  const auto other = ancestors_.find(as_in_sysfs(second));
  if (one == ancestors_.end() || other == ancestors_.end()) return 0;
  return static_cast<int>(std::ranges::mismatch(one->second, other->second).in1 - one->second.begin());
}

}  // namespace warpwire::detail
