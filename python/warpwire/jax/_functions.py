from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from warpwire._errors import InvalidArgument
from warpwire._moe import MoeExchange
from warpwire._moe_calls import two_biases
from warpwire.jax import _gradients
from warpwire.jax._calls import Site
from warpwire.jax._checks import FLOATS, checked, require_even_experts, side_bytes, telling_peers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dispatched:
    """Copies of the fields of a `warpwire.Dispatched`, without `output`, `expert_ends` and `source_offsets`.

    Unused rows hold zeros and ids of -1, but in column scales.
    """

    tokens: Array
    scales: Array | None
    extra: Array | None
    count: Array
    expert_ids: Array | None
    weights: Array | None
    source: Array
    expert_counts: Array
    expert_offsets: Array
    routing: Array
    """Opaque: where the tokens went."""
    sent: int = field(metadata={"static": True})
    """The tokens that this rank sent. It is not a leaf of the pytree."""


def dispatch(
    moe: MoeExchange,
    x: Array,
    expert_ids: Array,
    weights: Array | None = None,
    *,
    scales: Array | None = None,
    extra: Array | None = None,
) -> Dispatched:
    """`moe.dispatch`, with gradients for `x` and `weights`, which need not be f32."""
    with telling_peers(moe, "dispatch"):
        rows = moe._rows
        x = checked("x", x, rows.dtypes[-1:], "tokens", rows.width)
        if (sent := len(x)) > moe._max_tokens:
            raise InvalidArgument(
                f"{sent} tokens, but this exchange was created with max_tokens={moe._max_tokens}. Split the batch or "
                "raise max_tokens."
            )
        inputs = _varying(
            x,
            checked("expert_ids", expert_ids, ("i32", "i64"), sent, rows.top_k),
            _factors(weights, sent, rows.top_k),
            side_bytes("scales", scales, sent, rows.scale_bytes, rows.columns),
            side_bytes("extra", extra, sent, rows.extra_bytes),
        )
        require_even_experts(moe)
    site = Site.of(moe, sent)
    tokens, scales, extra, count, ids, weights, source, counts, offsets, routing = _gradients.dispatch(site, *inputs)
    scales, extra = jax.lax.stop_gradient((scales, extra))

    def grouped(array: Any) -> Any:
        return None if array is None else array.reshape(*site.groups, site.capacity, *array.shape[1:])

    scales = scales[..., : site.capacity].mT if rows.columns and scales is not None else grouped(scales)
    tokens, extra, weights, source = map(grouped, (tokens, extra, weights, source))
    return Dispatched(tokens, scales, extra, count, ids, weights, source, counts, offsets, routing, sent)


def combine(
    moe: MoeExchange,
    y: Array,
    got: Dispatched,
    *,
    weights: Array | None = None,
    bias: Array | Sequence[Array] | None = None,
) -> Array:
    """`moe.combine`, with gradients for `y`, `weights` and `bias`. Other dispatches may have come since `got`."""
    with telling_peers(moe, "combine"):
        if not isinstance(got, Dispatched):
            raise InvalidArgument(
                f"got is a {type(got).__module__}.{type(got).__name__}, not warpwire.jax.dispatch's result."
            )
        rows, site = moe._rows, Site.of(moe, got.sent)
        if weights is not None:
            rows.require_weighted_combine()
        routing, y, factors, *biases = _varying(
            checked("got.routing", got.routing, ("u8",), site.record_bytes),
            _flat_results(site, y),
            _factors(weights, got.sent, rows.top_k),
            *(
                None if each is None else checked("bias", each, rows.combine_dtypes, got.sent, rows.hidden)
                for each in two_biases(bias)
            ),
        )
    out: Array = _gradients.combine(site, routing, y, factors, biases)
    return out


def _factors(weights: Array | None, *shape: int) -> Array | None:
    return None if weights is None else checked("weights", weights, FLOATS, *shape).astype(jnp.float32)


def _flat_results(site: Site, y: Array) -> Array:
    dtypes, hidden = site.rows.combine_dtypes, site.rows.hidden
    if site.groups and getattr(y, "ndim", 0) == 3:
        return checked("y", y, dtypes, *site.groups, site.capacity, hidden).reshape(site.row_count, hidden)
    y = checked("y", y, dtypes, f"at most {site.row_count}", hidden)
    if len(y) > site.row_count:
        raise InvalidArgument(f"y has {len(y)} rows, but got.tokens has {site.row_count}.")
    return y


def _varying(*arrays: Array | None) -> list[Any]:
    """Under shard_map the results differ between devices, even if the inputs do not, and so do the gradients."""
    mesh = jax.sharding.get_abstract_mesh()

    def axes_of(array: Array) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    axes = {axis for axis in mesh.manual_axes if mesh.shape[axis] > 1}.union(*map(axes_of, jax.tree.leaves(arrays)))
    return [None if each is None else jax.lax.pcast(each, tuple(axes - axes_of(each)), to="varying") for each in arrays]
