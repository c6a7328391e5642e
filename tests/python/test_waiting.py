"""Calls that wait can be ended, and nothing else waits for a peer."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import warpwire as ww
from kinds import send
from support import raises

SHAPE = {"num_experts": 2, "top_k": 1, "hidden": 8192, "max_tokens": 256, "dtype": "f32"}
LONG = 100.0
SOON = 20.0


@contextmanager
def signalled(handler):
    """The signal comes from another Python thread, which can run only if the waiting call has released the GIL."""
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    start = time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < SOON


def ctrl_c():
    return signalled(signal.default_int_handler)


def batch(comm, tokens=1):
    kind = "numpy" if comm.backend == "cpu" else "torch"
    return send(comm, kind, np.ones((tokens, 8192), np.float32)), send(comm, kind, np.zeros((tokens, 1), np.int32))


def wait_for_error(comm):
    deadline = time.monotonic() + SOON
    while time.monotonic() < deadline:
        comm.check()
        time.sleep(0.01)


def interrupt_rank_0(comm, call):
    if comm.rank == 1:
        with raises(ww.PeerError, "Rank 0 was interrupted") as caught:
            wait_for_error(comm)
        assert caught[0].ranks == [0]
        return
    with raises(KeyboardInterrupt), ctrl_c():
        call()
        comm.synchronize()
    with raises(ww.Error, "interrupted"):
        comm.check()


def interrupt(comm, call):
    moe = ww.MoeExchange(comm, **SHAPE)
    few, many = batch(comm), batch(comm, 256)
    got = moe.dispatch(*few)
    comm.barrier()
    calls = {
        "barrier": comm.barrier,
        "allocate": lambda: comm.allocate(64),
        "dispatch": lambda: moe.dispatch(*few),
        "large dispatch": lambda: moe.dispatch(*many),
        "combine": lambda: moe.combine(got.output, got),
    }
    interrupt_rank_0(comm, calls[call])


@pytest.mark.parametrize("call", ["barrier", "allocate", "dispatch", "large dispatch", "combine"])
def test_ctrl_c_ends_a_call_and_tells_the_peers(ranks, call):
    start = time.monotonic()
    ranks(2, interrupt, call, timeout=LONG)
    assert time.monotonic() - start < LONG / 2


def interrupt_layer(comm):
    import torch

    from warpwire.torch import ExpertParallel

    layer = ExpertParallel(ww.MoeExchange(comm, **SHAPE), [torch.nn.Identity()]).eval()
    x = torch.ones(1, 8192, device=comm.backend)
    inputs = x, x.new_zeros((1, 1), dtype=torch.int32), x.new_ones((1, 1))
    assert torch.equal(layer(*inputs), x)
    comm.barrier()
    interrupt_rank_0(comm, lambda: layer(*inputs))


def test_ctrl_c_ends_a_layer_that_waits_for_its_counts(ranks):
    ranks(2, interrupt_layer, timeout=LONG)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_rendezvous(rank):
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), ctrl_c():
        ww.Communicator(ww.unique_id(), rank, 2, backend="cpu", timeout=LONG)
    assert time.monotonic() - start < SOON


def test_ctrl_c_ends_thread_ranks():
    def wait(comm):
        comm.barrier() if comm.rank == 0 else wait_for_error(comm)

    with pytest.raises(KeyboardInterrupt), ctrl_c():
        ww.spawn(wait, 2, backend="cpu", threads=True, timeout=LONG)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("warpwire")]


@pytest.fixture
def pair():
    """Two ranks of this process, each with an exchange."""

    def start(rank):
        comm = ww.Communicator(unique_id, rank, 2, backend="cpu", timeout=LONG)
        return comm, ww.MoeExchange(comm, **SHAPE)

    unique_id = ww.unique_id()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, range(2)))


def test_a_handler_that_does_not_raise_ends_nothing(pair):
    (comm, moe), (_, theirs) = pair
    with signalled(lambda *_: theirs_late.start()):
        theirs_late = threading.Thread(target=theirs.dispatch, args=batch(comm))
        assert moe.dispatch(*batch(comm)).count == 2
    theirs_late.join()


def test_a_handler_may_close_what_is_waiting(pair):
    (comm, moe), _ = pair
    with signalled(lambda *_: (moe.close(), comm.close())), raises(ww.Error, "interrupted"):
        moe.dispatch(*batch(comm))


def test_a_second_thread_is_refused_but_may_check_and_close(pair):
    (comm, _), (other, _) = pair
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(comm.barrier)
        with raises(ww.InvalidArgument, "in another call"):
            time.sleep(0.5)
            comm.synchronize()
        comm.check()
        comm.close()
        with raises(ww.Error, "interrupted"):
            waiting.result(SOON)
    with raises(ww.PeerError):
        wait_for_error(other)


def test_dropping_everything_waits_for_no_peer_and_leaks_nothing():
    def cycle(comm):
        half = comm.split(0)
        got = ww.MoeExchange(half, **SHAPE).dispatch(*batch(comm))
        held = got.tokens, got.routing(), half.allocate(64).view()
        comm.barrier()
        if comm.rank == 0:
            del half, got, held
        # Rank 1 still has its own, so rank 0 cannot have waited for it.
        comm.barrier()

    def usage():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:")

    gc.collect()
    gc.disable()
    try:
        before = usage()
        for _ in range(10):
            ww.spawn(cycle, 2, backend="cpu", threads=True, timeout=SOON)
        assert usage() == before
    finally:
        gc.enable()


def test_exit_with_nothing_closed_and_a_call_waiting_is_quick_and_silent(scripts, backend):
    output = scripts.run(
        """
        import sys, threading, time, warpwire as ww
        unique_id, made = ww.unique_id(), {}
        def start(rank):
            comm = ww.Communicator(unique_id, rank, 2, backend=sys.argv[1], timeout=100)
            moe = ww.MoeExchange(comm, num_experts=2, top_k=1, hidden=4, max_tokens=1, dtype="f32")
            made[rank] = comm, moe, comm.allocate(64)
            if rank == 1:
                window = made[1][2]
                moe.dispatch(window.view(dtype="f32", shape=(1, 4)), window.view(dtype="i32", shape=(1, 1)))
                comm.synchronize()
        threading.Thread(target=start, args=(1,), daemon=True).start()
        start(0)
        time.sleep(0.3)
        """,
        backend,
        timeout=SOON,
    )
    assert output == ""


def close_with_a_child(comm):
    if comm.rank == 0:
        with raises(ww.PeerError, "rank 1 closed or died"):
            comm.barrier()
        return
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(LONG,))
    child.start()
    comm.close()
    time.sleep(2)
    child.kill()
    child.join()


def test_a_forked_child_does_not_hide_that_its_parent_has_closed():
    ww.spawn(close_with_a_child, 2, backend="cpu", timeout=1)


def test_a_forked_child_cannot_disturb_the_parent(scripts):
    output = scripts.run("""
        import os, sys, warnings, warpwire as ww
        warnings.simplefilter("ignore", DeprecationWarning)
        def fork(comm):
            if comm.rank == 0 and os.fork() == 0:
                try:
                    comm.barrier()
                except ww.InvalidArgument as error:
                    print(error, flush=True)
                comm.close()
                os._exit(0)
            if comm.rank == 0:
                assert os.wait()[1] == 0
            comm.barrier()
        if __name__ == "__main__":
            ww.spawn(fork, 2, backend="cpu", timeout=20)
    """)
    assert "forked from" in output
