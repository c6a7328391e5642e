"""The calls with their gradients: that of a dispatch is a combine, and that of a combine a dispatch.

Since a call is never dropped, each rule leaves out those whose gradients are not wanted, or known to be zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from warpwire._dtypes import SPELLINGS
from warpwire._errors import Unsupported
from warpwire.jax import _calls
from warpwire.jax._calls import Site


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    routing: Array
    wanted: tuple[bool, ...] = field(metadata={"static": True})
    """For each input that can have a gradient."""
    rows: int = field(default=0, metadata={"static": True})
    weights: Array | None = None
    y: Array | None = None


def _wanted(*inputs: Any) -> tuple[bool, ...]:
    return tuple(each is not None and each.perturbed for each in inputs)


def _dispatch_forward(site: Site, x: Any, ids: Any, weights: Any, scales: Any, extra: Any) -> tuple[Any, _Saved]:
    if x.perturbed and (site.rows.code_dtype is not None or site.rows.quantizes_back):
        raise Unsupported(
            "x is being differentiated, but its gradient cannot pass through an exchange with quantize or "
            "combine_quantize. Train on one without them, or use jax.lax.stop_gradient."
        )
    got = _calls.dispatch(site, *custom_vjp_primal_tree_values((x, ids, weights, scales, extra)))
    return got, _Saved(got[-1], _wanted(x, weights))


def _dispatch_backward(site: Site, saved: _Saved, grads: list[Any]) -> tuple[Array | None, ...]:
    of_tokens, _, _, _, _, of_shares, *_ = grads
    of_x = of_weights = None
    if saved.wanted[0] and not isinstance(of_tokens, SymbolicZero):
        rows = of_tokens.astype(SPELLINGS[site.rows.combine_dtypes[0]])
        of_x = _calls.combine(site, saved.routing, rows, None).astype(of_tokens.dtype)
    if saved.wanted[1] and not isinstance(of_shares, SymbolicZero):
        of_weights = _calls.combine_weights(site, saved.routing, of_shares)
    return of_x, None, of_weights, None, None


def _combine_forward(site: Site, routing: Any, y: Any, weights: Any, biases: Any) -> tuple[Array, _Saved]:
    wanted = _wanted(y, weights, *biases)
    if any(wanted[:2]):
        site.rows.require_combine_gradient()
    routing, y, weights, biases = custom_vjp_primal_tree_values((routing, y, weights, biases))
    saved = _Saved(routing, wanted, len(y), weights if wanted[0] else None, y if wanted[1] else None)
    return _calls.combine(site, routing, y, weights, biases), saved


def _combine_backward(site: Site, saved: _Saved, grad: Any) -> tuple[Any, ...]:
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    of_y = of_weights = None
    if any(saved.wanted[:2]):
        sent = grad.astype(SPELLINGS[site.rows.dtypes[0]])
        arrived, shares = _calls.dispatch_along(site, saved.routing, sent, saved.weights, saved.rows)
        arrived = arrived.astype(jnp.float32)
        if saved.y is not None:
            of_weights = _calls.combine_weights(site, saved.routing, (arrived * saved.y.astype(jnp.float32)).sum(1))
        if saved.wanted[0]:
            of_y = (arrived if shares is None else arrived * shares[:, None]).astype(grad.dtype)
    return None, of_y, of_weights, [grad if wanted else None for wanted in saved.wanted[2:]]


def _differentiable(call: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    rule = jax.custom_vjp(call, nondiff_argnums=(0,))
    rule.defvjp(forward, backward, symbolic_zeros=True)
    # An eager shard_map refuses symbolic zeros unless they are under a jit.
    return jax.jit(rule, static_argnums=0)


dispatch = _differentiable(_calls.dispatch, _dispatch_forward, _dispatch_backward)
combine = _differentiable(_calls.combine, _combine_forward, _combine_backward)
