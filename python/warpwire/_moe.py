import itertools
import math
import weakref
from typing import Any

from warpwire import _core, _dtypes
from warpwire._arguments import failing_together, integer, naming, refusal
from warpwire._arrays import Array, Shape, mismatch
from warpwire._communicator import Communicator
from warpwire._dispatched import Dispatched, Routing, RowFormat
from warpwire._errors import InvalidArgument

_IDS = ("i32", "i64")
_F32 = ("f32",)

# Compiled graphs take only plain values, so they know an exchange by a number.
exchanges: "weakref.WeakValueDictionary[int, MoeExchange]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _options(
    *,
    num_experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    dtype: Any = "bf16",
    combine_dtype: Any = None,
    scale_bytes: int = 0,
    blocks: int | None = None,
) -> _core.MoeOptions:
    return _core.MoeOptions(
        num_experts=integer("num_experts", num_experts),
        top_k=integer("top_k", top_k),
        hidden=integer("hidden", hidden),
        max_tokens=integer("max_tokens", max_tokens),
        dtype=_dtypes.parse("dtype", dtype),
        combine_dtype=None if combine_dtype is None else _dtypes.parse("combine_dtype", combine_dtype),
        scale_bytes=integer("scale_bytes", scale_bytes),
        blocks=None if blocks is None else integer("blocks", blocks),
    )


# Only `bytes_needed` can call it with wrong names, and Python's error should name that.
_options.__qualname__ = "MoeExchange.bytes_needed"


