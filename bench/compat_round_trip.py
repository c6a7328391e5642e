"""A dispatch and a combine through a drop-in module, beside the native calls with the same layout.

The experts' results lie in a tensor of their own, as an engine's do. On a GPU each rank replays a graph of 50 round
trips and times the second of two replays in a row; on the CPU the calls are eager. A figure is the median of 11 such
times on the slowest rank, and the two sides take turns. Every element is checked before and after.
"""

import argparse
import gc
import itertools
import json
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import warpwire as ww
from compat_cases import CASES, Batch, Trip
from warpwire.compat import mori

CALLS, REPLAYS = 50, 11


class Figure(NamedTuple):
    case: str
    tokens: int
    module_us: float
    native_us: float

    def __str__(self) -> str:
        times = f"module {self.module_us:8.1f} us, native {self.native_us:8.1f} us"
        return f"{self.case:<22}{self.tokens:>5} tokens: {times}, {self.module_us / self.native_us - 1:+.0%}"


def prepare(trip: Trip, batch: Batch, calls: int) -> tuple[Callable[[], None], Callable[[], None]]:
    """What makes the round trips, and what checks the last one's result. The experts return their rows."""
    rows, scales, state = trip.dispatch()
    y = (rows.bfloat16().unflatten(-1, (-1, 128)) * scales.bfloat16()[..., None]).flatten(-2).contiguous()
    # `check` holds y, which the graph reads.
    kept = {"y": y, "out": trip.combine(y, state)}

    def run() -> None:
        for _ in range(calls):
            kept["out"] = trip.combine(y, trip.dispatch()[2])

    def check() -> None:
        assert torch.equal(kept["out"], (batch.x.float() * trip.factors[:, None]).bfloat16())
        kept["out"].zero_()

    check()
    if not y.is_cuda:
        return run, check
    gc.collect()  # What earlier cases have left must not be freed during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay, check


def seconds(comm: ww.Communicator, run: Callable[[], None]) -> float:
    comm.barrier()
    run()
    if comm.backend == "cpu":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


@torch.inference_mode()
def measure(comm: ww.Communicator, options: argparse.Namespace, case: str, tokens: int) -> Figure:
    """The same on every rank."""
    batch = Batch(comm, tokens, options.hidden, options.experts, options.top_k)
    calls = 1 if comm.backend == "cpu" else CALLS
    trips = CASES[case](comm, batch)
    sides = [prepare(trip, batch, calls) for trip in trips]
    turns = [[seconds(comm, run) * 1e6 / calls for run, _ in sides] for _ in range(REPLAYS)]
    for _, check in sides:
        check()
    slowest = comm.all_gather(torch.tensor([turns], device=batch.x.device)).amax(0)
    comm.barrier()
    return Figure(case, tokens, *slowest.cpu().median(0).values.tolist())


def measure_all(comm: ww.Communicator, options: argparse.Namespace) -> list[Figure]:
    if comm.backend != "cpu":
        torch.cuda.set_device(comm.device)
    figures = []
    gc.freeze()  # Each capture is after a collection, which would otherwise visit all that torch has imported.
    try:
        for case, tokens in itertools.product(options.cases, options.tokens):
            figures.append(measure(comm, options, case, tokens))
            if comm.rank == 0 and not options.json:
                print(figures[-1], flush=True)
    finally:
        gc.unfreeze()
        mori.shmem.shmem_finalize()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--hidden", type=int, default=7168, help="a multiple of 128")
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds that a rank waits for a peer")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    of_ranks = ww.spawn(measure_all, options.ranks, args=(options,), backend=options.backend, timeout=options.timeout)
    if options.json:
        print(json.dumps([figure._asdict() for figure in of_ranks[0]]))


if __name__ == "__main__":
    main()
