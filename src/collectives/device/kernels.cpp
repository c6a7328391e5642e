// The collectives' entry points. This file is compiled for every target.
#include "backend/program.hpp"
#include "collectives/device/across.hpp"
#include "collectives/device/pull.hpp"
#include "collectives/device/push.hpp"

using namespace warpwire;
using namespace warpwire::detail::collectives;

// The host starts every kernel early, so each begins by waiting for the one before.

WW_PROGRAM_KERNEL void push_words(WW_IN_PLACE Arguments arguments) {
  await_previous_kernel();
  Pusher<true>(arguments).run();
}

WW_PROGRAM_KERNEL void push_bytes(WW_IN_PLACE Arguments arguments) {
  await_previous_kernel();
  Pusher<false>(arguments).run();
}

WW_PROGRAM_KERNEL void pull(WW_IN_PLACE Arguments arguments) {
  WW_SHARED PullShared shared;
  await_previous_kernel();
  Puller(arguments, shared).run();
}

WW_PROGRAM_KERNEL void meet(WW_IN_PLACE Arguments arguments) {
  await_previous_kernel();
  meet_between_copies(arguments);
}

WW_PROGRAM_KERNEL void across(WW_IN_PLACE Arguments arguments) {
  WW_SHARED AcrossShared shared;
  await_previous_kernel();
  Across(arguments, shared).run();
}

WW_PROGRAM(WW_ENTRY(push_words), WW_ENTRY(push_bytes), WW_ENTRY(pull), WW_ENTRY(meet), WW_ENTRY(across))
