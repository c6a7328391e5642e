// A pretended stream runs each call on the calling thread, or records it during a capture.
#pragma once

#include "amd/pretended/hip_runtime.hpp"
#include "backend/cpu/block_pool.hpp"

namespace warpwire::pretended {

using Work = std::function<void(detail::BlockPool&)>;

/// The stream must be one of the current device.
void enqueue(hipStream_t stream, Work work);
bool is_capturing(hipStream_t stream);
/// Whether a capture that this thread began forbids it the calls that may wait for the device.
bool capture_forbids_waiting();

}  // namespace warpwire::pretended
