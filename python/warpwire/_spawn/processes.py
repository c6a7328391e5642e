"""Ranks as new processes. `rank_process` is their side."""

import multiprocessing.spawn
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from warpwire._errors import InvalidArgument
from warpwire._spawn import rank_process
from warpwire._spawn.job import GRACE_SECONDS, Failure, Job, Success, gather

# Imports can take minutes on a shared file system, so they get this on top of the job's timeout.
_START_SECONDS = 600.0
# Time to run exit handlers after the result has been sent.
_EXIT_SECONDS = 30.0
# The parent's path comes first, so that the child finds the same warpwire.
_START = "import sys; sys.path[:] = sys.argv[2:]; from warpwire._spawn.rank_process import main; main(int(sys.argv[1]))"


class _Child:
    def __init__(self, rank: int, environment: dict[str, str]) -> None:
        self.rank = rank
        self.connection, theirs = Pipe()
        with theirs:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
            )

    def send(self, message: bytes) -> None:
        # A child that has died is found out when it is read from.
        with suppress(ConnectionError):
            self.connection.send_bytes(message)

    def receive(self) -> Success | Failure:
        try:
            message = self.connection.recv_bytes() if self.connection.poll() else None
        except (EOFError, OSError):
            message = None
        return self._death() if message is None else rank_process.decode(self.rank, message)

    def _death(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        status = self.process.returncode
        if status is not None and status < 0:
            return Failure(self.rank, f"was killed by signal {-status} ({signal.strsignal(-status)}).")
        return Failure(self.rank, f"exited with status {status} before it had a result.")


class _Round:
    """Takes one message from each child."""

    def __init__(self, children: list[_Child], limit_seconds: float | None = None) -> None:
        self._waiting = list(children)
        self._limit_seconds = limit_seconds
        self._start = time.monotonic()

    def next_outcome(self, seconds: float | None) -> Success | Failure | None:
        called = time.monotonic()
        while True:
            # A child's own children may hold its connection open after its death.
            ready = wait([child.connection for child in self._waiting], 0.1)
            for child in self._waiting:
                if child.connection in ready or child.process.poll() is not None:
                    self._waiting.remove(child)
                    return child.receive()
            if seconds is not None and time.monotonic() - called >= seconds:
                return None
            if self._limit_seconds is not None and time.monotonic() - self._start > self._limit_seconds:
                return Failure(self._waiting[0].rank, f"did not start within {self._limit_seconds} s.")


def _main_module_and_paths() -> dict[str, Any]:
    # Asking for them also fixes the start method, which is the caller's to choose.
    method = multiprocessing.get_start_method(allow_none=True)
    setting = multiprocessing.spawn.get_preparation_data("warpwire rank")
    multiprocessing.set_start_method(method, force=True)
    del setting["start_method"]
    return setting | {"authkey": bytes(setting["authkey"])}


def run_processes(job: Job) -> list[Any]:
    if rank_process.is_loading:
        raise InvalidArgument(
            "spawn: each rank imports the main module, which called spawn again. Put the call under `if __name__ == "
            '"__main__":`.'
        )
    try:
        work = pickle.dumps(job)
    except Exception as error:
        raise InvalidArgument(
            f"spawn: fn and args cannot be sent to another process: {error}. Define fn at the top of a module and pass "
            "plain data, or pass threads=True."
        ) from error
    setting = _main_module_and_paths()
    # Otherwise each rank's NumPy and torch would start a thread for every core.
    environment = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // job.size)), **os.environ}

    children: list[_Child] = []
    patience = GRACE_SECONDS
    try:
        children.extend(_Child(rank, environment) for rank in range(job.size))
        for child in children:
            child.send(pickle.dumps((child.rank, os.getpid(), setting)))
        for child in children:
            child.send(work)
        # The ranks meet only when all have loaded the job, so that imports do not count against its timeout.
        gather(job.size, _Round(children, job.timeout + _START_SECONDS).next_outcome)
        for child in children:
            child.send(b"")
        results = gather(job.size, _Round(children).next_outcome)
        patience = _EXIT_SECONDS
        return results
    finally:
        _end(children, patience)


def _end(children: list[_Child], patience: float) -> None:
    """A child that is still at work stops its kernels and exits when its connection closes."""
    deadline = time.monotonic() + patience
    try:
        for child in children:
            child.connection.close()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0.0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
            child.process.wait()
