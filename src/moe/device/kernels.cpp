// The exchange's entry points. This file is compiled for every target.
#include "backend/program.hpp"
#include "moe/device/combine.hpp"
#include "moe/device/dispatch.hpp"

namespace ww = warpwire;
namespace moe = warpwire::detail::moe;

#define WW_MOE_KERNELS(path)                                                                \
  WW_PROGRAM_KERNEL void dispatch_##path(WW_IN_PLACE moe::DispatchArguments arguments) {    \
    ww::target::await_previous_kernel();                                                    \
    WW_SHARED moe::DispatchShared shared;                                                   \
    moe::Dispatch<ww::RowPath::path>(arguments, shared).run();                              \
  }                                                                                         \
  WW_PROGRAM_KERNEL void combine_f32_##path(WW_IN_PLACE moe::CombineArguments arguments) {  \
    ww::target::await_previous_kernel();                                                    \
    moe::combine_rows<float, ww::RowPath::path>(arguments);                                 \
  }                                                                                         \
  WW_PROGRAM_KERNEL void combine_f16_##path(WW_IN_PLACE moe::CombineArguments arguments) {  \
    ww::target::await_previous_kernel();                                                    \
    moe::combine_rows<ww::Half, ww::RowPath::path>(arguments);                              \
  }                                                                                         \
  WW_PROGRAM_KERNEL void combine_bf16_##path(WW_IN_PLACE moe::CombineArguments arguments) { \
    ww::target::await_previous_kernel();                                                    \
    moe::combine_rows<ww::Bfloat16, ww::RowPath::path>(arguments);                          \
  }

#define WW_MOE_ENTRIES(path) \
  WW_ENTRY(dispatch_##path), WW_ENTRY(combine_f32_##path), WW_ENTRY(combine_f16_##path), WW_ENTRY(combine_bf16_##path)

WW_PROGRAM_KERNEL void combine_weights(WW_IN_PLACE moe::CombineArguments arguments) { moe::combine_weights(arguments); }

WW_PROGRAM_KERNEL void save_routing(WW_IN_PLACE moe::SaveArguments arguments) {
  ww::target::await_previous_kernel();
  moe::save_routing(arguments);
}

WW_MOE_KERNELS(vector)

#if defined(WW_HAS_BULK_ROWS)
WW_MOE_KERNELS(bulk)
WW_PROGRAM(WW_ENTRY(combine_weights), WW_ENTRY(save_routing), WW_MOE_ENTRIES(vector), WW_MOE_ENTRIES(bulk))
#else
WW_PROGRAM(WW_ENTRY(combine_weights), WW_ENTRY(save_routing), WW_MOE_ENTRIES(vector))
#endif
