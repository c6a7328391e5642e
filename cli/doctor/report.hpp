// What `warpwire doctor` finds out about a machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/cards.hpp"
#include "topology/kfd.hpp"
#include "warpwire/path.hpp"

namespace warpwire::doctor {

struct Link {
  int to;            ///< A place in `Report::gpus`.
  std::string kind;  ///< "xgmi", "nvlink", "pcie", or "pcie_switch" under one PCIe switch.
  bool peer_access;
};

struct Gpu {
  std::string vendor;  ///< "amd" or "nvidia".
  std::string pci;
  std::string arch;
  std::string name{};
  std::optional<int> ordinal{};  ///< In this process, if its runtime can use it.
  std::optional<detail::KfdGpu> kfd{};
  std::vector<Link> links{};
};

/// A library that is loaded at run time.
struct Runtime {
  std::string name;  ///< "cuda", "hip", "hsakmt" or "ucx".
  std::string file{};
  std::string version{};
  std::string release{};  ///< Of ROCm.
  std::optional<int> devices{};
  std::string trouble{};  ///< Why it cannot be used, or empty.
};

/// A checked transfer between two devices, which are given by their ordinals.
struct Trial {
  std::string backend;
  int from;
  int to;
  Path path;
  std::string trouble;  ///< Empty if it worked.
};

enum class Severity { problem, advice, note };

struct Finding {
  Severity severity;
  std::string topic;  ///< For scripts to match.
  std::string text;   ///< What is so, and what to do.
};

struct Report {
  const Runtime* runtime(const std::string& name) const;
  bool has_vendor(const std::string& vendor) const;

  std::vector<Gpu> gpus;
  std::vector<int> unreadable_kfd_nodes;
  std::vector<Runtime> runtimes;
  std::vector<detail::Card> cards;
  std::vector<Trial> trials;
  std::vector<Finding> findings;
};

/// With a `sysfs_root`, which may be another machine's, the GPUs are those in it and no transfer is tried.
Report examine(const std::optional<std::string>& sysfs_root);

std::string as_text(const Report& report);
std::string as_json(const Report& report);

const char* name_of(Severity severity);

}  // namespace warpwire::doctor
