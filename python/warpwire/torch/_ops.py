"""The custom ops, their shapes and their gradients.

Compiled graphs are cached across processes, so an op's shapes follow from its arguments alone, and not from the
exchange that its number stands for.
"""

from typing import Any

import torch
from torch import Tensor

from warpwire._arrays.torch import torch_dtype
from warpwire._dispatched import Dispatched, Routing
from warpwire._errors import InvalidArgument
from warpwire._moe import MoeExchange, exchanges
from warpwire.torch._ordering import keep_in_order, while_tracing

_Ten = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _exchange(number: int) -> MoeExchange:
    if (moe := exchanges.get(number)) is None:
        raise InvalidArgument("This graph's MoeExchange has been garbage-collected. Keep it while the graph is in use.")
    return moe


def _routing(moe: MoeExchange, record: Tensor, sent: int) -> Routing:
    address = moe._libraries.address("got.routing", record, ("u8",), moe._record_shape(sent), 0)
    return Routing(moe._core.routing_at(address, sent, False, 0, 0), record, sent, False, 0, moe._capacity, 0)


def _copy_out(got: Dispatched, rows: list[Tensor], whole: list[Tensor], record: int) -> list[Tensor]:
    """Of `rows`, those not in use become zeros. They hold anything, and a NaN would reach the gradients."""
    copies = [array.new_empty_strided(array.shape, array.stride()) for array in rows + whole]
    plan = []
    for index, (array, copy) in enumerate(zip(rows + whole, copies, strict=True)):
        if array.numel() != 0:
            count = array.shape[0] if index < len(rows) else 1
            row_bytes = copy.untyped_storage().nbytes() // count
            plan.append((array.data_ptr(), copy.data_ptr(), count, row_bytes, index < len(rows)))
    got._moe._core.copy_out(got._core, record, plan, got._stream)
    return copies


def _contiguous(array: Tensor | None) -> Tensor | None:
    return None if array is None else array.contiguous()


@torch.library.custom_op("warpwire::dispatch", mutates_args=())
def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    extra: Tensor | None,
    exchange: int,
    layout: str,
    sizes: list[int],
    token_dtype: torch.dtype,
    scale_dtype: torch.dtype,
) -> _Ten:
    """The groups of layout "experts_padded" come flattened, but for scales in columns."""
    moe = _exchange(exchange)
    got = moe.dispatch(
        x.contiguous(),
        expert_ids.contiguous(),
        _contiguous(weights),
        scales=_contiguous(scales),
        extra=_contiguous(extra),
    )
    count = got.count
    # An op cannot return None.
    nothing = count.new_empty(0)

    def flat(array: Tensor | None) -> Tensor:
        return nothing if array is None else array.flatten(0, 1) if layout == "experts_padded" else array

    routing, address = got._new_record(got._stream)
    rows = {"tokens": flat(got.tokens), "extra": flat(got.extra), "source": flat(got.source)}
    whole = {"count": count, "ids": flat(got.expert_ids), "counts": got.expert_counts, "offsets": got.expert_offsets}
    rows["weights"] = flat(None if weights is None else got.weights)
    if moe._rows.columns:
        whole["scales"] = got.scales
    else:
        rows["scales"] = flat(got.scales)
    new = dict(zip(rows | whole, _copy_out(got, [*rows.values()], [*whole.values()], address), strict=True))
    return (
        new["tokens"], new["scales"], new["extra"], new["count"], new["ids"], new["weights"], new["source"],
        new["counts"], new["offsets"], routing,
    )  # fmt: skip


def describe(moe: MoeExchange, x: Tensor) -> tuple[str, list[int], torch.dtype, torch.dtype]:
    """The last arguments of `dispatch`."""
    rows = moe._rows
    sizes = [moe._capacity, len(moe._local_experts), rows.received_width, *rows.scale_shape, int(rows.columns)]
    token_dtype = x.dtype if rows.code_dtype is None else torch_dtype(rows.code_dtype)
    return rows.layout, [*sizes, rows.extra_bytes, *moe._routing_bytes], token_dtype, torch_dtype(rows.scale_dtype)


