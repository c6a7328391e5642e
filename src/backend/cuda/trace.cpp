// NVTX is a header that finds the profiler at run time. A build that lacks it has no ranges.
#include "backend/trace.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

warpwire::detail::TraceRange::TraceRange(const char* name) noexcept {
  // NVTX's own first use races with another thread's.
  [[maybe_unused]] static const bool kReady = (nvtxInitialize(nullptr), true);
  nvtxRangePushA(name);
}
warpwire::detail::TraceRange::~TraceRange() { nvtxRangePop(); }
#else
warpwire::detail::TraceRange::TraceRange(const char* /*name*/) noexcept {}
warpwire::detail::TraceRange::~TraceRange() = default;
#endif
