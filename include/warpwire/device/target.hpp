// Chooses the target layer. Each target defines the same macros and the same names in `target`; target/cpu.hpp
// states their contracts. Device code lives in the inline namespace WW_TARGET, so one program can hold the same
// source compiled for several targets.
#pragma once

#if defined(WW_TARGET_HEADER)
#include WW_TARGET_HEADER
#elif defined(__HIP__)
#include "warpwire/device/target/hip.hpp"
#elif defined(__CUDACC__)
#include "warpwire/device/target/cuda.hpp"
#else
#include "warpwire/device/target/cpu.hpp"
#endif
