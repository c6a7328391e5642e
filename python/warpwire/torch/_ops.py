"""The custom ops, their shapes and their gradients.

Compiled graphs are cached across processes, so an op's shapes follow from its arguments alone, and not from the
exchange that its number stands for.
"""

from typing import Any

import torch
from torch import Tensor

from warpwire._arrays.torch import torch_dtype
from warpwire._dispatched import Dispatched, Routing
from warpwire._errors import InvalidArgument, Unsupported
from warpwire._moe import MoeExchange, exchanges
from warpwire.torch._ordering import keep_in_order, while_tracing

_Nine = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _exchange(number: int) -> MoeExchange:
    if (moe := exchanges.get(number)) is None:
        raise InvalidArgument("This graph's MoeExchange has been garbage-collected. Keep it while the graph is in use.")
    return moe


def _routing(moe: MoeExchange, record: Tensor, sent: int) -> Routing:
    address = moe._libraries.address("got.routing", record, ("u8",), moe._record_shape(sent), 0)
    return Routing(moe._core.routing_at(address, sent, False), record, sent, False)


def _copy_out(got: Dispatched, rows: list[Tensor], whole: list[Tensor], record: int) -> list[Tensor]:
    """Of `rows`, those past the count become zeros. They hold anything, and a NaN would reach the gradients."""
    copies = [torch.empty_like(array) for array in rows + whole]
    plan = []
    for index, (array, copy) in enumerate(zip(rows + whole, copies, strict=True)):
        if (nbytes := array.nbytes) != 0:
            count = array.shape[0] if index < len(rows) else 1
            plan.append((array.data_ptr(), copy.data_ptr(), count, nbytes // count, index < len(rows)))
    got._moe._core.copy_out(got._core, record, plan, got._stream)
    return copies


@torch.library.custom_op("warpwire::dispatch", mutates_args=())
def dispatch(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, scales: Tensor | None, exchange: int, sizes: list[int]
) -> _Nine:
    moe = _exchange(exchange)
    got = moe.dispatch(
        x.contiguous(),
        expert_ids.contiguous(),
        None if weights is None else weights.contiguous(),
        scales=None if scales is None else scales.contiguous(),
    )
    # An op cannot return None.
    count = got.count
    received_scales = got.scales if moe._scale_bytes != 0 else count.new_empty(0)
    received_weights = got.weights if weights is not None else count.new_empty(0)
    assert received_scales is not None and received_weights is not None
    routing, address = got._new_record(got._stream)
    rows = [got.tokens, received_scales, got.source]
    whole = [count, got.expert_ids, received_weights, got.expert_counts, got.expert_offsets]
    tokens, new_scales, source, count, ids, new_weights, counts, offsets = _copy_out(got, rows, whole, address)
    return tokens, new_scales, count, ids, new_weights, source, counts, offsets, routing


@dispatch.register_fake
def _(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, scales: Tensor | None, exchange: int, sizes: list[int]
) -> _Nine:
    while_tracing()
    capacity, experts, scale_bytes, routing_fixed, routing_per_token = sizes

    def rows_like(sent: Tensor) -> Tensor:
        return sent.new_empty((capacity, *sent.shape[1:]))

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    if scale_bytes == 0:
        received_scales = integers(0)
    else:
        received_scales = rows_like(x.new_empty((0, scale_bytes), dtype=torch.uint8) if scales is None else scales)
    return (
        rows_like(x),
        received_scales,
        integers(),
        rows_like(expert_ids),
        integers(0) if weights is None else rows_like(weights),
        integers(capacity, 2),
        integers(experts),
        integers(experts + 1),
        x.new_empty(routing_fixed + x.shape[0] * routing_per_token, dtype=torch.uint8),
    )


@torch.library.custom_op("warpwire::combine", mutates_args=())
def combine(y: Tensor, routing: Tensor, sent: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    out: Tensor = moe.combine(y.contiguous(), _routing(moe, routing, sent))
    return out


@torch.library.custom_op("warpwire::tokens_backward", mutates_args=())
def tokens_backward(grad: Tensor, routing: Tensor, sent: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    rows = grad.to(torch_dtype(moe._combine_dtypes[0])).contiguous()
    out: Tensor = moe.combine(rows, _routing(moe, routing, sent))
    return out.to(grad.dtype)


@torch.library.custom_op("warpwire::weights_backward", mutates_args=())
def weights_backward(grad: Tensor, routing: Tensor, sent: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    out: Tensor = moe.combine_weights(grad.contiguous(), _routing(moe, routing, sent))
    return out


@torch.library.custom_op("warpwire::combine_backward", mutates_args=())
def combine_backward(grad: Tensor, routing: Tensor, rows: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    dtype = moe._dtypes[0]
    if dtype not in ("f32", "f16", "bf16") or moe._scale_bytes != 0:
        raise Unsupported(
            f"The gradient of a combine travels as a dispatch, which this exchange makes in {dtype} with "
            f"scale_bytes={moe._scale_bytes}. Train on one of f32, f16 or bf16 with no scales."
        )
    got = moe.dispatch(grad.to(torch_dtype(dtype)).contiguous(), routing=_routing(moe, routing, len(grad)))
    return _copy_out(got, [got.tokens[:rows]], [], 0)[0].to(grad.dtype)


def _rows_like(rows: Tensor, routing: Tensor, count: int, exchange: int) -> Tensor:
    while_tracing()
    return rows.new_empty((count, rows.shape[1]))


def _remember(ctx: Any, routing: Tensor, rows: int, exchange: int) -> None:
    ctx.save_for_backward(routing)
    ctx.rows = rows
    ctx.exchange = exchange
    # An eager graph keeps its exchange alive.
    ctx.owner = exchanges.get(exchange) if isinstance(exchange, int) else None


def _before_dispatch_gradient(ctx: Any, inputs: tuple[Any, ...], output: _Nine) -> None:
    x, _, _, _, exchange, _ = inputs
    ctx.mark_non_differentiable(output[1])
    _remember(ctx, output[-1], x.shape[0], exchange)


def _dispatch_gradient(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    way_back = (*ctx.saved_tensors, ctx.rows, ctx.exchange)
    of_x = tokens_backward(grads[0], *way_back) if ctx.needs_input_grad[0] else None
    of_weights = weights_backward(grads[4], *way_back) if ctx.needs_input_grad[2] else None
    return of_x, None, of_weights, None, None, None


def _before_combine_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, routing, _, exchange = inputs
    _remember(ctx, routing, y.shape[0], exchange)


def _combine_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return combine_backward(grad, *ctx.saved_tensors, ctx.rows, ctx.exchange), None, None, None


dispatch.register_autograd(_dispatch_gradient, setup_context=_before_dispatch_gradient)
combine.register_autograd(_combine_gradient, setup_context=_before_combine_gradient)
keep_in_order(dispatch)
for _op in (combine, tokens_backward, weights_backward, combine_backward):
    _op.register_fake(_rows_like)
    keep_in_order(_op)
