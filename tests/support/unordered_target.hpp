// The CPU target with its releases taken out. ThreadSanitizer must find a race in it, or it is seeing nothing.
#pragma once

// The standard library keeps its own.
#include <atomic>
#include <memory>
#include <thread>

#undef __ATOMIC_RELEASE
#define __ATOMIC_RELEASE __ATOMIC_RELAXED  // NOLINT(bugprone-reserved-identifier)
#define cpu_target unordered_target        // NOLINT(readability-identifier-naming)

#include "warpwire/device/target/cpu.hpp"
