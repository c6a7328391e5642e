#pragma once

#include <vector>

namespace warpwire::detail {

/// While it lives, a forked child does not get these descriptors. A child that held a rank's sockets open, as a data
/// loader's worker would, would hide the rank's end from its peers.
class KeptFromChildren {
 public:
  explicit KeptFromChildren(std::vector<int> descriptors);
  KeptFromChildren(const KeptFromChildren&) = delete;
  KeptFromChildren& operator=(const KeptFromChildren&) = delete;
  ~KeptFromChildren();

 private:
  std::vector<int> descriptors_;
};

}  // namespace warpwire::detail
