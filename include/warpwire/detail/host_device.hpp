#pragma once

#if defined(__HIP__)
// A call that took a kernel's arguments by reference would move them all from scalar registers to memory.
#define WW_HOST_DEVICE __attribute__((host, device, always_inline))
#elif defined(__CUDACC__)
#define WW_HOST_DEVICE __attribute__((host, device))
#else
#define WW_HOST_DEVICE
#endif
