"""Communicators and windows."""

import gc
import pickle

import numpy as np
import pytest

import warpwire as ww
from kinds import fetch, library_of, send
from support import mpirun, raises, ranks_that_say, torchrun


def as_tensor(view):
    import torch

    return torch.from_dlpack(view)


def write_to_neighbours(comm):
    with comm.allocate(4096) as window:
        mine = window.view(dtype="i32", shape=(-1, 4))
        assert (window.nbytes, mine.shape) == (4096, (256, 4))
        assert library_of(mine) == ("numpy" if comm.backend == "cpu" else "dlpack")
        assert not fetch(mine).any()
        comm.barrier()
        as_tensor(window.view((comm.rank + 1) % comm.size, np.int32)).fill_(comm.rank + 1)
        comm.barrier()
    window.close()
    with raises(ww.InvalidArgument, "window has been closed"):
        window.view()
    expected = (comm.rank - 1) % comm.size + 1
    comm.close()
    assert (fetch(mine) == expected).all()


def test_views_reach_peers_and_outlive_close(ranks):
    ranks(3, write_to_neighbours)


def register_part_of_a_window(comm):
    whole = as_tensor(comm.allocate(1 << 16).view())
    start = 0x2400 + 16 * comm.rank
    whole[start : start + 100] = comm.rank + 1
    window = comm.register(whole[start : start + 100])
    del whole
    gc.collect()
    comm.barrier()
    for peer in range(comm.size):
        np.testing.assert_array_equal(fetch(window.view(peer)), np.full(100, peer + 1, np.uint8))
    with raises(ww.InvalidArgument, "not in shareable memory", "allocate()"):
        comm.register(send(comm, "torch", np.zeros(64, np.uint8)))


def test_register_exposes_exactly_an_arrays_bytes(ranks):
    ranks(2, register_part_of_a_window)


def fail_together(comm):
    shape = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 2}
    calls = [
        (lambda bad: comm.allocate(-5 if bad else 64), "nbytes=-5"),
        (lambda bad: comm.split("red" if bad else 0), "color='red'"),
        (lambda bad: ww.MoeExchange(comm, **shape, dtype="f33" if bad else "f32"), "dtype='f33'"),
        (lambda bad: ww.MoeExchange(comm, **shape | {"hidden": 2**40 if bad else 8}), f"hidden={2**40}"),
    ]
    for call, phrase in calls:
        with raises(ww.InvalidArgument if comm.rank == 1 else ww.PeerError, phrase) as caught:
            call(comm.rank == 1)
        assert comm.rank == 1 or caught[0].ranks == [1]
    view = comm.allocate(8).view()
    with raises(ww.InvalidArgument if comm.rank == 1 else ww.PeerError, "is a list"):
        comm.register([1, 2] if comm.rank == 1 else view)
    with raises(ww.InvalidArgument, "nbytes=64 on rank 0", "nbytes=128 on rank 1"):
        comm.allocate(64 * (comm.rank + 1))
    with raises(ww.OutOfMemory, str(1 << 46)):
        comm.allocate(1 << 46)
    comm.barrier()


def test_one_ranks_bad_argument_fails_a_collective_call_everywhere_and_nothing_else(ranks):
    ranks(2, fail_together)


def test_split_orders_by_key_and_nodes_make_local_ranks():
    def describe(comm):
        with comm.split(comm.rank % 2, key=-comm.rank) as half:
            return comm.local_ranks, comm.backend, comm.device, half.rank, half.size

    assert ww.spawn(describe, 4, nodes=2, backend="cpu", threads=True) == [
        ([0, 1], "cpu", 0, 1, 2),
        ([0, 1], "cpu", 0, 1, 2),
        ([2, 3], "cpu", 0, 0, 2),
        ([2, 3], "cpu", 0, 0, 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({"rank": 7}, ["rank=7"]),
        ({"dtype": "i32", "shape": 26}, ["104 bytes", "has 100"]),
        ({"dtype": "i64"}, ["8-byte", "100 bytes"]),
        ({"shape": (-1, -1)}, ["[-1, -1]"]),
        ({"shape": (2, -3)}, ["shape=-3"]),
        ({"dtype": "f64"}, ["dtype='f64'"]),
    ],
)
def test_a_bad_view_gives_the_values(arguments, phrases):
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm, raises(ww.InvalidArgument, "view", *phrases):
        comm.allocate(100).view(**arguments)


