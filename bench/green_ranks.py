"""Ranks of one process that share an NVIDIA GPU, each confined to SMs of its own by a green context.

A kernel that waits for a peer in every block can fill a shared card before the peer's first block is placed, and then
waits for ever. Disjoint SMs rule that out, and give every library the same share however it sizes its grids.

Whatever waits for a peer runs from a graph. So loading kernels and allocating, which can wait for a running kernel,
happen while the card is idle.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import TypeVar

import torch

import warpwire as ww

T = TypeVar("T")

# From cuda.h.
Resource = ctypes.c_uint64 * 18
RESOURCE_SM = IGNORE_SM_COSCHEDULING = GREEN_DEFAULT_STREAM = STREAM_NON_BLOCKING = 1
CAPTURE_RELAXED = 2

SOURCE = """
WW_KERNEL void stamp(ww::DeviceComm comm, bool gated, std::int64_t* time_ns) {
  const ww::Block block;
  if (gated) comm.barrier(block);
  if (block.rank() == 0) *time_ns = static_cast<std::int64_t>(ww::now_ns());
}

WW_KERNEL void mark_sm(int* used) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  used[sm] = 1;
  // Otherwise a few SMs could take all the blocks.
  const std::uint64_t start_ns = ww::now_ns();
  while (ww::now_ns() - start_ns < 20000) {}
}
"""


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUresult {status}.")


def green_streams(count: int, sms: int) -> list[c_void_p]:
    whole, parts, made = Resource(), (Resource * count)(), c_uint(count)
    driver("cuDeviceGetDevResource", 0, whole, RESOURCE_SM)
    driver("cuDevSmResourceSplitByCount", parts, byref(made), whole, Resource(), IGNORE_SM_COSCHEDULING, sms)
    if made.value < count:
        raise RuntimeError(f"This GPU has {made.value} groups of {sms} SMs, but there are {count} ranks.")
    streams = [c_void_p() for _ in parts]
    for part, stream in zip(parts, streams, strict=True):
        description, context = c_void_p(), c_void_p()
        driver("cuDevResourceGenerateDesc", byref(description), part, 1)
        driver("cuGreenCtxCreate", byref(context), description, 0, GREEN_DEFAULT_STREAM)
        driver("cuGreenCtxStreamCreate", byref(stream), context, STREAM_NON_BLOCKING, 0)
    return streams


class Graph:
    """What `queue` launches on torch's current stream. Its kernels keep to the SMs of `stream`."""

    def __init__(self, stream: c_void_p, queue: Callable[[], None]) -> None:
        recorded, self._executable, self._stream = c_void_p(), c_void_p(), stream
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            driver("cuStreamBeginCapture_v2", stream, CAPTURE_RELAXED)
            try:
                queue()
            finally:
                driver("cuStreamEndCapture", stream, byref(recorded))
        driver("cuGraphInstantiateWithFlags", byref(self._executable), recorded, c_ulonglong(0))
        weakref.finalize(self, driver, "cuGraphExecDestroy", self._executable)
        driver("cuGraphDestroy", recorded)
        driver("cuGraphUpload", self._executable, stream)
        driver("cuStreamSynchronize", stream)

    def run(self, times: int = 1) -> None:
        for _ in range(times):
            driver("cuGraphLaunch", self._executable, self._stream)
        driver("cuStreamSynchronize", self._stream)


class GreenRanks:
    """On GPU 0. Make it before anything else uses CUDA."""

    def __init__(self, size: int, sms: int) -> None:
        # Streams that share a connection wait for each other.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        self.size, self.sms, self.device = size, sms, torch.device("cuda", 0)
        self._stamps = torch.zeros(size, 2, dtype=torch.int64, device=self.device)
        self._streams = green_streams(size, sms)
        context = c_void_p()
        driver("cuCtxGetCurrent", byref(context))
        self._threads = ThreadPoolExecutor(size, initializer=driver, initargs=("cuCtxSetCurrent", context))
        meeting = ww.unique_id(interface="lo")
        self.comms = self.together(
            lambda rank: ww.Communicator(meeting, rank, size, backend="cuda", device=0, timeout=10)
        )
        self._stamp = [ww.Kernel(comm, SOURCE, "stamp") for comm in self.comms]
        self._require_own_sms()

    def together(self, call: Callable[[int], T]) -> list[T]:
        """Calls it for all ranks at once."""
        return list(self._threads.map(call, range(self.size)))

    def timer(self, queue: Callable[[int], None], calls: int) -> Callable[[], float]:
        """Captures, for each rank, a gate and so many of `queue(rank)`.

        What it returns replays them, and gives the microseconds for one, from the first gate to the last rank's end.
        """

        def capture(rank: int) -> Graph:
            def queue_all() -> None:
                self._stamp[rank](self.comms[rank], True, self._stamps[rank, :1])
                for _ in range(calls):
                    queue(rank)
                self._stamp[rank](self.comms[rank], False, self._stamps[rank, 1:])

            return Graph(self._streams[rank], queue_all)

        def replay() -> float:
            # Twice, since a GPU starts on a long graph before all of it has been handed over, and then has to wait.
            self._run(graphs, times=2)
            starts, ends = self._stamps.cpu().T
            return int(ends.max() - starts.min()) / 1e3 / calls

        graphs = [capture(rank) for rank in range(self.size)]
        return replay

    def _run(self, graphs: list[Graph], times: int = 1) -> None:
        torch.cuda.synchronize()
        self.together(lambda rank: graphs[rank].run(times))
        for comm in self.comms:
            comm.check()

    def _require_own_sms(self) -> None:
        used = torch.zeros(self.size, 1024, dtype=torch.int32, device=self.device)

        def capture(rank: int) -> Graph:
            mark = ww.Kernel(self.comms[rank], SOURCE, "mark_sm")
            return Graph(self._streams[rank], lambda: mark(used[rank], blocks=1024, warps=32))

        self._run([capture(rank) for rank in range(self.size)])
        counts, shared = used.cpu().sum(1).tolist(), int((used.cpu().sum(0) > 1).sum())
        if shared or set(counts) != {self.sms}:
            raise RuntimeError(f"The ranks ran on {counts} SMs and shared {shared}, but each must have {self.sms}.")


@contextmanager
def green_ranks(size: int, sms: int) -> Iterator[GreenRanks]:
    ranks = GreenRanks(size, sms)
    try:
        yield ranks
    finally:
        ranks.together(lambda rank: ranks.comms[rank].close())
