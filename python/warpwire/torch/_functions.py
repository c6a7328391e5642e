from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpwire._errors import InvalidArgument, Unsupported
from warpwire._moe import MoeExchange
from warpwire._moe_calls import two_biases
from warpwire.torch import _ops


class Dispatched(NamedTuple):
    """Copies of the fields of a `warpwire.Dispatched`, without `output`, `expert_ends` and `source_offsets`.

    Unused rows hold zeros and ids of -1, but in column scales.
    """

    tokens: Tensor
    scales: Tensor | None
    extra: Tensor | None
    count: Tensor  # type: ignore[assignment]
    expert_ids: Tensor | None
    weights: Tensor | None
    source: Tensor
    expert_counts: Tensor
    expert_offsets: Tensor
    routing: Tensor
    """Opaque: where the tokens went."""
    sent: int
    """The tokens that this rank sent."""


def dispatch(
    moe: MoeExchange,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    *,
    scales: Tensor | None = None,
    extra: Tensor | None = None,
) -> Dispatched:
    """`moe.dispatch`, with gradients for `x` and `weights`. Tensors may be strided, and `weights` not f32."""
    rows = moe._rows
    if (rows.code_dtype is not None or rows.quantizes_back) and x.requires_grad and torch.is_grad_enabled():
        raise Unsupported(
            "x requires grad, but its gradient cannot pass through an exchange with quantize or combine_quantize. "
            "Train on one without them, or use torch.no_grad()."
        )
    tokens, new_scales, new_extra, count, ids, new_weights, source, counts, offsets, routing = _ops.dispatch(
        x, expert_ids, None if weights is None else weights.float(), scales, extra, moe._number, *_ops.describe(moe, x)
    )

    def grouped(array: Tensor) -> Tensor:
        return array.unflatten(0, (len(counts), moe._capacity)) if rows.layout == "experts_padded" else array

    return Dispatched(
        grouped(tokens),
        (new_scales if rows.columns else grouped(new_scales)) if rows.has_scales else None,
        grouped(new_extra) if rows.extra_bytes != 0 else None,
        count,
        ids if rows.layout == "tokens" else None,
        None if weights is None else grouped(new_weights),
        grouped(source),
        counts,
        offsets,
        routing,
        x.shape[0],
    )


def combine(
    moe: MoeExchange,
    y: Tensor,
    got: Dispatched,
    *,
    weights: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
) -> Tensor:
    """`moe.combine`, with gradients for `y`, `weights` and `bias`. Other dispatches may have come since `got`."""
    if not isinstance(got, Dispatched):
        error = InvalidArgument(
            f"got is a {type(got).__module__}.{type(got).__name__}, not warpwire.torch.dispatch's result."
        )
        raise moe._refusal("combine", error)
    if moe._rows.layout == "experts_padded" and y.dim() == 3 and y.shape[1] == moe._capacity:
        y = y.flatten(0, 1)
    try:
        first, second = two_biases(bias)
    except InvalidArgument as refused:
        raise moe._refusal("combine", refused) from None
    factors = None if weights is None else weights.float()
    out: Tensor = _ops.combine(y, factors, first, second, got.routing, got.sent, moe._number)
    return out
