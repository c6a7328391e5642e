// The CUDA driver, loaded at run time so that one build also runs where there is none.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace warpwire::detail::cuda {

// cuda.h renames many of these to the versions that it declares, here and wherever they are called.
#define WW_CUDA_FUNCTIONS(X)                \
  X(cuCtxGetCurrent)                        \
  X(cuCtxGetDevice)                         \
  X(cuCtxGetStreamPriorityRange)            \
  X(cuCtxSetCurrent)                        \
  X(cuDeviceGet)                            \
  X(cuDeviceGetAttribute)                   \
  X(cuDeviceGetCount)                       \
  X(cuDeviceGetName)                        \
  X(cuDeviceGetUuid)                        \
  X(cuDevicePrimaryCtxRetain)               \
  X(cuEventCreate)                          \
  X(cuEventDestroy)                         \
  X(cuEventQuery)                           \
  X(cuEventRecord)                          \
  X(cuEventSynchronize)                     \
  X(cuFuncGetAttribute)                     \
  X(cuFuncLoad)                             \
  X(cuFuncSetAttribute)                     \
  X(cuGetErrorName)                         \
  X(cuGraphDestroy)                         \
  X(cuGraphExecDestroy)                     \
  X(cuGraphInstantiateWithFlags)            \
  X(cuGraphLaunch)                          \
  X(cuGraphUpload)                          \
  X(cuInit)                                 \
  X(cuKernelGetFunction)                    \
  X(cuLaunchKernelEx)                       \
  X(cuMemAddressFree)                       \
  X(cuMemAddressReserve)                    \
  X(cuMemAllocAsync)                        \
  X(cuMemCreate)                            \
  X(cuMemExportToShareableHandle)           \
  X(cuMemFreeAsync)                         \
  X(cuMemGetAddressRange)                   \
  X(cuMemGetAllocationGranularity)          \
  X(cuMemGetAllocationPropertiesFromHandle) \
  X(cuMemGetInfo)                           \
  X(cuMemHostGetDevicePointer)              \
  X(cuMemHostRegister)                      \
  X(cuMemImportFromShareableHandle)         \
  X(cuMemMap)                               \
  X(cuMemRelease)                           \
  X(cuMemRetainAllocationHandle)            \
  X(cuMemSetAccess)                         \
  X(cuMemUnmap)                             \
  X(cuMemcpyAsync)                          \
  X(cuMemcpyDtoDAsync)                      \
  X(cuMemsetD8Async)                        \
  X(cuModuleEnumerateFunctions)             \
  X(cuModuleGetFunction)                    \
  X(cuModuleGetFunctionCount)               \
  X(cuModuleLoadData)                       \
  X(cuPointerGetAttribute)                  \
  X(cuStreamBatchMemOp)                     \
  X(cuStreamBeginCapture)                   \
  X(cuStreamCreate)                         \
  X(cuStreamCreateWithPriority)             \
  X(cuStreamDestroy)                        \
  X(cuStreamEndCapture)                     \
  X(cuStreamIsCapturing)                    \
  X(cuStreamQuery)                          \
  X(cuStreamSynchronize)                    \
  X(cuStreamWaitEvent)                      \
  X(cuThreadExchangeStreamCaptureMode)

// These are null where the driver is older than the toolkit.
#if CUDA_VERSION >= 13000
#define WW_CUDA_OPTIONAL_FUNCTIONS(X) X(cuMemcpyBatchAsync)
#else
#define WW_CUDA_OPTIONAL_FUNCTIONS(X)
#endif

struct Driver {
#define WW_DECLARE(function) decltype(&::function) function;
  WW_CUDA_FUNCTIONS(WW_DECLARE)
  WW_CUDA_OPTIONAL_FUNCTIONS(WW_DECLARE)
#undef WW_DECLARE
};

/// Throws Unsupported if there is no driver or no GPU.
const Driver& driver();

/// Throws unless `result` is success.
void check(CUresult result, const char* call);

#define WW_CUDA(function, ...) \
  ::warpwire::detail::cuda::check(::warpwire::detail::cuda::driver().function(__VA_ARGS__), #function)

// NOLINTBEGIN(bugprone-exception-escape): where there is a context, the driver has loaded and driver() cannot throw.

/// Makes a context current for a scope, and leaves the caller's thread as it was.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept : context_(context) {
    driver().cuCtxGetCurrent(&previous_);
    if (previous_ != context_) driver().cuCtxSetCurrent(context_);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != context_) driver().cuCtxSetCurrent(previous_);
  }

 private:
  CUcontext context_;
  CUcontext previous_ = nullptr;
};

/// For work, such as clean-up, that may run while a graph is being captured and must not spoil the capture.
class RelaxedScope : ContextScope {
 public:
  explicit RelaxedScope(CUcontext context) noexcept : ContextScope(context) {
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~RelaxedScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// NOLINTEND(bugprone-exception-escape)

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }
inline std::byte* host_form(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

}  // namespace warpwire::detail::cuda
