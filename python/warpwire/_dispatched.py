"""What a dispatch returns, and the handles of calls that are between their halves."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warpwire import _core
from warpwire._arguments import naming
from warpwire._arrays import Array, Element, Library, Shape

if TYPE_CHECKING:
    from warpwire._moe import MoeExchange

RowFormat = tuple[Library, Element, Shape]
"""The kind of array, the dtype and the shape of one row."""


class Routing:
    """Where the tokens of one dispatch went, from `Dispatched.routing`.

    It stands in for the `Dispatched` in a combine, and `dispatch(x, routing=...)` sends new rows along it, on any
    exchange with the same communicator, experts, top-k and layout.
    """

    __slots__ = ("__weakref__", "_bound", "_capacity", "_core", "_record", "_row_count", "_sent", "_wide_ids")

    def __init__(
        self, core: _core.Routing, record: Array, sent: int, wide_ids: bool, bound: int, capacity: int, row_count: int
    ) -> None:
        self._core = core
        self._record = record
        self._sent = sent
        self._wide_ids = wide_ids
        self._bound = bound
        self._capacity = capacity
        self._row_count = row_count


class Dispatched:
    """What a rank received: arrays of the kind that it sent, valid until the buffer's next dispatch.

    Their first axes are "rows" below: [capacity], or [local experts, capacity] in layout "experts_padded". A group's
    rows are ordered by source rank, then by token. Only `tokens`, `scales`, `extra` and `output` may be written to.
    """

    __slots__ = (
        "__weakref__",
        "_bound",
        "_buffer",
        "_core",
        "_element",
        "_extra",
        "_library",
        "_moe",
        "_named_stream",
        "_out",
        "_scales",
        "_sent",
        "_stream",
        "_wide_ids",
        "_with_weights",
    )

    def __init__(
        self,
        moe: "MoeExchange",
        core: _core.Dispatched,
        library: Library,
        element: Element,
        scales: RowFormat | None,
        extra: RowFormat | None,
        out: Array | None,
        sent: int,
        buffer: int,
        bound: int,
        wide_ids: bool,
        with_weights: bool,
        stream: int,
        named_stream: Any,
    ) -> None:
        self._moe = moe
        self._core = core
        self._library = library
        self._element = element
        self._scales = scales
        self._extra = extra
        self._out = out
        self._sent = sent
        self._buffer = buffer
        self._bound = bound  # The call's max_tokens, or 0.
        self._wide_ids = wide_ids
        self._with_weights = with_weights
        self._stream = stream
        self._named_stream = named_stream

    @property
    def tokens(self) -> Array:
        """[rows, hidden], or the call's `out`. Rows not in use hold anything, unless `zero_unused` is set."""
        if self._out is not None:
            return self._out
        rows = self._moe._rows
        element = self._element if rows.code_dtype is None else self._library.element_named(rows.code_dtype)
        return self._show("tokens", self._library, element, (*self._axes, rows.received_width), True)

    @property
    def scales(self) -> Array | None:
        """Each row's scales, as they were sent or as `quantize` made them. None if there are none.

        With `scale_order="column"` the shape is the same, but a column's elements are neighbours, and columns start a
        multiple of 16 bytes apart.
        """
        rows = self._moe._rows
        if not rows.has_scales:
            return None
        library, element, row = self._scales or self._own_format(rows.scale_dtype, rows.scale_shape)
        stride = self._core.scale_stride if rows.columns else 0
        return self._show("scales", library, element, (*self._axes, *row), True, stride)

    @property
    def extra(self) -> Array | None:
        """A row of the dtype and shape that were sent for each row of `tokens`. None if `extra_bytes` is 0."""
        if (nbytes := self._moe._rows.extra_bytes) == 0:
            return None
        library, element, row = self._extra or self._own_format("u8", (nbytes,))
        return self._show("extra", library, element, (*self._axes, *row), True)

    @property
    def count(self) -> Array:
        """An int32 scalar on the device: the rows in use."""
        return self._field("count", "i32", ())

    @property
    def expert_ids(self) -> Array:
        """[rows, top_k], of the input's dtype, with -1 in other ranks' slots and unused rows.

        None in the expert layouts.
        """
        if self._moe._rows.layout != "tokens":
            return None
        return self._field("expert_ids", "i64" if self._wide_ids else "i32", (self._capacity, self._moe._rows.top_k))

    @property
    def weights(self) -> Array | None:
        """f32: [rows, top_k] in layout "tokens", 0 where the id is -1, and else [rows], summed over repeated slots.

        None if this rank sent tokens with no weights.
        """
        if not self._with_weights and self._sent != 0:
            return None
        return self._field("weights", "f32", self._axes + self._moe._rows.weight_shape)

    @property
    def source(self) -> Array:
        """[rows, 2] int32: each row's rank, and its token's index there."""
        return self._field("source", "i32", (*self._axes, 2))

    @property
    def expert_counts(self) -> Array:
        """[local experts] int32: the distinct tokens of each."""
        return self._field("expert_counts", "i32", (len(self._moe._local_experts),))

    @property
    def expert_offsets(self) -> Array:
        """[local experts + 1] int32: where each one's group starts, or in layout "tokens" the counts' running sum."""
        return self._field("expert_offsets", "i32", (len(self._moe._local_experts) + 1,))

    @property
    def expert_ends(self) -> Array:
        """[local experts] int32: the row after each group's last in use. None in layout "tokens"."""
        if self._moe._rows.layout == "tokens":
            return None
        return self._field("expert_ends", "i32", (len(self._moe._local_experts),))

    @property
    def source_offsets(self) -> Array:
        """[ranks + 1] int32: where each rank's rows start, and then `count`. None in the expert layouts."""
        if self._moe._rows.layout != "tokens":
            return None
        return self._field("source_offsets", "i32", (self._moe._size + 1,))

    @property
    def output(self) -> Array:
        """[rows, hidden] of the combine dtype. If the experts write here, a combine copies nothing.

        Write only until the first combine: peers may read it until the buffer's next dispatch has run.
        """
        rows = self._moe._rows
        return self._field("output", rows.combine_dtypes[0], (*self._axes, rows.hidden), True)

    def routing(self, stream: Any = None) -> Routing:
        """A copy of the routing that outlives this dispatch. Take it before the next.

        It is made on `stream`, or else on the one that was passed to the dispatch, or else on the current one.
        """
        with naming("routing"):
            handle = self._library.begin_call(self._named_stream if stream is None else stream)
        record, address = self._new_record(handle)
        self._moe._core.copy_out(self._core, address, [], handle)
        core = self._moe._core.routing_at(address, self._sent, self._wide_ids, self._bound, self._buffer)
        # Padded groups must lie as far apart again, also on an exchange for more tokens.
        bound = self._bound or (self._moe._max_tokens if self._moe._rows.layout == "experts_padded" else 0)
        return Routing(core, record, self._sent, self._wide_ids, bound, self._capacity, self._row_count)

    @property
    def _capacity(self) -> int:
        return self._core.capacity if self._bound else self._moe._capacity

    @property
    def _axes(self) -> Shape:
        padded = self._moe._rows.layout == "experts_padded"
        return (len(self._moe._local_experts), self._capacity) if padded else (self._capacity,)

    @property
    def _row_count(self) -> int:
        return max(math.prod(self._axes), self._core.out_rows)

    def _own_format(self, dtype: str, row: Shape) -> RowFormat:
        return self._library, self._library.element_named(dtype), row

    def _new_record(self, stream: int) -> tuple[Array, int]:
        return self._library.empty(self._library.element_named("u8"), self._moe._record_shape(self._sent), stream)

    def _field(self, name: str, dtype: str, shape: Shape, writable: bool = False) -> Array:
        return self._show(name, self._library, self._library.element_named(dtype), shape, writable)

    def _show(
        self, name: str, library: Library, element: Element, shape: Shape, writable: bool, column_stride: int = 0
    ) -> Array:
        # Every dispatch fills the same memory, so an exchange wraps each array once.
        self._moe._core.require_open()
        wrapped = self._moe._wrapped.get(key := (name, element, shape, self._buffer))
        if wrapped is None:
            if column_stride:
                columns = library.wrap(getattr(self._core, name), element, (*shape[:-2], shape[-1], column_stride))
                wrapped = library.turn(columns, shape[-2])
            else:
                wrapped = library.wrap(getattr(self._core, name), element, shape)
            self._moe._wrapped[key] = wrapped
        return library.show(wrapped, self._stream, writable)


@dataclass(slots=True, eq=False)
class PendingDispatch:
    """What `dispatch_send` returns, for `dispatch_recv`."""

    _got: Dispatched


@dataclass(slots=True, eq=False)
class PendingCombine:
    """What `combine_send` returns, for `combine_recv`."""

    _call: _core.PendingCombine
    _got: Dispatched | Routing
    _library: Library
    _out: Array
    _is_new: bool
    _named_stream: Any
