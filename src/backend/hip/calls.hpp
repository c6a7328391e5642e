// The calls that only the HIP backend makes.
#pragma once

#include <hip/hip_runtime_api.h>

// The header renames some of these to the versions that it declares, here and wherever they are called.
#define WW_VENDOR_CALLS(X)  \
  X(hipDeviceGetAttribute)  \
  X(hipDeviceGetPCIBusId)   \
  X(hipGetDeviceProperties) \
  X(hipGetErrorName)        \
  X(hipGetFuncBySymbol)     \
  X(hipGetLastError)        \
  X(hipMallocAsync)         \
  X(hipMemcpyAsync)         \
  X(hipModuleLaunchKernel)  \
  X(hipStreamWriteValue32)  \
  X(hipStreamWriteValue64)

#define WW_OPTIONAL_CALLS(X)

namespace warpwire::detail::hip {

// The header adds C++ overloads of hipMallocAsync.
using MallocAsync = hipError_t (*)(void**, size_t, hipStream_t);
MallocAsync exported(MallocAsync function);

}  // namespace warpwire::detail::hip
