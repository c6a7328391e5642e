"""Checks the arrays of an exchange's calls, and hands their addresses to the binding."""

import math
from typing import TYPE_CHECKING, Any

from warpwire import _core
from warpwire._arguments import integer
from warpwire._arrays import Array, Element, Shape, mismatch
from warpwire._dispatched import Dispatched, PendingCombine, Routing, RowFormat
from warpwire._errors import InvalidArgument

if TYPE_CHECKING:
    from warpwire._moe import MoeExchange

_IDS = ("i32", "i64")
_F32 = ("f32",)


def dispatch(
    moe: "MoeExchange",
    whole: bool,
    x: Array,
    expert_ids: Array | None,
    weights: Array | None,
    scales: Array | None,
    extra: Array | None,
    routing: Routing | None,
    buffer: int,
    max_tokens: int | None,
    out: Array | None,
    stream: Any,
) -> Dispatched:
    libraries, rows = moe._libraries, moe._rows
    ids_at = scales_at = extra_at = out_at = bound = 0
    scales_format = extra_format = None
    along: _core.Routing | bool = False
    out_rows = -1
    try:
        library = libraries[type(x)]
        handle = library.begin_call(stream)
        x_at, shape, element = library.read("x", x, handle, False)
        if len(shape) != 2 or shape[1] != rows.width or element.name not in rows.dtypes:
            raise mismatch("x", element, shape, rows.dtypes, ("tokens", rows.width))
        sent = shape[0]
        slots = (sent, rows.top_k)
        weights_at = 0 if weights is None else libraries.address("weights", weights, _F32, slots, handle)
        if scales is not None or rows.scale_bytes:
            scales_at, scales_format = _side_bytes(moe, "scales", scales, rows.scale_bytes, sent, handle)
        if extra is not None or rows.extra_bytes:
            extra_at, extra_format = _side_bytes(moe, "extra", extra, rows.extra_bytes, sent, handle)
        if routing is None and expert_ids is not None:
            ids_at, shape, ids = libraries[type(expert_ids)].read("expert_ids", expert_ids, handle, False)
            if shape != slots or ids.name not in _IDS:
                raise mismatch("expert_ids", ids, shape, _IDS, slots)
            wide_ids = ids.nbytes == 8
        elif expert_ids is None and isinstance(routing, Routing):
            wide_ids, along = routing._wide_ids, routing._core
            bound = min(routing._bound, moe._max_tokens)
        else:
            raise InvalidArgument("pass either expert_ids, or as routing= what a Dispatched's routing() returned.")
        if type(buffer) is not int or buffer:
            buffer = integer("buffer", buffer)
        if max_tokens is not None:
            bound = integer("max_tokens", max_tokens, 1, moe._max_tokens)
        if out is not None:
            out_at, out_rows = _room_in(moe, out, bound, handle)
    except Exception as error:
        raise moe._refusal("dispatch", error) from error.__cause__
    call = moe._core.dispatch(
        whole, x_at, sent, ids_at, wide_ids, along, weights_at, scales_at, extra_at, buffer, bound,
        out_at, out_rows, handle,
    )  # fmt: skip
    return Dispatched(
        moe, call, library, element, scales_format, extra_format, out, sent, buffer, bound, wide_ids,
        weights is not None, handle, stream,
    )  # fmt: skip


def combine(
    moe: "MoeExchange",
    whole: bool,
    y: Array,
    got: Dispatched | Routing,
    weights: Array | None,
    bias: Any,
    out: Array | None,
    stream: Any,
) -> Any:
    """Returns the sums, or the handle of the send half."""
    libraries, rows = moe._libraries, moe._rows
    dtypes = rows.combine_dtypes
    weights_at = first_bias = second_bias = 0
    try:
        library = libraries[type(y)]
        handle = library.begin_call(stream)
        y_at, shape, element = library.read("y", y, handle, False)
        # The usual case is spared a call.
        usual = type(got) is Dispatched and len(shape) == 2 and shape[1] == rows.hidden and element.name in dtypes
        if not usual or (count := shape[0]) > moe._most_rows:
            count = _count_rows(moe, "y", element, shape, dtypes, (rows.hidden,), got)
        sums = (got._sent, rows.hidden)
        if weights is not None:
            rows.require_weighted_combine()
            weights_at = libraries.address("weights", weights, _F32, (got._sent, rows.top_k), handle)
        if bias is not None:
            first_bias, second_bias = (
                0 if each is None else libraries.address("bias", each, dtypes, sums, handle)
                for each in two_biases(bias)
            )
        if out is None:
            result, out_at = library.empty(element, sums, handle)
        else:
            result, out_at = out, libraries.address("out", out, dtypes, sums, handle, True)
    except Exception as error:
        raise moe._refusal("combine", error) from error.__cause__
    call = moe._core.combine(whole, y_at, count, got._core, weights_at, first_bias, second_bias, out_at, handle)
    if call is not None:
        return PendingCombine(call, got, library, result, out is None, stream)
    return library.hand_over(result, handle) if out is None else out


