// The entry points of an exchange that spans nodes. This file is compiled for every target.
#include "backend/program.hpp"
#include "moe/device/relay/answers.hpp"
#include "moe/device/relay/forwarder.hpp"
#include "moe/device/relay/packer.hpp"
#include "moe/device/relay/turn.hpp"

using namespace warpwire;
using namespace warpwire::detail::moe;

// The scheduler starts every kernel early, so each begins by waiting for the one before.
#define WW_RELAY_KERNEL(name, Arguments, Shared, ...)          \
  WW_ROOMY_KERNEL void name(WW_IN_PLACE Arguments arguments) { \
    WW_SHARED Shared shared;                                   \
    await_previous_kernel();                                   \
    __VA_ARGS__;                                               \
  }

namespace {

struct CombineShared {
  AnswerLists lists;
  RequestSizes sizes;
};

template <class Rows>
WW_DEVICE void relay_combine(const CombineArguments& arguments, const Rows& rows, RequestSizes& sizes) {
  Combine<Relayed<Rows>, RowPath::vector>(arguments, Workspace(arguments.site), {arguments, rows, sizes}).run();
}

}  // namespace

WW_ROOMY_KERNEL void relay_turn(WW_IN_PLACE TurnArguments arguments) {
  await_previous_kernel();
  take_turn(arguments);
}

WW_ROOMY_KERNEL void relay_census(WW_IN_PLACE DispatchArguments arguments) {
  await_previous_kernel();
  Census(arguments).run();
}

WW_RELAY_KERNEL(relay_pack_vector, DispatchArguments, PackLists, Packer<false>(arguments, shared).run())
WW_RELAY_KERNEL(relay_pack_quantized, DispatchArguments, PackLists, Packer<true>(arguments, shared).run())
WW_RELAY_KERNEL(relay_survey_tokens, DispatchArguments, SurveyShared, Survey<false>(arguments, shared).run())
WW_RELAY_KERNEL(relay_survey_experts, DispatchArguments, SurveyShared, Survey<true>(arguments, shared).run())
WW_RELAY_KERNEL(relay_forward_tokens, DispatchArguments, ForwardShared, Forwarder<false>(arguments, shared).run())
WW_RELAY_KERNEL(relay_forward_experts, DispatchArguments, ForwardShared, Forwarder<true>(arguments, shared).run())
WW_RELAY_KERNEL(relay_combine_weights, CombineArguments, RequestSizes,
                relay_combine(arguments, NodeValues(arguments), shared))

#define WW_RELAY_SUM(name, T, packed)                    \
  WW_RELAY_KERNEL(name, CombineArguments, CombineShared, \
                  relay_combine(arguments, NodeSums<T, packed>(arguments, shared.lists), shared.sizes))

WW_RELAY_SUM(relay_combine_f32_vector, float, false)
WW_RELAY_SUM(relay_combine_f16_vector, Half, false)
WW_RELAY_SUM(relay_combine_bf16_vector, Bfloat16, false)
WW_RELAY_SUM(relay_combine_f32_quantized, float, true)
WW_RELAY_SUM(relay_combine_f16_quantized, Half, true)
WW_RELAY_SUM(relay_combine_bf16_quantized, Bfloat16, true)

WW_PROGRAM(WW_ENTRY(relay_turn), WW_ENTRY(relay_census), WW_ENTRY(relay_pack_vector), WW_ENTRY(relay_pack_quantized),
           WW_ENTRY(relay_survey_tokens), WW_ENTRY(relay_survey_experts), WW_ENTRY(relay_forward_tokens),
           WW_ENTRY(relay_forward_experts), WW_ENTRY(relay_combine_weights), WW_ENTRY(relay_combine_f32_vector),
           WW_ENTRY(relay_combine_f16_vector), WW_ENTRY(relay_combine_bf16_vector),
           WW_ENTRY(relay_combine_f32_quantized), WW_ENTRY(relay_combine_f16_quantized),
           WW_ENTRY(relay_combine_bf16_quantized))
