#pragma once

#include <vector>

#include "backend/backend.hpp"
#include "comm/membership.hpp"

namespace warpwire::detail {

/// The copy engines' rings that a rank's kernels write themselves, where its backend has such.
class EngineRings {
 public:
  /// `status` is the rank's, as the host and as kernels see it.
  EngineRings(Backend& backend, const Membership& membership, const HostStatus& status, HostStatus* device_status);

  /// For CommHandle::engine_rings.
  const EngineRing* table() const { return reinterpret_cast<const EngineRing*>(table_.get()); }
  /// Whether the engines have read all that the rank has posted. Any thread may ask.
  bool idle() const noexcept;

 private:
  const HostStatus& status_;
  std::vector<EngineRing> rings_;  ///< Of the local team.
  std::shared_ptr<std::byte> table_;
};

}  // namespace warpwire::detail
