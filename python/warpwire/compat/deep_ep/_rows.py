"""The dispatch and combine that `Buffer`'s throughput mode and `ElasticBuffer` share.

DeepEP returns new tensors, and its handles last. So rows are copied out of the workspace and the routing is saved,
but for inference in a graph, where that would be a second pass over the rows. There the workspace's arrays are lent.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwire import Dispatched, InvalidArgument, Routing
from warpwire.compat.deep_ep._counts import align
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._workspace import Options, Pair, Room, Workspace

Tokens = Tensor | tuple[Tensor, Tensor]
"""Rows, or quantised rows and their scales."""
Bias = Tensor | tuple[Tensor, Tensor] | None


def split(x: Tokens) -> tuple[Tensor, Tensor | None]:
    rows, scales = x if isinstance(x, tuple) else (x, None)
    if rows.dim() != 2:
        raise InvalidArgument(f"x has shape {list(rows.shape)}, but must have [tokens, hidden].")
    return rows, scales


def _row_bytes(array: Tensor | None) -> int:
    return 0 if array is None else array.shape[1:].numel() * array.element_size()


def _format(rows: Tensor, scales: Tensor | None = None, extra: Tensor | None = None) -> Options:
    return {
        "hidden": rows.shape[1],
        "dtype": rows.dtype,
        "combine_dtype": rows.dtype if rows.element_size() > 1 else torch.bfloat16,
        "scale_bytes": _row_bytes(scales),
        "extra_bytes": _row_bytes(extra),
        "scale_order": "row",
        "zero_unused": False,
    }


@dataclass(eq=False)
class Route:
    """Where the tokens of one dispatch go. Its combines follow it back, and later dispatches may follow it again."""

    options: Options
    """The experts, top-k, layout and blocks, and once it has been sent, that dispatch's format."""
    room: Room
    rows: int
    """Of the arrays that this rank returns."""
    bound: int | None = None
    """A tighter `max_tokens` than the room's."""
    workspace: Workspace | None = None
    got: Dispatched | Routing | None = None
    lent: bool = False

    @property
    def record(self) -> Tensor | None:
        """The saved routing's memory, which every call along it reads."""
        return self.got._record if isinstance(self.got, Routing) else None

    def saved(self) -> Routing:
        if isinstance(self.got, Dispatched):
            self.got = self.got.routing()
        assert self.got is not None
        return self.got


class Received(NamedTuple):
    x: Tokens
    ids: Tensor | None
    weights: Tensor | None
    got: Dispatched
    lent: bool

    def keep(self, array: Tensor) -> Tensor:
        """One of `got`'s arrays, valid for as long as `x` is."""
        return array if self.lent else array.clone()


def _copy_columns(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    return scales.new_empty_strided((rows, columns), (1, align(rows, 4))).copy_(scales)


class Mover:
    def __init__(self, link: Link, nbytes: int) -> None:
        self._link = link
        self._pair = Pair(link, nbytes, 0)

    def dispatch(
        self,
        route: Route,
        x: Tokens,
        ids: Tensor | None,
        weights: Tensor | None,
        *,
        extra: Tensor | None = None,
        columns: bool = False,
        zero_unused: bool = False,
    ) -> Received:
        """By `ids` along a new route, or with none along one that has been sent."""
        rows, scales = split(x)
        columns = columns and scales is not None
        options = route.options | _format(rows, scales, extra)
        options |= {"scale_order": "column" if columns else "row", "zero_unused": zero_unused}
        routing = route.saved() if ids is None else None
        workspace, _ = self._pair.take()
        moe = workspace.exchange(options, route.room)
        # Ranks must agree on the workspace, so a call that might lend holds it whether or not this rank does.
        holds = routing is None and not route.room.counted
        trains = rows.requires_grad or (weights is not None and weights.requires_grad)
        lent = holds and not trains and self._link.capturing()
        if lent:
            moe._core.let_ids_be_written()
        got = moe.dispatch(
            rows,
            ids,
            weights,
            scales=None if scales is None else scales.contiguous(),
            extra=extra,
            routing=routing,
            max_tokens=route.bound,
            out=None if lent else rows.new_empty((route.rows, rows.shape[1])),
        )
        if routing is None:
            route.options, route.workspace, route.lent = options, workspace, lent
            route.got = got if lent else got.routing()
        if holds:
            self._pair.hold(workspace, route)

        def kept(array: Any, copy: Any = torch.clone) -> Any:
            return array if lent or array is None else copy(array[: route.rows])

        new_scales = kept(got.scales, _copy_columns if columns else torch.clone)
        tokens = got.tokens if scales is None else (got.tokens, new_scales)
        return Received(tokens, kept(got.expert_ids), None if weights is None else kept(got.weights), got, lent)

    def combine(self, route: Route, y: Tensor, bias: Bias = None) -> Tensor:
        """Rows of any width and summable dtype."""
        assert route.workspace is not None and route.got is not None
        if y.dim() != 2:
            raise InvalidArgument(f"combine: a tensor has shape {list(y.shape)}, but must have two axes.")
        options, got = route.options, route.got
        if (y.shape[1], y.dtype) != (options["hidden"], options["combine_dtype"]):
            options, got = options | _format(y), route.saved()
            # That exchange divides the workspace otherwise, and may stage its input over what was lent.
            y = y.clone() if route.lent else y
        out: Tensor = route.workspace.exchange(options, route.room).combine(y, got, bias=bias)
        self._pair.release(route.workspace, route)
        return out

    def combine_slots(self, route: Route, weights: Tensor) -> Tensor:
        """Each slot's value, from the rank of its expert."""
        assert route.workspace is not None and route.got is not None
        out: Tensor = route.workspace.exchange(route.options, route.room).combine_weights(weights, route.got)
        return out

    def close(self) -> None:
        self._pair.close()
