#pragma once

namespace warpwire::detail {

/// Names a scope of host code, and so the kernels that it launches, for a profiler. With none attached it does nothing.
class TraceRange {
 public:
  explicit TraceRange(const char* name) noexcept;
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace warpwire::detail
