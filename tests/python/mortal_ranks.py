"""Ranks in processes that a test may kill or stop, and that it tells what to do one call at a time."""

import multiprocessing
import os
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

import warpwire as ww
from kinds import fetch, send

EXPERTS_PER_RANK, TOP_K, HIDDEN = 2, 3, 256
BATCH_SIZES = (16, 3)
PATIENCE = 60


@dataclass
class Failure:
    """A PeerError, and when it was caught, by the clock that the processes of a host share."""

    ranks: list[int]
    message: str
    at: float


class Rank:
    """Lives in the process. On a GPU every round is the replay of a graph that was captured once."""

    def __init__(self, backend, pipe):
        self.backend, self.pipe = backend, pipe
        if backend != "cpu":
            import torch

            torch.zeros(1, device=backend)

    def unique_id(self):
        return ww.unique_id()

    def join(self, unique_id, rank, size, options):
        self.comm = ww.Communicator(unique_id, rank, size, backend=self.backend, **options)
        self._make_exchange()
        self._capture()
        self.comm.barrier()

    def replace(self, unique_id, rank, size, options):
        self.comm = ww.Communicator.replace(unique_id, rank, size, backend=self.backend, **options)
        self._make_exchange()
        lost = self.comm.recover()
        self._capture()
        return lost

    def admit(self, unique_id, rank):
        return self.comm.admit(unique_id, rank)

    def recover(self):
        return self.comm.recover()

    def exclude(self, rank, excluded=True):
        self.comm.exclude(rank, excluded)

    def close(self):
        self.comm.close()

    def allocate(self):
        self.window = self.comm.allocate(8)

    def send_signal(self, peer):
        self.comm.put(self.window, peer, self.window.view(), signal=0)
        self.comm.synchronize()

    def await_signal(self, source):
        self.comm.wait_signal(source, 0, 1)
        self.comm.synchronize()

    def rounds(self, count, active):
        """Checks each against what the ranks in `active` should make of it, and returns when the first had ended."""
        assert self.comm.active_ranks == active
        ends = [self._round(BATCH_SIZES[number % 2], active) for number in range(count)]
        return ends[0]

    def rounds_until_failure(self):
        self.rounds(2, self.comm.active_ranks)
        self.pipe.send("running")
        while True:
            self.rounds(2, self.comm.active_ranks)

    def announced_rounds(self):
        """Two, since a GPU may finish the round that a process had queued when it was killed."""
        self._round(BATCH_SIZES[0], self.comm.active_ranks, announce=True)
        self._round(BATCH_SIZES[1], self.comm.active_ranks)

    def ride_out(self, active):
        """Goes from an error to the next good round by itself, as a server would."""
        try:
            self.rounds_until_failure()
        except ww.PeerError as error:
            failure = Failure(error.ranks, str(error), time.monotonic())
        return failure, self.comm.recover(), self.rounds(4, active)

    def _make_exchange(self):
        self.experts = EXPERTS_PER_RANK * self.comm.size
        self.moe = ww.MoeExchange(
            self.comm, num_experts=self.experts, top_k=TOP_K, hidden=HIDDEN, max_tokens=max(BATCH_SIZES), dtype="f32"
        )
        self.random = np.random.default_rng(self.comm.rank)

    def _capture(self):
        if self.backend == "cpu":
            return
        import torch

        self.graphs = {}
        for tokens in BATCH_SIZES:
            x, ids = (send(self.comm, "torch", array) for array in self._batch(tokens))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = self.moe.dispatch(x, ids)
                torch.mul(got.tokens, self.comm.rank + 1, out=got.output)
                out = self.moe.combine(got.output, got)
            self.graphs[tokens] = graph, x, ids, out

    def _batch(self, tokens):
        # Whole numbers, whose sums are exact in any order.
        x = self.random.integers(1, 1 << 16, (tokens, HIDDEN)).astype(np.float32)
        return x, self.random.integers(-1, self.experts, (tokens, TOP_K), np.int32)

    def _round(self, tokens, active, announce=False):
        x, ids = self._batch(tokens)
        out = (self._run if self.backend == "cpu" else self._replay)(x, ids, announce)
        self.comm.synchronize()
        factors = [sum(rank + 1 for rank in active if rank in slots // EXPERTS_PER_RANK) for slots in ids]
        np.testing.assert_array_equal(fetch(out), x * np.array(factors, np.float32)[:, None])
        return time.monotonic()

    def _run(self, x, ids, announce):
        if announce:
            self.pipe.send("dispatching")
        got = self.moe.dispatch(x, ids)
        used = int(got.count)
        got.output[:used] = got.tokens[:used] * (self.comm.rank + 1)
        return self.moe.combine(got.output, got, out=np.full_like(x, np.nan))

    def _replay(self, x, ids, announce):
        graph, graph_x, graph_ids, out = self.graphs[len(x)]
        graph_x.copy_(send(self.comm, "torch", x))
        graph_ids.copy_(send(self.comm, "torch", ids))
        out.fill_(float("nan"))
        graph.replay()
        if announce:
            self.pipe.send("dispatching")
        return out


def _serve(backend, pipe):
    rank = Rank(backend, pipe)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(rank, method)(*arguments))
        except ww.PeerError as error:
            pipe.send(Failure(error.ranks, str(error), time.monotonic()))
        except Exception:
            pipe.send(AssertionError(traceback.format_exc()))


class Process:
    """The test's end of a `Rank`."""

    def __init__(self, context, backend):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(backend, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, method, *arguments):
        self.pipe.send((method, arguments))
        return self

    def is_busy(self):
        return not self.pipe.poll()

    def outcome(self):
        assert self.pipe.poll(PATIENCE), f"process {self.process.pid} has said nothing for {PATIENCE} s"
        if isinstance(answer := self.pipe.recv(), AssertionError):
            raise answer
        return answer

    def result(self):
        answer = self.outcome()
        assert not isinstance(answer, Failure), answer
        return answer

    def failure(self):
        answer = self.outcome()
        assert isinstance(answer, Failure), f"{answer!r} came in place of a PeerError"
        return answer

    def signal(self, number):
        sent = time.monotonic()
        os.kill(self.process.pid, number)
        return sent

    def end(self):
        self.process.kill()
        self.process.join()


class Job(ExitStack):
    """`size` ranks with an exchange, and `spares` processes that have started but not joined."""

    def __init__(self, backend, size, *, timeout, nodes=1, spares=0):
        super().__init__()
        self.backend, self.size, self.spare_count = backend, size, spares
        labels = [None if nodes == 1 else f"node{rank * nodes // size}" for rank in range(size)]
        self.options = [{"timeout": timeout, "node": label} for label in labels]

    def __enter__(self):
        context = multiprocessing.get_context("forkserver" if self.backend == "cpu" else "spawn")
        if self.backend == "cpu":
            context.set_forkserver_preload(["ml_dtypes", "numpy.random", "numpy.testing", "pytest", "warpwire"])
        with ExitStack() as stack:
            processes = []
            for _ in range(self.size + self.spare_count):
                processes.append(Process(context, self.backend))
                stack.callback(processes[-1].end)
            self.ranks, self.spares = processes[: self.size], processes[self.size :]
            # Once each has answered, none spends the others' timeout on starting.
            unique_id, *_ = results([process.start("unique_id") for process in processes])
            for rank, process in enumerate(self.ranks):
                process.start("join", unique_id, rank, self.size, self.options[rank])
            results(self.ranks)
            self.push(stack.pop_all())
        return self

    def without(self, *ranks):
        return [rank for rank in range(self.size) if rank not in ranks]

    def start(self, ranks, method, *arguments):
        return [self.ranks[rank].start(method, *arguments) for rank in ranks]

    def call(self, ranks, method, *arguments):
        return results(self.start(ranks, method, *arguments))

    def replace(self, rank, survivors):
        newcomer = self.ranks[rank] = self.spares.pop()
        unique_id = newcomer.start("unique_id").result()
        newcomer.start("replace", unique_id, rank, self.size, self.options[rank])
        return results([newcomer, *self.start(survivors, "admit", unique_id, rank)])


def results(processes):
    return [process.result() for process in processes]
