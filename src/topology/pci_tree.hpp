// How near PCI devices are to each other, by hwloc.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace warpwire::detail {

/// CUDA writes an address in capitals, and NVML gives its domain eight digits.
std::string as_in_sysfs(std::string address);

class PciTree {
 public:
  /// Reads this host's tree, or the one in HWLOC_XMLFILE. hwloc is loaded only here, so that all else works without it.
  /// Throws Unsupported if this build or machine lacks it.
  explicit PciTree(const char* library = "libhwloc.so.15");

  /// How many levels below the machine two devices share. It is greatest under one PCIe switch, and falls through the
  /// host bridge, the NUMA node and the package to 0, which is also the answer for an address that is not in the tree.
  /// Addresses look like "0000:3b:00.0", in either case, and with a domain of four digits or more.
  int nearness(const std::string& first, const std::string& second) const;

 private:
  /// For each address, what the device hangs from, outermost first.
  std::map<std::string, std::vector<std::uint64_t>> ancestors_;
};

}  // namespace warpwire::detail
