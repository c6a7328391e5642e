import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import warpwire as ww
from kinds import send
from support import raises, run

both_ways = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def children():
    return {pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()}


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    processes = children()
    yield
    assert children() <= processes
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("warpwire")]


def describe(comm, greeting):
    comm.barrier()
    return greeting, comm.rank, comm.size, comm.local_ranks, np.full(100_000, comm.rank)


@both_ways
def test_results_come_in_rank_order(threads):
    results = ww.spawn(describe, 4, args=("hi",), nodes=2, backend="cpu", threads=threads)
    for rank, (*values, array) in enumerate(results):
        assert values == ["hi", rank, 4, [0, 1] if rank < 2 else [2, 3]]
        assert (array == rank).all()


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def go_wrong(comm, how):
    if comm.rank == 2:
        if how == "raise":
            raise KeyError("no such expert")
        if how == "awkward":
            raise Awkward("this", "that")
        if how == "refuse":
            comm.allocate("much")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            os._exit(3)
        if how == "result":
            return threading.Lock()
        return None
    if how != "result":
        comm.allocate(64)
    return None


@both_ways
def test_a_failing_ranks_traceback_reaches_the_caller(threads):
    with raises(ww.PeerError, "rank 2 raised KeyError", "in go_wrong", 'raise KeyError("no such expert")') as caught:
        ww.spawn(go_wrong, 3, args=("raise",), backend="cpu", threads=threads)
    assert caught[0].ranks == [2]
    assert isinstance(caught[0].__cause__, KeyError)


@both_ways
def test_the_librarys_own_errors_keep_their_class(threads):
    with raises(ww.InvalidArgument, "rank 2 raised", "nbytes='much'", "in go_wrong"):
        ww.spawn(go_wrong, 3, args=("refuse",), backend="cpu", threads=threads)


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("kill", "rank 2 was killed by signal 9"),
        ("exit", "rank 2 exited with status 3"),
        ("awkward", "Awkward: this and that"),
        ("result", "cannot pickle"),
        ("leave", "rank 2 closed or died"),
    ],
)
def test_the_rank_at_fault_is_named(how, phrase):
    with raises(ww.PeerError, phrase) as caught:
        ww.spawn(go_wrong, 3, args=(how,), backend="cpu")
    assert caught[0].ranks == [2]


def test_an_error_that_a_rank_has_caught_is_not_raised_again():
    def catch(comm):
        moe = ww.MoeExchange(comm, num_experts=3, top_k=1, hidden=1, max_tokens=1, dtype="f32")
        if comm.rank == 2:
            time.sleep(0.3)
            return "idle"
        try:
            moe.dispatch(np.ones((1 + comm.rank, 1), np.float32), np.zeros((1 + comm.rank, 1), np.int32))
        except ww.Error as error:
            return type(error).__name__

    assert ww.spawn(catch, 3, backend="cpu", threads=True) == ["PeerError", "InvalidArgument", "idle"]


@pytest.mark.gpu
def test_an_error_that_no_rank_has_seen_is_raised(backend):
    def send_a_bad_id(comm):
        moe = ww.MoeExchange(comm, num_experts=3, top_k=1, hidden=1, max_tokens=1, dtype="f32")
        x, ids = send(comm, "torch", np.ones((1, 1), np.float32)), send(comm, "torch", np.array([[77]]))
        moe.dispatch(x, ids)

    with raises(ww.InvalidArgument, "rank 0 raised", "77"):
        ww.spawn(send_a_bad_id, 1, backend=backend, threads=True)


def sleep_or_raise(comm):
    comm.barrier()
    if comm.rank == 0:
        raise RuntimeError("early")
    time.sleep(600)


def test_ranks_that_are_busy_elsewhere_are_ended():
    start = time.monotonic()
    with raises(ww.PeerError, "early"):
        ww.spawn(sleep_or_raise, 2, backend="cpu")
    assert time.monotonic() - start < 30


def test_bad_arguments_start_nothing():
    for changes, phrase in [
        ({"ranks": 0}, "ranks=0"),
        ({"ranks": 10**6}, "ranks=1000000"),
        ({"nodes": 3}, "3 nodes"),
        ({"timeout": -1}, "timeout=-1"),
        ({"args": "ab"}, "args is a str"),
        ({"fn": lambda comm: 0}, "threads=True"),
    ]:
        with raises(ww.InvalidArgument, phrase):
            ww.spawn(**{"fn": describe, "ranks": 2} | changes)


def test_slow_imports_do_not_count_against_the_timeout(scripts):
    output = scripts.run("""
        import multiprocessing, os, time, warpwire as ww
        def name(comm):
            return comm.rank
        if __name__ == "__main__":
            print(ww.spawn(name, 2, backend="cpu", timeout=1))
            multiprocessing.set_start_method("spawn")
        else:
            try:
                os.mkdir(__file__ + ".first")
                time.sleep(2)
            except FileExistsError:
                pass
    """)
    assert output == "[0, 1]\n"


def test_a_program_that_processes_cannot_import_is_told_why(scripts):
    unguarded = "import warpwire as ww\ndef f(comm): pass\nww.spawn(f, 2, backend='cpu')"
    assert 'if __name__ == "__main__"' in scripts.run(unguarded, status=1)
    assert "threads=True" in run(sys.executable, "-c", unguarded, status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_parent(scripts, number):
    script = scripts.write("""
        import ctypes, os, signal, warpwire as ww
        def wait(comm):
            os.write(1, b"%d\\n" % os.getpid())
            # The second holds the GIL.
            comm.barrier() if comm.rank == 0 else ctypes.PyDLL(None).sleep(100)
        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            ww.spawn(wait, 2, backend="cpu")
    """)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
        assert parent.wait(20) == -number
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