@dispatch.register_fake
def _(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    extra: Tensor | None,
    exchange: int,
    layout: str,
    sizes: list[int],
    token_dtype: torch.dtype,
    scale_dtype: torch.dtype,
) -> _Ten:
    while_tracing()
    capacity, experts, width, scale_count, columns, extra_bytes, routing_fixed, routing_per_token = sizes
    groups = (experts,) if layout == "experts_padded" else ()
    rows = experts * capacity if groups else capacity

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    def rows_like(sent: Tensor | None, count: int, dtype: torch.dtype) -> Tensor:
        if count == 0:
            return integers(0)
        return x.new_empty((rows, count), dtype=dtype) if sent is None else sent.new_empty((rows, *sent.shape[1:]))

    received_scales = rows_like(scales, scale_count, scale_dtype)
    if columns:
        step = 16 // received_scales.element_size()
        stride = -(-capacity // step) * step
        strides = (scale_count * stride, 1, stride)[-2 - len(groups) :]
        received_scales = received_scales.new_empty_strided((*groups, capacity, scale_count), strides)
    slots = tuple(expert_ids.shape[1:]) if layout == "tokens" else ()
    return (
        x.new_empty((rows, width), dtype=token_dtype),
        received_scales,
        rows_like(extra, extra_bytes, torch.uint8),
        integers(),
        expert_ids.new_empty((rows, *slots)) if slots else integers(0),
        integers(0) if weights is None else weights.new_empty((rows, *slots)),
        integers(rows, 2),
        integers(experts),
        integers(experts + 1),
        x.new_empty(routing_fixed + x.shape[0] * routing_per_token, dtype=torch.uint8),
    )


@torch.library.custom_op("warpwire::combine", mutates_args=())
def combine(
    y: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    routing: Tensor,
    sent: int,
    exchange: int,
) -> Tensor:
    moe = _exchange(exchange)
    biases = _contiguous(bias), _contiguous(second_bias)
    out: Tensor = moe.combine(y.contiguous(), _routing(moe, routing, sent), weights=_contiguous(weights), bias=biases)
    return out


@combine.register_fake
def _(
    y: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    routing: Tensor,
    sent: int,
    exchange: int,
) -> Tensor:
    while_tracing()
    return y.new_empty((sent, y.shape[-1]))


@torch.library.custom_op("warpwire::tokens_backward", mutates_args=())
def tokens_backward(grad: Tensor, routing: Tensor, sent: int, width: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    rows = grad.to(torch_dtype(moe._rows.combine_dtypes[0])).contiguous()
    out: Tensor = moe.combine(rows, _routing(moe, routing, sent))
    return out.to(grad.dtype)


@torch.library.custom_op("warpwire::weights_backward", mutates_args=())
def weights_backward(grad: Tensor, routing: Tensor, sent: int, width: int, exchange: int) -> Tensor:
    moe = _exchange(exchange)
    out: Tensor = moe.combine_weights(grad.contiguous(), _routing(moe, routing, sent))
    return out


def _sent_rows(grad: Tensor, routing: Tensor, sent: int, width: int, exchange: int) -> Tensor:
    while_tracing()
    return grad.new_empty((sent, width))


@torch.library.custom_op("warpwire::combine_backward", mutates_args=())
def combine_backward(
    grad: Tensor, weights: Tensor | None, routing: Tensor, rows: int, exchange: int
) -> tuple[Tensor, Tensor]:
    """Each row's token's gradient, and its weight if there are any."""
    moe = _exchange(exchange)
    moe._rows.require_combine_gradient()
    extra = grad.new_zeros((len(grad), moe._rows.extra_bytes), dtype=torch.uint8) if moe._rows.extra_bytes else None
    x, saved = grad.to(torch_dtype(moe._rows.dtypes[0])).contiguous(), _routing(moe, routing, len(grad))
    got = moe.dispatch(x, None, _contiguous(weights), extra=extra, routing=saved)
    shares = grad.new_empty(0, dtype=torch.float32) if weights is None or got.weights is None else got.weights
    tokens, shares = _copy_out(got, [got.tokens.flatten(0, -2)[:rows], shares.flatten()[:rows]], [], 0)
    return tokens.to(grad.dtype), shares


@combine_backward.register_fake
def _(grad: Tensor, weights: Tensor | None, routing: Tensor, rows: int, exchange: int) -> tuple[Tensor, Tensor]:
    while_tracing()
    return grad.new_empty((rows, grad.shape[1])), grad.new_empty(0 if weights is None else rows, dtype=torch.float32)


def _remember(ctx: Any, exchange: int, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.exchange = exchange
    # An eager graph keeps its exchange alive.
    ctx.owner = exchanges.get(exchange) if isinstance(exchange, int) else None


def _before_dispatch_gradient(ctx: Any, inputs: tuple[Any, ...], output: _Ten) -> None:
    x, expert_ids, _, _, _, exchange, *_ = inputs
    ctx.mark_non_differentiable(*output[1:3])
    ctx.sent, ctx.width = x.shape
    ctx.top_k = expert_ids.shape[1]
    _remember(ctx, exchange, output[-1])


def _dispatch_gradient(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    (routing,), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_x = tokens_backward(grads[0], routing, ctx.sent, ctx.width, ctx.exchange) if wanted[0] else None
    of_weights = weights_backward(grads[5], routing, ctx.sent, ctx.top_k, ctx.exchange) if wanted[2] else None
    return of_x, None, of_weights, *[None] * 7


def _before_combine_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, weights, _, _, routing, _, exchange = inputs
    ctx.rows = y.shape[0]
    _remember(ctx, exchange, routing, weights, y if weights is not None and weights.requires_grad else None)


def _combine_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    routing, weights, y = ctx.saved_tensors
    of_y, shares = combine_backward(grad, weights, routing, ctx.rows, ctx.exchange)
    of_weights = None
    if y is not None:
        products = (of_y.float() * y.float()).sum(1)
        of_weights = weights_backward(products, routing, weights.shape[0], weights.shape[1], ctx.exchange)
    if weights is not None:
        of_y = (of_y * shares[:, None]).to(grad.dtype)
    return of_y, of_weights, *(grad if wanted else None for wanted in ctx.needs_input_grad[2:4]), None, None, None


dispatch.register_autograd(_dispatch_gradient, setup_context=_before_dispatch_gradient)
combine.register_autograd(_combine_gradient, setup_context=_before_combine_gradient)
tokens_backward.register_fake(_sent_rows)
weights_backward.register_fake(_sent_rows)
for _op in (dispatch, combine, tokens_backward, weights_backward, combine_backward):
    keep_in_order(_op)
