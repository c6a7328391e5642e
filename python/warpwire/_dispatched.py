"""What a dispatch returns."""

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
    exchange with the same communicator, experts and top-k.
    """

    __slots__ = ("__weakref__", "_core", "_record", "_sent", "_wide_ids")

    def __init__(self, core: _core.Routing, record: Array, sent: int, wide_ids: bool) -> None:
        self._core = core
        self._record = record
        self._sent = sent
        self._wide_ids = wide_ids


class Dispatched:
    """What a rank received: arrays of the kind that it sent, valid until the exchange's next dispatch.

    There is one row for each token that has an expert here, ordered by source rank, then by token. Only `tokens`,
    `scales` and `output` may be written to.
    """

    __slots__ = (
        "__weakref__",
        "_core",
        "_element",
        "_library",
        "_moe",
        "_named_stream",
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
        sent: int,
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
        self._sent = sent
        self._wide_ids = wide_ids
        self._with_weights = with_weights
        self._stream = stream
        self._named_stream = named_stream

    @property
    def tokens(self) -> Array:
        """[capacity, hidden]. Rows past `count` hold anything."""
        return self._show("tokens", self._library, self._element, (self._moe._capacity, self._moe._width), True)

    @property
    def scales(self) -> Array | None:
        """A row of the dtype and shape that were sent for each row of `tokens`. None if `scale_bytes` is 0."""
        if self._moe._scale_bytes == 0:
            return None
        library, element, row = self._scales or (
            self._library,
            self._library.element_named("u8"),
            (self._moe._scale_bytes,),
        )
        return self._show("scales", library, element, (self._moe._capacity, *row), True)

    @property
    def count(self) -> Array:
        """An int32 scalar on the device: the rows received."""
        return self._field("count", "i32", ())

    @property
    def expert_ids(self) -> Array:
        """[capacity, top_k], of the input's dtype. Other ranks' slots, and rows past `count`, hold -1."""
        return self._field("expert_ids", "i64" if self._wide_ids else "i32", (self._moe._capacity, self._moe._top_k))

    @property
    def weights(self) -> Array | None:
        """[capacity, top_k] f32, 0 where the id is -1. None if this rank sent tokens with no weights."""
        if not self._with_weights and self._sent != 0:
            return None
        return self._field("weights", "f32", (self._moe._capacity, self._moe._top_k))

    @property
    def source(self) -> Array:
        """[capacity, 2] int32: each row's rank, and its token's index there."""
        return self._field("source", "i32", (self._moe._capacity, 2))

    @property
    def expert_counts(self) -> Array:
        """[local experts] int32: the distinct tokens of each."""
        return self._field("expert_counts", "i32", (len(self._moe._local_experts),))

    @property
    def expert_offsets(self) -> Array:
        """[local experts + 1] int32: the running sum of `expert_counts`."""
        return self._field("expert_offsets", "i32", (len(self._moe._local_experts) + 1,))

    @property
    def output(self) -> Array:
        """[capacity, hidden] of the combine dtype. Experts may write here, and a combine then copies nothing."""
        return self._field("output", self._moe._combine_dtypes[0], (self._moe._capacity, self._moe._hidden), True)

    def routing(self, stream: Any = None) -> Routing:
        """A copy of the routing that outlives this dispatch. Take it before the next.

        It is made on `stream`, or else on the one that was passed to the dispatch, or else on the current one.
        """
        with naming("routing"):
            handle = self._library.begin_call(self._named_stream if stream is None else stream)
        record, address = self._new_record(handle)
        self._moe._core.copy_out(self._core, address, [], handle)
        return Routing(
            self._moe._core.routing_at(address, self._sent, self._wide_ids), record, self._sent, self._wide_ids
        )

    def _new_record(self, stream: int) -> tuple[Array, int]:
        return self._library.empty(self._library.element_named("u8"), self._moe._record_shape(self._sent), stream)

    def _field(self, name: str, dtype: str, shape: Shape, writable: bool = False) -> Array:
        return self._show(name, self._library, self._library.element_named(dtype), shape, writable)

    def _show(self, name: str, library: Library, element: Element, shape: Shape, writable: bool) -> Array:
        # Every dispatch fills the same memory, so an exchange wraps each array once.
        self._moe._core.require_open()
        wrapped = self._moe._wrapped.get(key := (name, element, shape))
        if wrapped is None:
            wrapped = self._moe._wrapped[key] = library.wrap(getattr(self._core, name), element, shape)
        return library.show(wrapped, self._stream, writable)
