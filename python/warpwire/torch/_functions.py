from typing import NamedTuple

from torch import Tensor

from warpwire._errors import InvalidArgument
from warpwire._moe import MoeExchange
from warpwire.torch import _ops


class Dispatched(NamedTuple):
    """The fields of a `warpwire.Dispatched`, copied. Rows past `count` hold zeros, and ids of -1."""

    tokens: Tensor
    scales: Tensor | None
    count: Tensor  # type: ignore[assignment]
    expert_ids: Tensor
    weights: Tensor | None
    source: Tensor
    expert_counts: Tensor
    expert_offsets: Tensor
    routing: Tensor
    """Opaque: where the tokens went."""
    sent: int
    """The tokens that this rank sent."""


def dispatch(
    moe: MoeExchange, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None, *, scales: Tensor | None = None
) -> Dispatched:
    """`moe.dispatch`, with gradients for `x` and `weights`. Tensors may be strided, and `weights` not f32."""
    sizes = [moe._capacity, len(moe._local_experts), moe._scale_bytes, *moe._routing_bytes]
    tokens, received_scales, count, ids, received_weights, source, counts, offsets, routing = _ops.dispatch(
        x, expert_ids, None if weights is None else weights.float(), scales, moe._number, sizes
    )
    return Dispatched(
        tokens,
        received_scales if moe._scale_bytes != 0 else None,
        count,
        ids,
        None if weights is None else received_weights,
        source,
        counts,
        offsets,
        routing,
        x.shape[0],
    )


def combine(moe: MoeExchange, y: Tensor, got: Dispatched) -> Tensor:
    """`moe.combine`, with a gradient for `y`. Other dispatches may have come between `got` and this."""
    if not isinstance(got, Dispatched):
        error = InvalidArgument(
            f"got is a {type(got).__module__}.{type(got).__name__}, not warpwire.torch.dispatch's result."
        )
        raise moe._refusal("combine", error)
    out: Tensor = _ops.combine(y, got.routing, got.sent, moe._number)
    return out
