// The whole device API. nvcc or hipcc compiles it for the GPU, and a plain C++ compiler for the CPU backend.
#pragma once

#include "warpwire/device/channel.hpp"
#include "warpwire/device/comm.hpp"
#include "warpwire/device/groups.hpp"
#include "warpwire/device/mailbox.hpp"
#include "warpwire/device/quantize.hpp"
#include "warpwire/device/rails.hpp"
#include "warpwire/device/rows.hpp"
#include "warpwire/device/window.hpp"

#if !defined(WW_COMPILED_AT_RUN_TIME)
#include "warpwire/device/launcher.hpp"
#endif
