#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace warpwire::detail {

struct WindowMemory;

/// A rank's windows whose memory is still mapped. Any thread may use it.
class WindowTable {
 public:
  /// Gives the window its id.
  void enter(const std::shared_ptr<WindowMemory>& memory);
  std::shared_ptr<const WindowMemory> with_id(std::uint32_t id) const;
  /// Whether this rank's part of some window holds all these bytes.
  bool holds(const void* data, std::size_t bytes) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::uint32_t, std::weak_ptr<const WindowMemory>> by_id_;
  std::uint32_t last_id_ = 0;
};

}  // namespace warpwire::detail
