"""Checks the arrays of a collective, and queues it."""

import math
from typing import Any

from warpwire import _core
from warpwire._arguments import path_named, refusal
from warpwire._arrays import Array, Libraries, Shape
from warpwire._errors import InvalidArgument

_SUMMED = ("f32", "f16", "bf16", "i32", "i64")


def _shape_of_result(kind: _core.Collective, shape: Shape, ranks: int) -> Shape:
    if kind is _core.Collective.all_reduce:
        return shape
    if kind is _core.Collective.all_gather:
        return (ranks * shape[0], *shape[1:]) if shape else (ranks,)
    if not shape or shape[0] % ranks != 0:
        raise InvalidArgument(f"x has shape {list(shape)}, but its first axis must be a multiple of the {ranks} ranks.")
    return shape if kind is _core.Collective.all_to_all else (shape[0] // ranks, *shape[1:])


def run(
    rank: _core.Rank, libraries: Libraries, kind: _core.Collective, x: Array, out: Array | None, path: str, stream: Any
) -> Array:
    sums = kind is _core.Collective.all_reduce or kind is _core.Collective.reduce_scatter
    ranks = rank.size
    try:
        chosen = path_named(path)
        library, handle = libraries.begin_call(x, stream)
        x_at, shape, element = library.read("x", x, handle, False)
        if sums and element.name not in _SUMMED:
            raise InvalidArgument(f"x is {element.name}, but must be one of {', '.join(_SUMMED)}.")
        result_shape = _shape_of_result(kind, tuple(shape), ranks)
        if out is None:
            new, out_at = library.empty(element, result_shape, handle)
        else:
            out_at = libraries.address("out", out, (element.name,), result_shape, handle, True)
    except Exception as error:
        raise refusal(rank, kind.name, error) from error.__cause__
    count = min(math.prod(shape), math.prod(result_shape))
    if kind is _core.Collective.all_to_all:
        count //= ranks
    if sums:
        rank.collective(kind, x_at, out_at, count, element.name, chosen, handle)
    else:
        rank.collective(kind, x_at, out_at, count * element.nbytes, "u8", chosen, handle)
    return library.hand_over(new, handle) if out is None else out
