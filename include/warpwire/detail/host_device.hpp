#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define WW_HOST_DEVICE __attribute__((host, device))
#else
#define WW_HOST_DEVICE
#endif