def combine_weights(moe: "MoeExchange", g: Array, got: Dispatched | Routing, out: Array | None, stream: Any) -> Array:
    try:
        library = moe._libraries[type(g)]
        handle = library.begin_call(stream)
        g_at, shape, element = library.read("g", g, handle, False)
        count = _count_rows(moe, "g", element, shape, _F32, moe._rows.weight_shape, got)
        slots = (got._sent, moe._rows.top_k)
        if out is None:
            new, out_at = library.empty(element, slots, handle)
        else:
            out_at = moe._libraries.address("out", out, _F32, slots, handle, True)
    except Exception as error:
        raise moe._refusal("combine_weights", error) from error.__cause__
    moe._core.combine_weights(g_at, count, got._core, out_at, handle)
    return library.hand_over(new, handle) if out is None else out


def two_biases(bias: Any) -> list[Array | None]:
    """Those that were passed, and then None."""
    biases = [each for each in (bias if isinstance(bias, (tuple, list)) else [bias]) if each is not None]
    if len(biases) > 2:
        raise InvalidArgument(f"bias has {len(biases)} arrays, but may have two at most.")
    return [*biases, None, None][:2]


def _side_bytes(
    moe: "MoeExchange", name: str, array: Array | None, row_bytes: int, sent: int, stream: int
) -> tuple[int, RowFormat | None]:
    if array is None and sent == 0:
        return 0, None
    option = "scale_bytes" if name == "scales" else "extra_bytes"
    if array is None:
        raise InvalidArgument(f"{name}= is missing, and this exchange has {option}={row_bytes}.")
    library = moe._libraries[type(array)]
    address, shape, element = library.read(name, array, stream, False)
    row = tuple(shape)[1:]
    if not shape or shape[0] != sent or math.prod(row) * element.nbytes != row_bytes:
        raise InvalidArgument(
            f"{name} is {element.name} of shape {list(shape)}, but must have {sent} rows of {option}={row_bytes}."
        )
    if moe._rows.columns and name == "scales" and row_bytes and (len(row) != 1 or element.nbytes != 4):
        raise InvalidArgument(
            f'scales is {element.name} of shape {list(shape)}, but scale_order="column" takes [{sent}, '
            f"{row_bytes // 4}] elements of 4 bytes."
        )
    return (address, (library, element, row)) if row_bytes else (0, None)


def _room_in(moe: "MoeExchange", out: Array, bound: int, stream: int) -> tuple[int, int]:
    rows = moe._rows
    dtypes = rows.dtypes if rows.code_dtype is None else {"u8": ("u8", "fp4")}.get(rows.code_dtype, (rows.code_dtype,))
    if rows.layout == "experts_padded":
        groups = (len(moe._local_experts), moe._core.capacity_for(bound))
        address = moe._libraries.address("out", out, dtypes, (*groups, rows.received_width), stream, True)
        return address, math.prod(groups)
    address, shape, element = moe._libraries[type(out)].read("out", out, stream, True)
    if len(shape) != 2 or shape[1] != rows.received_width or element.name not in dtypes:
        raise mismatch("out", element, shape, dtypes, ("rows", rows.received_width))
    return address, shape[0]


def _count_rows(
    moe: "MoeExchange", name: str, element: Element, shape: Shape, dtypes: tuple[str, ...], row: Shape, got: Any
) -> int:
    """Of an array with a row for each of `got.tokens`. The groups of layout "experts_padded" may be flattened."""
    if not isinstance(got, (Dispatched, Routing)):
        raise InvalidArgument(
            f"got is a {type(got).__module__}.{type(got).__name__}, but must be what this class's dispatch returned, "
            "or its routing()."
        )
    shape = tuple(shape)
    if element.name in dtypes:
        if shape and shape[1:] == row and (shape[0] <= moe._most_rows or shape[0] <= got._row_count):
            return shape[0]
        if moe._rows.layout == "experts_padded" and shape[1:] == (got._capacity, *row):
            return shape[0] * shape[1]
    if moe._rows.layout == "experts_padded":
        raise mismatch(name, element, shape, dtypes, ("local experts", got._capacity, *row))
    raise mismatch(name, element, shape, dtypes, (f"at most {max(moe._most_rows, got._row_count)}", *row))
