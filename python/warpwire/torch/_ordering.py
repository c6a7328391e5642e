"""Makes torch.compile run each collective op exactly once, in the program's order.

Peers wait for every call. Ranks compile different graphs where their batches differ, and an idle rank's results are
empty, so data dependencies alone would let the ranks' orders drift apart. torch has no public way to say this yet.
"""

import functools
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch.utils.checkpoint import CheckpointPolicy


def keep_in_order(op: Any) -> None:
    ordered = effects._EffectType.ORDERED
    if hasattr(op, "register_effect"):
        op.register_effect(ordered)
    else:
        effects._register_effectful_op(op._opoverload, ordered)


def while_tracing() -> None:
    """Each op's shape function calls it."""
    _make_inductor_respect_order()
    # A compiled checkpoint would repeat the call in the backward pass, which torch cannot do with ordered ops.
    if "recompute" in (notes := torch.fx.traceback.current_meta):
        notes["recompute"] = CheckpointPolicy.MUST_SAVE


@functools.cache
def _make_inductor_respect_order() -> None:
    """It waits for the first trace, as Inductor takes seconds to import.

    From torch 2.10 on, Inductor files the order of effects under buffers' names and looks it up under operations'
    names, so it finds none. This files it under both.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    with_effects = torch.ops.higher_order.with_effects
    lower = lowerings[with_effects]

    @functools.wraps(lower)
    def lower_in_order(*args: Any, **kwargs: Any) -> Any:
        graph: Any = V.graph
        first = len(graph.operations)
        result = lower(*args, **kwargs)
        after = getattr(graph, "additional_star_deps", {})
        for operation in graph.operations[first:]:
            if operation.get_name() in after:
                after[operation.get_operation_name()].update(list(after[operation.get_name()]))
        return result

    lowerings[with_effects] = lower_in_order
