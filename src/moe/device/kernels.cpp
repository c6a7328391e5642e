// The exchange's entry points. This file is compiled for every target.
#include "backend/program.hpp"
#include "moe/device/combine.hpp"
#include "moe/device/dispatch.hpp"

using namespace warpwire;
using namespace warpwire::detail::moe;

// The scheduler starts every kernel early, so every kernel must come from this.
#define WW_MOE_KERNEL(name, Arguments, ...)                      \
  WW_PROGRAM_KERNEL void name(WW_IN_PLACE Arguments arguments) { \
    await_previous_kernel();                                     \
    __VA_ARGS__(arguments);                                      \
  }

#define WW_MOE_KERNELS(path)                                                              \
  WW_MOE_KERNEL(dispatch_##path, DispatchArguments, dispatch_rows<RowPath::path>)         \
  WW_MOE_KERNEL(combine_f32_##path, CombineArguments, combine_rows<float, RowPath::path>) \
  WW_MOE_KERNEL(combine_f16_##path, CombineArguments, combine_rows<Half, RowPath::path>)  \
  WW_MOE_KERNEL(combine_bf16_##path, CombineArguments, combine_rows<Bfloat16, RowPath::path>)

#define WW_MOE_ENTRIES(path) \
  WW_ENTRY(dispatch_##path), WW_ENTRY(combine_f32_##path), WW_ENTRY(combine_f16_##path), WW_ENTRY(combine_bf16_##path)

WW_MOE_KERNEL(combine_weights, CombineArguments, combine_slots)
WW_MOE_KERNEL(save_routing, SaveArguments, save_dispatch)
WW_MOE_KERNELS(vector)

#if defined(WW_HAS_BULK_ROWS)
WW_MOE_KERNELS(bulk)
WW_PROGRAM(WW_ENTRY(combine_weights), WW_ENTRY(save_routing), WW_MOE_ENTRIES(vector), WW_MOE_ENTRIES(bulk))
#else
WW_PROGRAM(WW_ENTRY(combine_weights), WW_ENTRY(save_routing), WW_MOE_ENTRIES(vector))
#endif