class MoeExchange:
    """The token exchange of a mixture-of-experts layer. Several layers can share one.

    Creating it and its calls are collective. The calls are ordered on a stream, by default the current one of the
    first array's library, and may be captured in a graph. They record no gradients; `warpwire.torch` does. A call that
    is refused fails the communicator, so that peers do not wait for it.

    Args:
        max_tokens: The most tokens that one rank passes to one dispatch.
        dtype: Of the tokens, as a name or a NumPy or torch object.
        combine_dtype: f32, f16 or bf16. By default `dtype`, or bf16 where that is narrower than 16 bits.
        scale_bytes: Opaque bytes that travel with each token.
        blocks: An upper bound on the SMs (threads, on the CPU) to use.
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
        blocks: int | None = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise InvalidArgument(f"MoeExchange: comm is a {type(comm).__name__}, but must be a Communicator.")
        with failing_together(comm._core, "MoeExchange"):
            options = _options(
                num_experts=num_experts,
                top_k=top_k,
                hidden=hidden,
                max_tokens=max_tokens,
                dtype=dtype,
                combine_dtype=combine_dtype,
                scale_bytes=scale_bytes,
                blocks=blocks,
            )
        self._core = _core.Exchange(comm._core, options)
        self._rank = comm._core
        self._libraries = comm._libraries
        self._wrapped: dict[object, Array] = {}

        # Plain values, which are quick to read and which torch.compile can trace.
        self._capacity = self._core.capacity
        self._local_experts = tuple(self._core.local_experts)
        self._top_k = options.top_k
        self._hidden = options.hidden
        self._scale_bytes = options.scale_bytes
        self._width = options.hidden // 2 if options.dtype == "fp4" else options.hidden
        self._dtypes = ("fp4", "u8") if options.dtype == "fp4" else (options.dtype,)
        self._combine_dtypes = (options.combine_dtype,)
        self._routing_bytes = self._core.routing_bytes
        self._number = next(_numbers)
        exchanges[self._number] = self

    @staticmethod
    def bytes_needed(ranks: int, **options: Any) -> int:
        """The device memory that an exchange with these options would take on each of `ranks` ranks."""
        with naming("bytes_needed"):
            checked, ranks = _options(**options), integer("ranks", ranks)
        return checked.bytes_needed(ranks)

    @property
    def capacity(self) -> int:
        """The rows of room on each rank."""
        return self._capacity

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts. They lie in contiguous runs, and the first `num_experts % ranks` ranks have one more."""
        return list(self._local_experts)

    def dispatch(
        self,
        x: Array,
        expert_ids: Array | None = None,
        weights: Array | None = None,
        *,
        scales: Array | None = None,
        routing: Routing | None = None,
        stream: Any = None,
    ) -> Dispatched:
        """Sends each token once to each rank that has one of its experts.

        Args:
            x: [T, hidden], or for fp4 [T, hidden / 2] bytes. T may be 0, and differs between ranks.
            expert_ids: [T, top_k] int32 or int64. An id of -1 skips its slot.
            weights: [T, top_k] f32, which are only delivered. Either all ranks with tokens pass them, or none does.
            scales: T rows of `scale_bytes`, of any dtype.
            routing: A saved routing to send `x` along, in place of `expert_ids`.
        """
        libraries = self._libraries
        try:
            library = libraries[type(x)]
            handle = library.begin_call(stream)
            x_at, shape, element = library.read("x", x, handle, False)
            if len(shape) != 2 or shape[1] != self._width or element.name not in self._dtypes:
                raise mismatch("x", element, shape, self._dtypes, ("tokens", self._width))
            sent = shape[0]
            slots = (sent, self._top_k)
            weights_at = 0 if weights is None else libraries.address("weights", weights, _F32, slots, handle)
            scales_at, scales_format = self._read_scales(scales, sent, handle)
            if routing is None and expert_ids is not None:
                ids_at, shape, ids = libraries[type(expert_ids)].read("expert_ids", expert_ids, handle, False)
                if shape != slots or ids.name not in _IDS:
                    raise mismatch("expert_ids", ids, shape, _IDS, slots)
                wide_ids = ids.nbytes == 8
            elif expert_ids is None and isinstance(routing, Routing):
                wide_ids = routing._wide_ids
            else:
                raise InvalidArgument("pass either expert_ids, or as routing= what a Dispatched's routing() returned.")
        except Exception as error:
            raise self._refusal("dispatch", error) from error.__cause__
        if routing is None:
            core = self._core.dispatch(x_at, sent, ids_at, wide_ids, weights_at, scales_at, handle)
        else:
            core = self._core.dispatch_along(x_at, sent, routing._core, weights_at, scales_at, handle)
        return Dispatched(
            self, core, library, element, scales_format, sent, wide_ids, weights is not None, handle, stream
        )

    def combine(self, y: Array, got: Dispatched | Routing, *, out: Array | None = None, stream: Any = None) -> Array:
        """Takes the experts' rows home, and returns each token's sum, [T, hidden]: `out`, or a new array of y's kind.

        `y` has one row for each row of `got.tokens`, and may end after the last row in use. The sum is made in f32, in
        rank order, and rounded once. A token whose ids are all -1 gives zeros.
        """
        return self._take_home("combine", "y", y, self._hidden, self._combine_dtypes, got, out, stream)

    def combine_weights(
        self, g: Array, got: Dispatched | Routing, *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """Takes f32 values shaped like `got.weights` home, and returns [T, top_k]: each slot's value, or 0."""
        return self._take_home("combine_weights", "g", g, self._top_k, _F32, got, out, stream)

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

    def _read_scales(self, scales: Array | None, sent: int, stream: int) -> tuple[int, RowFormat | None]:
        if scales is None:
            if self._scale_bytes != 0 and sent != 0:
                raise InvalidArgument(f"scales are missing, and this exchange has scale_bytes={self._scale_bytes}.")
            return 0, None
        library = self._libraries[type(scales)]
        address, shape, element = library.read("scales", scales, stream, False)
        row = tuple(shape)[1:]
        if not shape or shape[0] != sent or math.prod(row) * element.nbytes != self._scale_bytes:
            raise InvalidArgument(
                f"scales is {element.name} of shape {list(shape)}, but must have {sent} rows of "
                f"scale_bytes={self._scale_bytes}."
            )
        return address, (library, element, row)

    def _take_home(
        self,
        operation: str,
        name: str,
        rows: Array,
        width: int,
        dtypes: tuple[str, ...],
        got: Dispatched | Routing,
        out: Array | None,
        stream: Any,
    ) -> Array:
        try:
            library = self._libraries[type(rows)]
            handle = library.begin_call(stream)
            rows_at, shape, element = library.read(name, rows, handle, False)
            if len(shape) != 2 or shape[0] > self._capacity or shape[1] != width or element.name not in dtypes:
                raise mismatch(name, element, shape, dtypes, (f"at most {self._capacity}", width))
            if not isinstance(got, (Dispatched, Routing)):
                raise InvalidArgument(
                    f"got is a {type(got).__module__}.{type(got).__name__}, but must be what "
                    "this class's dispatch returned, or its routing()."
                )
            if out is None:
                new, out_at = library.empty(element, (got._sent, width), handle)
            else:
                out_at = self._libraries.address("out", out, dtypes, (got._sent, width), handle, True)
        except Exception as error:
            raise self._refusal(operation, error) from error.__cause__
        launch = self._core.combine if operation == "combine" else self._core.combine_weights
        launch(rows_at, shape[0], got._core, out_at, handle)
        return library.hand_over(new, handle) if out is None else out

    def _record_shape(self, sent: int) -> Shape:
        """Of the bytes that hold a saved routing."""
        fixed, per_token = self._routing_bytes
        return (fixed + sent * per_token,)

    def _refusal(self, operation: str, error: Exception) -> Exception:
        self._core.require_open()
        return refusal(self._rank, operation, error)
