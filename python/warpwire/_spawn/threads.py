"""Ranks as threads of this process."""

import queue
import threading
import time
from contextlib import ExitStack
from typing import Any

from warpwire._communicator import Communicator
from warpwire._spawn.job import GRACE_SECONDS, Failure, Job, Success, gather


def run_threads(job: Job) -> list[Any]:
    outcomes: queue.SimpleQueue[Success | Failure] = queue.SimpleQueue()
    communicators: list[Communicator] = []
    ended = threading.Event()

    def run_rank(rank: int) -> None:
        with ExitStack() as stack:
            try:
                comm = stack.enter_context(job.connect(rank))
                communicators.append(comm)
                for library in comm._libraries.with_streams():
                    stack.enter_context(library.using(comm._core.stream))
                if not ended.is_set():
                    outcomes.put(Success(rank, job.run(comm)))
            except BaseException as error:
                outcomes.put(Failure.of(rank, error))

    def next_outcome(seconds: float | None) -> Success | Failure | None:
        deadline = None if seconds is None else time.monotonic() + seconds
        # Python handles a signal that another thread took only when this one wakes.
        while True:
            try:
                return outcomes.get(timeout=0.05)
            except queue.Empty:
                if deadline is not None and time.monotonic() >= deadline:
                    return None

    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"warpwire rank {rank}", daemon=True)
        for rank in range(job.size)
    ]
    try:
        for thread in threads:
            thread.start()
        results = gather(job.size, next_outcome)
    except BaseException:
        # A thread cannot be killed. One that is busy elsewhere fails at its next call of the library.
        ended.set()
        for comm in communicators:
            comm.close()
        deadline = time.monotonic() + GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0.0, deadline - time.monotonic()))
        raise
    for thread in threads:
        thread.join()
    return results
