"""The private binding of the C++ library, from python/binding. Arrays and streams are passed as addresses."""

import enum
from typing import Any

VERSION: str
MAX_RANKS: int
UNIQUE_ID_BYTES: int

class Memory:
    @property
    def address(self) -> int: ...

class Borrowed:
    @property
    def address(self) -> int: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...
    @property
    def element(self) -> tuple[int, int, int]: ...

def borrow(capsule: Any, for_writing: bool, /) -> Borrowed | None: ...
def lend(
    memory: Memory, element: tuple[int, int, int], shape: list[int], strides: list[int], device: tuple[int, int], /
) -> Any: ...

class Window:
    @property
    def nbytes(self) -> int: ...
    def view(self, rank: int, registered: object) -> Memory: ...
    def close(self) -> None: ...

class Path(enum.Enum):
    auto = ...
    direct = ...
    copy_engine = ...
    network = ...

class Collective(enum.Enum):
    all_reduce = ...
    reduce_scatter = ...
    all_gather = ...
    all_to_all = ...

class Rank:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def backend(self) -> str: ...
    @property
    def device(self) -> int: ...
    @property
    def fp8_dtype(self) -> str: ...
    @property
    def local_ranks(self) -> list[int]: ...
    @property
    def nodes(self) -> list[list[int]]: ...
    @property
    def stream(self) -> int: ...
    @property
    def is_open(self) -> bool: ...
    @property
    def is_idle(self) -> bool: ...
    def barrier(self, streams: list[int], /) -> None: ...
    def split(self, color: int, key: int, /) -> Rank: ...
    def allocate(self, nbytes: int, /) -> Window: ...
    def register(self, data: int, nbytes: int, /) -> Window: ...
    def refuse(self, message: str, /) -> None: ...
    def refuse_together(self, operation: str, message: str, /) -> None: ...
    def put(
        self,
        window: Window,
        peer: int,
        src: int,
        nbytes: int,
        offset: int,
        path: Path,
        signal: int | None,
        stream: int,
        /,
    ) -> None: ...
    def get(
        self, window: Window, peer: int, dst: int, nbytes: int, offset: int, path: Path, stream: int, /
    ) -> None: ...
    def collective(
        self, kind: Collective, x: int, out: int, count: int, dtype: str, path: Path, stream: int, /
    ) -> None: ...
    def wait_signal(self, source: int, slot: int, at_least: int, stream: int, /) -> None: ...
    def check(self) -> None: ...
    def close(self) -> None: ...
    def require_open(self) -> None: ...
    def synchronize(self, stream: int, /) -> None: ...
    def synchronize_all(self, streams: list[int], /) -> None: ...
    def finish(self, streams: list[int], /) -> None: ...
    def copy(self, to: int, source: int, nbytes: int, stream: int, /) -> None: ...
    def order(self, earlier: int, later: int, /) -> None: ...
    def allocate_private(self, operation: str, nbytes: int, stream: int, /) -> Memory: ...

class NetworkOptions:
    def __init__(
        self,
        connections: str | None,
        devices: list[str],
        service_level: int | None,
        traffic_class: int | None,
        interface: str,
        proxy_threads: int | None,
        /,
    ) -> None: ...

class Options:
    timeout: float
    interface: str
    def __init__(
        self, backend: str, device: int | None, node: str, timeout: float, network: NetworkOptions
    ) -> None: ...

def unique_id(interface: str, /) -> bytes: ...
def unique_id_on_this_host() -> bytes: ...
def exit_after_parent(parent: int, grace_seconds: float, /) -> None: ...
def pretended_node(rank: int, size: int, nodes: int, /) -> str: ...
def connect(unique_id: bytes, rank: int, size: int, options: Options, /) -> Rank: ...
def connect_from_env(options: Options, /) -> Rank: ...

class Routing: ...
class PendingCombine: ...

class Dispatched(Routing):
    capacity: int
    scale_stride: int
    out_rows: int
    tokens: Memory
    scales: Memory
    extra: Memory
    count: Memory
    expert_ids: Memory
    weights: Memory
    source: Memory
    expert_counts: Memory
    expert_offsets: Memory
    output: Memory

class Layout(enum.Enum):
    tokens = 0

class Quantize(enum.Enum):
    none = 0

class ScaleOrder(enum.Enum):
    row = 0

class MoeOptions:
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: str
    combine_dtype: str
    scale_bytes: int
    extra_bytes: int
    layout: Layout
    alignment: int
    quantize: Quantize
    scale_order: ScaleOrder
    combine_quantize: Quantize
    capacity: int | None
    expert_ranks: list[int]
    local_ids: bool
    zero_unused: bool
    blocks: int | None
    buffers: int
    counters: bool
    def bytes_needed(self, node_sizes: list[int], /) -> int: ...

class Exchange:
    capacity: int
    most_rows: int
    local_experts: list[int]
    expert_totals: Memory
    received_bytes: tuple[int, int]
    """Of a row, and of its scales."""
    routing_bytes: tuple[int, int]
    """Room for a saved routing: bytes for any, and bytes for each token."""

    def __init__(self, rank: Rank, options: MoeOptions, memory: Window | None, /) -> None: ...
    def close(self) -> None: ...
    def require_open(self) -> None: ...
    def capacity_for(self, bound: int, /) -> int: ...
    def set_expert_ranks(self, expert_ranks: list[int], stream: int, /) -> None: ...
    def counters(self, stream: int, /) -> list[list[int]]: ...
    def dispatch(
        self,
        whole: bool,
        x: int,
        tokens: int,
        ids: int,
        wide_ids: bool,
        routing: Routing | bool,
        weights: int,
        scales: int,
        extra: int,
        buffer: int,
        bound: int,
        out: int,
        out_rows: int,
        stream: int,
        /,
    ) -> Dispatched: ...
    def dispatch_recv(self, call: Dispatched, stream: int, /) -> None: ...
    def combine(
        self,
        whole: bool,
        y: int,
        rows: int,
        got: Routing,
        weights: int,
        first_bias: int,
        second_bias: int,
        out: int,
        stream: int,
        /,
    ) -> PendingCombine | None: ...
    def combine_recv(self, call: PendingCombine, stream: int, /) -> None: ...
    def combine_weights(self, g: int, rows: int, got: Routing, out: int, stream: int, /) -> None: ...
    def copy_out(
        self, got: Routing, record: int, arrays: list[tuple[int, int, int, int, bool]], stream: int, /
    ) -> None:
        """Each array is: from, to, rows, bytes in a row, and whether rows not in use become zeros."""

    def routing_at(self, record: int, tokens: int, wide_ids: bool, bound: int, buffer: int, /) -> Routing: ...
