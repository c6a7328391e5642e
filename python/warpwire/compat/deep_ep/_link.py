"""What a buffer's calls share: the communicator, and the stream that orders them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpwire import Communicator, InvalidArgument, MoeExchange, PeerError
from warpwire.compat._devices import device_of, on_current_device
from warpwire.compat.deep_ep.utils.event import EventHandle, EventOverlap, is_capturing


def _connect(group: Any, mpi_comm: Any, timeout: float) -> Communicator:
    if isinstance(group, Communicator):
        return group.split(0)
    options = on_current_device() | {"timeout": timeout}
    # Ranks that load weights come minutes apart, so they first meet under the group's own timeout.
    if group is not None:
        dist.all_gather_object([None] * group.size(), None, group)
        return Communicator.from_torch(group, **options)
    if mpi_comm is not None:
        mpi_comm.Barrier()
        return Communicator.from_mpi(mpi_comm, **options)
    raise InvalidArgument("A buffer needs a torch process group as group, or an mpi4py communicator as comm.")


@contextmanager
def _on_stream(stream: torch.cuda.Stream, start: EventHandle | None) -> Iterator[None]:
    with torch.cuda.stream(stream):
        if start is not None:
            start.current_stream_wait()
        yield


@dataclass
class Call:
    """One call, in the order of the link's stream."""

    event: EventOverlap = field(default_factory=EventOverlap)
    tensors: list[Tensor] = field(default_factory=list)

    def shares(self, *things: object) -> None:
        """Names the tensors that both the caller's stream and the link's may touch, alone or in tuples."""
        for thing in things:
            if isinstance(thing, tuple | list):
                self.shares(*thing)
            elif isinstance(thing, Tensor):
                self.tensors.append(thing)


class Link:
    def __init__(self, group: Any, mpi_comm: Any, timeout: float) -> None:
        self.comm = _connect(group, mpi_comm, timeout)
        self.rank, self.size, self.nodes = self.comm.rank, self.comm.size, self.comm.nodes
        self.device = device_of(self.comm)
        self.stream = None if self.comm.backend == "cpu" else torch.cuda.Stream(self.device, priority=-1)
        self._latest: torch.cuda.Stream | None = None  # Of the last call in a capture.
        self._ranges = [torch.empty(0, dtype=torch.int32, device=self.device)]
        self.arange(self.size + 1)
        # This loads the kernels, so that the first real exchange can be made during a capture.
        MoeExchange(self.comm, num_experts=self.size, top_k=1, hidden=1, max_tokens=1).close()

    def capturing(self) -> bool:
        return self.stream is not None and torch.cuda.is_current_stream_capturing()

    def experts_per_rank(self, num_experts: int) -> int:
        if num_experts < 1 or num_experts % self.size:
            raise InvalidArgument(f"num_experts={num_experts} is not a positive multiple of the {self.size} ranks.")
        return num_experts // self.size

    def arange(self, count: int) -> Tensor:
        """int32, and not to be written. It spares a graph a kernel; shorter ones stay, as graphs may read them."""
        if count > len(self._ranges[-1]):
            if self.capturing():
                return torch.arange(count, dtype=torch.int32, device=self.device)
            # A copy from the host is complete for every stream.
            self._ranges.append(torch.arange(2 * count, dtype=torch.int32, device="cpu").to(self.device))
        return self._ranges[-1][:count]

    @contextmanager
    def call(self, asynchronous: bool, after: EventOverlap | EventHandle | None = None) -> Iterator[Call]:
        """Runs the block in the order of the link's stream, after the event or else after the caller's stream.

        A synchronous call stays on the caller's stream if it has no event, so that torch can reuse its tensors' memory
        as soon as they are dropped. It does so in any capture too, so that its graph is that of the native calls.
        """
        call, start = Call(), after.event if isinstance(after, EventOverlap) else after
        order = self._order_in_capture if self.capturing() else self._order_eagerly
        with nullcontext() if self.stream is None else order(self.stream, call, asynchronous, start):
            yield call
            call.event.event = EventHandle() if asynchronous else None

    @contextmanager
    def _order_eagerly(
        self, own: torch.cuda.Stream, call: Call, asynchronous: bool, start: EventHandle | None
    ) -> Iterator[None]:
        caller = torch.cuda.current_stream(self.device)
        if asynchronous or start is not None:
            if start is None:
                own.wait_stream(caller)
            with _on_stream(own, start):
                yield
            if not asynchronous:
                caller.wait_stream(own)
            for tensor in call.tensors:
                tensor.record_stream(own)
        else:
            caller.wait_stream(own)
            try:
                yield
            finally:
                own.wait_stream(caller)
        for tensor in call.tensors:
            tensor.record_stream(caller)

    @contextmanager
    def _order_in_capture(
        self, own: torch.cuda.Stream, call: Call, asynchronous: bool, start: EventHandle | None
    ) -> Iterator[None]:
        caller = torch.cuda.current_stream(self.device)
        stream = own if asynchronous else caller
        # Even with an event, so that the allocator cannot hand out what the caller's stream still reads.
        if stream != caller:
            stream.wait_stream(caller)
        # Two calls must not run at once, as each may take all SMs.
        latest, self._latest = self._latest, stream
        if latest is not None and latest not in (stream, caller) and is_capturing(latest):
            stream.wait_stream(latest)
        with _on_stream(stream, start):
            yield
        # record_stream would keep them from being reused until the capture ends.
        call.event.extra_tensors = call.tensors if asynchronous else None

    def close(self) -> None:
        """Peers may still need this rank for their last call."""
        if self.comm._core.is_open:
            with self.comm, suppress(PeerError):
                self.comm.barrier()
