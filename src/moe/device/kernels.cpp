// The exchange's entry points. This file is compiled for every target.
#include "backend/program.hpp"
#include "moe/device/combine_kinds.hpp"
#include "moe/device/dispatch.hpp"

using namespace warpwire;
using namespace warpwire::detail::moe;

// The scheduler starts every kernel early, so each of these functions calls await_previous_kernel.
#define WW_MOE_KERNEL(name, Arguments, ...) \
  WW_ROOMY_KERNEL void name(WW_IN_PLACE Arguments arguments) { __VA_ARGS__(arguments); }

#define WW_MOE_COMBINES(way, ...)                                                      \
  WW_MOE_KERNEL(combine_f32_##way, CombineArguments, combine_rows<float, __VA_ARGS__>) \
  WW_MOE_KERNEL(combine_f16_##way, CombineArguments, combine_rows<Half, __VA_ARGS__>)  \
  WW_MOE_KERNEL(combine_bf16_##way, CombineArguments, combine_rows<Bfloat16, __VA_ARGS__>)

#define WW_MOE_KERNELS(way, path, quantized)                                                                   \
  WW_MOE_KERNEL(dispatch_tokens_##way, DispatchArguments, dispatch_rows<DispatchKind{false, path, quantized}>) \
  WW_MOE_KERNEL(dispatch_experts_##way, DispatchArguments, dispatch_rows<DispatchKind{true, path, quantized}>) \
  WW_MOE_COMBINES(way, path, quantized)

#define WW_MOE_ENTRIES(way)                                                                  \
  WW_ENTRY(dispatch_tokens_##way), WW_ENTRY(combine_f32_##way), WW_ENTRY(combine_f16_##way), \
      WW_ENTRY(combine_bf16_##way)

WW_MOE_KERNEL(combine_weights, CombineArguments, combine_slots)
WW_MOE_KERNEL(save_routing, SaveArguments, save_dispatch)
WW_MOE_KERNELS(vector, RowPath::vector, false)
WW_MOE_KERNELS(quantized, RowPath::vector, true)
WW_MOE_KERNEL(
    dispatch_tokens_lean, DispatchArguments,
    dispatch_rows<DispatchKind{.by_expert = false, .path = RowPath::vector, .quantizes = false, .lean = true}>)
WW_MOE_COMBINES(lean, RowPath::vector, false, true)

#define WW_MOE_COMMON_ENTRIES                                                                           \
  WW_ENTRY(combine_weights), WW_ENTRY(save_routing), WW_MOE_ENTRIES(vector), WW_MOE_ENTRIES(quantized), \
      WW_MOE_ENTRIES(lean), WW_ENTRY(dispatch_experts_vector), WW_ENTRY(dispatch_experts_quantized)

#if defined(WW_HAS_BULK_ROWS)
WW_MOE_KERNELS(bulk, RowPath::bulk, false)
WW_PROGRAM(WW_MOE_COMMON_ENTRIES, WW_MOE_ENTRIES(bulk), WW_ENTRY(dispatch_experts_bulk))
#else
WW_PROGRAM(WW_MOE_COMMON_ENTRIES)
#endif
