"""Checks the types of an exchange's options, and works out what its arrays look like."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from warpwire import _core, _dtypes
from warpwire._arguments import integer, text
from warpwire._arrays import Shape
from warpwire._errors import InvalidArgument, Unsupported
from warpwire._window import Window

_Choice = TypeVar("_Choice", bound=enum.Enum)
# A format's scales are f32 unless it is here.
_SCALE_DTYPES = {"fp8_block128_ue8m0": "i32", "mxfp8": "u8", "mxfp4": "u8"}


def _choice(name: str, value: Any, kind: type[_Choice], but: str = "") -> _Choice:
    names = [each for each in kind.__members__ if each not in ("none", but)]
    if value is None and "none" in kind.__members__:
        return kind["none"]
    if text(name, value) not in names:
        raise InvalidArgument(f"{name}={value!r} is none of {', '.join(names)}.")
    return kind[value]


def _flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise InvalidArgument(f"{name}={value!r} is neither True nor False.")
    return bool(value)


def rank_list(expert_ranks: Any) -> list[int]:
    values = expert_ranks.tolist() if hasattr(expert_ranks, "tolist") else expert_ranks
    if not isinstance(values, Iterable) or isinstance(values, (dict, set)) or not (values := list(values)):
        raise InvalidArgument(f"expert_ranks={expert_ranks!r} is not a list with a rank for each expert.")
    return [integer(f"expert_ranks[{expert}]", rank) for expert, rank in enumerate(values)]


def parse(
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
    expert_ranks: Any = None,
    local_ids: bool = False,
    zero_unused: bool = False,
    blocks: int | None = None,
    buffers: int = 1,
    memory: Window | None = None,
    counters: bool = False,
) -> _core.MoeOptions:
    if memory is not None and not isinstance(memory, Window):
        raise InvalidArgument(f"memory is a {type(memory).__name__}, but must be a Window from comm.allocate.")
    options = _core.MoeOptions()
    options.num_experts = integer("num_experts", num_experts)
    options.top_k = integer("top_k", top_k)
    options.hidden = integer("hidden", hidden)
    options.max_tokens = integer("max_tokens", max_tokens)
    options.dtype = _dtypes.parse("dtype", dtype)
    options.scale_bytes = integer("scale_bytes", scale_bytes)
    options.extra_bytes = integer("extra_bytes", extra_bytes)
    options.layout = _choice("layout", layout, _core.Layout)
    options.alignment = integer("alignment", alignment)
    options.quantize = _choice("quantize", quantize, _core.Quantize, but="fp8_cast")
    options.scale_order = _choice("scale_order", scale_order, _core.ScaleOrder)
    options.combine_quantize = _choice("combine_quantize", combine_quantize, _core.Quantize)
    options.local_ids = _flag("local_ids", local_ids)
    options.zero_unused = _flag("zero_unused", zero_unused)
    options.buffers = integer("buffers", buffers)
    options.counters = _flag("counters", counters)
    if combine_dtype is not None:
        options.combine_dtype = _dtypes.parse("combine_dtype", combine_dtype)
    if capacity is not None:
        options.capacity = integer("capacity", capacity)
    if expert_ranks is not None:
        options.expert_ranks = rank_list(expert_ranks)
    if blocks is not None:
        options.blocks = integer("blocks", blocks)
    return options


# Only `bytes_needed` can call it with wrong names, and Python's error should name that.
parse.__qualname__ = "MoeExchange.bytes_needed"


@dataclass(frozen=True)
class Rows:
    """One row of an exchange's arrays, in plain values, which are quick to read and which torch.compile can trace."""

    layout: str
    top_k: int
    hidden: int
    width: int
    """Of `x`, which has one of `dtypes`."""
    dtypes: tuple[str, ...]
    combine_dtypes: tuple[str]
    scale_bytes: int
    """Of the caller's scales."""
    extra_bytes: int
    columns: bool
    local_ids: bool
    quantizes_back: bool
    code_dtype: str | None
    """With `quantize`, that of the received rows, whose scales have `scale_dtype` and `scale_shape`."""
    received_width: int
    scale_dtype: str
    scale_shape: Shape
    """These two also stand where a rank with no tokens passed no scales."""

    @classmethod
    def of(cls, options: _core.MoeOptions, received_bytes: tuple[int, int], fp8: str) -> "Rows":
        token_bytes, scale_bytes = received_bytes
        form, columns = options.quantize.name, options.scale_order.name == "column"
        width = options.hidden // 2 if options.dtype == "fp4" else options.hidden
        scale_dtype = _SCALE_DTYPES.get(form, "f32") if form != "none" or columns else "u8"
        return cls(
            layout=options.layout.name,
            top_k=options.top_k,
            hidden=options.hidden,
            width=width,
            dtypes=("fp4", "u8") if options.dtype == "fp4" else (options.dtype,),
            combine_dtypes=(options.combine_dtype,),
            scale_bytes=options.scale_bytes,
            extra_bytes=options.extra_bytes,
            columns=columns,
            local_ids=options.local_ids,
            quantizes_back=options.combine_quantize.name != "none",
            code_dtype={"none": None, "mxfp4": "u8"}.get(form, fp8),
            received_width=width if form == "none" else token_bytes,
            scale_dtype=scale_dtype,
            scale_shape=(scale_bytes if scale_dtype == "u8" else scale_bytes // 4,),
        )

    @property
    def has_scales(self) -> bool:
        return self.scale_shape != (0,)

    @property
    def weight_shape(self) -> Shape:
        return (self.top_k,) if self.layout == "tokens" else ()

    def require_weighted_combine(self) -> None:
        if self.layout == "tokens":
            raise InvalidArgument(
                'weights are for the expert layouts. In layout "tokens" a row holds the sum over a rank\'s experts, '
                "so apply got.weights there."
            )

    def require_combine_gradient(self) -> None:
        dtype = self.code_dtype or self.dtypes[0]
        if dtype not in ("f32", "f16", "bf16") or self.has_scales:
            raise Unsupported(
                f"The gradient of a combine travels as a dispatch, which this exchange makes in {dtype}"
                f"{' with scales' if self.has_scales else ''}. Train on one of f32, f16 or bf16 with no scales."
            )


def node_sizes(ranks: int, nodes: int | Sequence[Sequence[int]]) -> list[int]:
    ranks = integer("ranks", ranks)
    if isinstance(nodes, Sequence) and all(isinstance(node, list | tuple | range) for node in nodes):
        sizes = [len(node) for node in nodes]
    else:
        count = integer("nodes", nodes, 1, _core.MAX_RANKS)
        sizes = [ranks // count] * count
    if sum(sizes) != ranks:
        raise InvalidArgument(f"{ranks} ranks cannot be dealt into nodes={nodes!r}.")
    return sizes
