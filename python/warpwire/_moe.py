import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from warpwire import _core, _moe_calls, _moe_options
from warpwire._arguments import failing_together, naming, refusal
from warpwire._arrays import Array, Shape
from warpwire._communicator import Communicator
from warpwire._dispatched import Dispatched, PendingCombine, PendingDispatch, Routing
from warpwire._errors import InvalidArgument
from warpwire._window import Window

_COUNTERS = (
    "dispatch_rows",
    "dispatch_bytes",
    "combine_rows",
    "combine_bytes",
    "wait_ns",
    "network_transfers",
    "network_bytes",
)

# Compiled graphs take only plain values, so they know an exchange by a number.
exchanges: "weakref.WeakValueDictionary[int, MoeExchange]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _require_handle(handle: object, kind: type, source: str) -> None:
    if not isinstance(handle, kind):
        raise InvalidArgument(f"the handle is a {type(handle).__name__}, but must be what {source} returned.")


class MoeExchange:
    """The token exchange of a mixture-of-experts layer. Several layers can share one.

    Creating it and its calls are collective. The calls are ordered on a stream, by default the current one of the
    first array's library, and may be captured in a graph. They record no gradients; `warpwire.torch` and
    `warpwire.jax` do. A call that is refused fails the communicator, so that peers do not wait for it.

    Args:
        max_tokens: The most tokens that one rank passes to one dispatch.
        dtype: Of the tokens, as a name or a NumPy or torch object.
        combine_dtype: f32, f16 or bf16. By default `dtype`, or bf16 where that is narrower than 16 bits.
        scale_bytes, extra_bytes: Opaque bytes that travel with each token.
        layout: "tokens" has a row for each token with an expert here. "experts" has a group of rows for each expert,
            which starts at a multiple of `alignment`, and "experts_padded" has those groups along a first axis.
        quantize: Dispatch turns the rows into "fp8_per_token", "fp8_block128", "fp8_block128_pow2",
            "fp8_block128_ue8m0", "mxfp8" or "mxfp4", with scales in `scale_order`: "row" or "column".
        combine_quantize: The results travel back as "fp8_cast" or "fp8_block128".
        capacity: Rows of room, for each expert in "experts_padded". By default the worst case.
        expert_ranks: The rank of each expert. By default contiguous runs, the first of which may be one longer.
        local_ids: Received ids are places in `local_experts`.
        zero_unused: Each dispatch zeroes the rows that it does not use.
        blocks: An upper bound on the SMs (threads, on the CPU) that a call uses.
        buffers: Independent sets of buffers, one for each micro-batch in flight.
        memory: A window from `comm.allocate` that exchanges take turns in. Creation is then local, allocates nothing
            and is legal during capture.
        counters: Whether to keep what `counters()` shows.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: Any = "bf16",
        combine_dtype: Any = None,
        scale_bytes: int = 0,
        extra_bytes: int = 0,
        layout: str = "tokens",
        alignment: int = 1,
        quantize: str | None = None,
        scale_order: str = "row",
        combine_quantize: str | None = None,
        capacity: int | None = None,
        expert_ranks: Sequence[int] | Array | None = None,
        local_ids: bool = False,
        zero_unused: bool = False,
        blocks: int | None = None,
        buffers: int = 1,
        memory: Window | None = None,
        counters: bool = False,
    ) -> None:
        named = {name: value for name, value in locals().items() if name not in ("self", "comm")}
        if not isinstance(comm, Communicator):
            raise InvalidArgument(f"MoeExchange: comm is a {type(comm).__name__}, but must be a Communicator.")
        with failing_together(comm._core, "MoeExchange") if memory is None else naming("MoeExchange"):
            options = _moe_options.parse(**named)
        self._core = _core.Exchange(comm._core, options, None if memory is None else memory._core)
        self._rank = comm._core
        self._size = comm.size
        self._libraries = comm._libraries
        self._wrapped: dict[object, Array] = {}
        self._rows = _moe_options.Rows.of(options, self._core.received_bytes, comm.fp8_dtype)
        self._capacity = self._core.capacity
        self._num_experts = options.num_experts
        self._max_tokens = options.max_tokens
        self._most_rows = self._core.most_rows
        self._local_experts = tuple(self._core.local_experts)
        self._routing_bytes = self._core.routing_bytes
        self._number = next(_numbers)
        exchanges[self._number] = self

    @staticmethod
    def bytes_needed(ranks: int, *, nodes: int | Sequence[Sequence[int]] = 1, **options: Any) -> int:
        """The device memory that an exchange with these options would take on each of `ranks` ranks.

        Args:
            nodes: How many nodes of equal size they are on, or a communicator's `nodes`.
        """
        with naming("bytes_needed"):
            checked, sizes = _moe_options.parse(**options), _moe_options.node_sizes(ranks, nodes)
        return checked.bytes_needed(sizes)

    @property
    def capacity(self) -> int:
        """The rows of room on each rank, or for each expert in layout "experts_padded"."""
        return self._capacity

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts, in rising order."""
        return list(self._local_experts)

    @property
    def expert_totals(self) -> Array:
        """[local experts] int64: the tokens of each, over all dispatches but those along a saved routing.

        It is a view that the caller may zero: a NumPy array on the CPU, a DLPack object on a GPU.
        """
        library = self._libraries.for_views()
        return library.wrap(self._core.expert_totals, library.element_named("i64"), (len(self._local_experts),))

    def set_expert_ranks(self, expert_ranks: Sequence[int] | Array, stream: Any = None) -> None:
        """Moves the experts and zeroes their totals, once the rank's queued work is done. Captured graphs follow.

        Every rank calls it between the same two steps. A list that is refused changes nothing.
        """
        with naming("set_expert_ranks"):
            ranks, handle = _moe_options.rank_list(expert_ranks), self._libraries.named_or_ambient(stream)
        self._core.set_expert_ranks(ranks, handle)
        self._local_experts = tuple(self._core.local_experts)

    def counters(self, stream: Any = None) -> list[dict[str, int]]:
        """For each rank, what this one has written to it in dispatches, read from it in combines, and waited for it.

        The keys are dispatch_rows, dispatch_bytes, combine_rows, combine_bytes and wait_ns, and for all that was put to
        a rank on another node, network_transfers and network_bytes. It waits for the stream.
        """
        with naming("counters"):
            handle = self._libraries.named_or_ambient(stream)
        return [dict(zip(_COUNTERS, peer, strict=True)) for peer in self._core.counters(handle)]

    def dispatch(
        self,
        x: Array,
        expert_ids: Array | None = None,
        weights: Array | None = None,
        *,
        scales: Array | None = None,
        extra: Array | None = None,
        routing: Routing | None = None,
        buffer: int = 0,
        max_tokens: int | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Dispatched:
        """Sends each token once to each rank that has one of its experts.

        Args:
            x: [T, hidden], or for fp4 [T, hidden / 2] bytes. T may be 0, and differs between ranks.
            expert_ids: [T, top_k] int32 or int64. An id of -1 skips its slot.
            weights: [T, top_k] f32, which are only delivered. Either all ranks with tokens pass them, or none does.
            scales, extra: T rows of `scale_bytes` and of `extra_bytes`, of any dtype.
            routing: A saved routing to send `x` along, in place of `expert_ids`.
            max_tokens: A tighter bound for this call, the same on all ranks. It shrinks the returned arrays.
            out: Takes the rows in use, and becomes `tokens`. But for layout "experts_padded" it may have fewer rows.
        """
        return _moe_calls.dispatch(
            self, True, x, expert_ids, weights, scales, extra, routing, buffer, max_tokens, out, stream
        )

    def dispatch_send(
        self,
        x: Array,
        expert_ids: Array | None = None,
        weights: Array | None = None,
        *,
        scales: Array | None = None,
        extra: Array | None = None,
        routing: Routing | None = None,
        buffer: int = 0,
        max_tokens: int | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> PendingDispatch:
        """The first half of `dispatch`, after which the inputs may be overwritten. It waits only for the peers' counts.

        Until `dispatch_recv` the exchange holds no SM, and the buffer takes no other call.
        """
        got = _moe_calls.dispatch(
            self, False, x, expert_ids, weights, scales, extra, routing, buffer, max_tokens, out, stream
        )
        return PendingDispatch(got)

    def dispatch_recv(self, handle: PendingDispatch, stream: Any = None) -> Dispatched:
        """The second half of `dispatch`: on `stream`, or the one that was passed to the first, or the current one."""
        try:
            _require_handle(handle, PendingDispatch, "dispatch_send")
            got = handle._got
            got._named_stream = got._named_stream if stream is None else stream
            got._stream = got._library.begin_call(got._named_stream)
        except Exception as error:
            raise self._refusal("dispatch_recv", error) from error.__cause__
        self._core.dispatch_recv(got._core, got._stream)
        return got

    def combine(
        self,
        y: Array,
        got: Dispatched | Routing,
        *,
        weights: Array | None = None,
        bias: Array | Sequence[Array] | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Takes the experts' rows home, and returns each token's sum, [T, hidden]: `out`, or a new array of y's kind.

        The sum is made in f32, in a fixed order, and rounded once. A token whose ids are all -1 gives only its bias.
        Across nodes, each node's share is rounded too.

        Args:
            y: One row for each row of `got.tokens`. It may end after the last row in use.
            weights: In the expert layouts, [T, top_k] f32: a factor for each slot's row.
            bias: One or two arrays of [T, hidden] to add, such as a shared expert's. One may be `out` itself.
        """
        return _moe_calls.combine(self, True, y, got, weights, bias, out, stream)

    def combine_send(
        self,
        y: Array,
        got: Dispatched | Routing,
        *,
        weights: Array | None = None,
        bias: Array | Sequence[Array] | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> PendingCombine:
        """The first half of `combine`, after which the inputs may be overwritten, but for `got.output`.

        Until `combine_recv` the exchange holds no SM, the buffer takes no other call, and `out` is not to be touched.
        """
        handle: PendingCombine = _moe_calls.combine(self, False, y, got, weights, bias, out, stream)
        return handle

    def combine_recv(self, handle: PendingCombine, stream: Any = None) -> Array:
        """The second half of `combine`: on `stream`, or the one that was passed to the first, or the current one."""
        try:
            _require_handle(handle, PendingCombine, "combine_send")
            chosen = handle._library.begin_call(handle._named_stream if stream is None else stream)
        except Exception as error:
            raise self._refusal("combine_recv", error) from error.__cause__
        self._core.combine_recv(handle._call, chosen)
        return handle._library.hand_over(handle._out, chosen) if handle._is_new else handle._out

    def combine_weights(
        self, g: Array, got: Dispatched | Routing, *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """Takes f32 values shaped like `got.weights` home, and returns [T, top_k]: each slot's value, or 0."""
        return _moe_calls.combine_weights(self, g, got, out, stream)

    def close(self) -> None:
        """Lets go of the memory, which is freed once no array refers to it. It is local, and never waits."""
        self._core.close()
        self._wrapped.clear()

    def __deepcopy__(self, memo: object) -> "MoeExchange":
        """Copies of a model share its exchange."""
        return self

    def __enter__(self) -> "MoeExchange":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _record_shape(self, sent: int) -> Shape:
        """Of the bytes that hold a saved routing."""
        fixed, per_token = self._routing_bytes
        return (fixed + sent * per_token,)

    def _refusal(self, operation: str, error: Exception) -> Exception:
        self._core.require_open()
        return refusal(self._rank, operation, error)