@pytest.mark.parametrize(
    ("changes", "kind_of_error", "phrase"),
    [
        ({"unique_id": b"short"}, ww.InvalidArgument, "5 bytes"),
        ({"unique_id": bytes(128)}, ww.InvalidArgument, "not made by unique_id()"),
        ({"unique_id": "text"}, ww.InvalidArgument, "is a str"),
        ({"rank": 1.5}, ww.InvalidArgument, "rank=1.5"),
        ({"rank": 1}, ValueError, "rank=1"),
        ({"timeout": float("nan")}, ww.InvalidArgument, "timeout=nan"),
        ({"backend": "tpu"}, ww.InvalidArgument, "tpu"),
        ({"backend": "hip"}, ww.Unsupported, "HIP"),
        ({"size": 3, "timeout": 0.1}, ww.PeerError, "ranks 1"),
    ],
)
def test_a_bad_start_gives_the_values(changes, kind_of_error, phrase):
    with raises(kind_of_error, phrase):
        ww.Communicator(**{"unique_id": ww.unique_id(), "rank": 0, "size": 1, "backend": "cpu"} | changes)


def test_use_after_close_is_an_error():
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        window = comm.allocate(8)
    comm.close()
    for use in (comm.barrier, comm.check, comm.synchronize, window.view, lambda: comm.rank, lambda: comm.allocate(8)):
        with raises(ww.InvalidArgument, "has been closed"):
            use()


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(ww.PeerError("late", [2, 5])))
    assert (type(error), str(error), error.ranks) == (ww.PeerError, "late", [2, 5])


@pytest.mark.slow
def test_from_torch_takes_a_group_and_gives_up_on_a_missing_rank(scripts):
    script = scripts.write("""
        import torch.distributed as dist, warpwire as ww
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        pair, late = dist.new_group([1, 2]), dist.new_group([0, 2])
        with ww.Communicator.from_torch(backend="cpu") as comm:
            assert (comm.rank, comm.size) == (rank, 3)
        try:
            comm = ww.Communicator.from_torch(pair, backend="cpu")
            assert (comm.rank, comm.size) == (rank - 1, 2)
        except ww.InvalidArgument:
            assert rank == 0
        if rank == 2:
            try:
                ww.Communicator.from_torch(late, timeout=0.2)
            except ww.PeerError as error:
                print(f"rank {error.ranks[0]}: missed", flush=True)
        dist.barrier()
        if rank == 0:
            import torch
            dist.broadcast(torch.zeros(128, dtype=torch.uint8), 0, late)
        dist.barrier()
        dist.destroy_process_group()
    """)
    assert ranks_that_say("missed", torchrun(3, script)) == [0]


def test_from_mpi_takes_a_communicator(scripts):
    script = scripts.write("""
        from mpi4py import MPI
        import warpwire as ww
        backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
        with ww.Communicator.from_mpi(backwards, backend="cpu") as comm:
            assert (comm.rank, comm.size) == (2 - MPI.COMM_WORLD.rank, 3)
            comm.barrier()
            print(f"rank {comm.rank}: met")
    """)
    assert ranks_that_say("met", mpirun(3, script)) == [0, 1, 2]


def test_starting_with_no_launcher_or_group_says_what_to_do():
    with raises(ww.InvalidArgument, "warpwire run"):
        ww.Communicator.from_env()
    with raises(ww.InvalidArgument, "init_process_group"):
        ww.Communicator.from_torch()
    with raises(ww.InvalidArgument, "mpi4py"):
        ww.Communicator.from_mpi(None)
