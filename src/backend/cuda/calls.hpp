// The calls that only the CUDA backend makes.
#pragma once

#include <cuda.h>

// The header renames some of these to the versions that it declares, here and wherever they are called.
#define WW_VENDOR_CALLS(X)                  \
  X(cuDeviceGet)                            \
  X(cuDeviceGetAttribute)                   \
  X(cuDeviceGetName)                        \
  X(cuDeviceGetUuid)                        \
  X(cuDevicePrimaryCtxRetain)               \
  X(cuDriverGetVersion)                     \
  X(cuFuncGetAttribute)                     \
  X(cuFuncLoad)                             \
  X(cuFuncSetAttribute)                     \
  X(cuGetErrorName)                         \
  X(cuKernelGetFunction)                    \
  X(cuLaunchKernelEx)                       \
  X(cuMemAllocAsync)                        \
  X(cuMemGetAddressRange)                   \
  X(cuMemGetAllocationPropertiesFromHandle) \
  X(cuMemRetainAllocationHandle)            \
  X(cuMemcpyAsync)                          \
  X(cuMemcpyDtoDAsync)                      \
  X(cuModuleEnumerateFunctions)             \
  X(cuModuleGetFunctionCount)               \
  X(cuStreamBatchMemOp)

// These are missing where the driver is older than the toolkit.
#if CUDA_VERSION >= 13000
#define WW_OPTIONAL_CALLS(X) X(cuMemcpyBatchAsync)
#else
#define WW_OPTIONAL_CALLS(X)
#endif
