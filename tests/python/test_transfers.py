"""put, get and wait_signal."""

import numpy as np
import pytest

import warpwire as ww
from kinds import fetch
from support import raises


def pass_round_a_ring(comm, path):
    import torch

    following, previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    source, inbox, fetched = (comm.allocate(4000) for _ in range(3))
    mine = torch.from_dlpack(source.view(dtype="i32"))
    for turn, src in enumerate([source.view(dtype="i32", shape=500), mine[:500]], 1):
        mine.copy_(torch.arange(1000) + 10_000 * turn * (comm.rank + 1))
        comm.put(inbox, following, src, 2000, path=path, signal=5)
        comm.wait_signal(previous, 5, turn)
        expected = np.arange(1000, dtype=np.int32) + 10_000 * turn * (previous + 1)
        np.testing.assert_array_equal(fetch(inbox.view(dtype="i32")), np.concatenate([[0] * 500, expected[:500]]))
        comm.get(source, previous, fetched.view(shape=3996), 4, path=path)
        np.testing.assert_array_equal(fetch(fetched.view(dtype="i32")), [*expected[1:], 0])
        comm.barrier()


@pytest.mark.parametrize("path", ["auto", "direct", "copy_engine"])
def test_data_is_there_when_its_signal_is(ranks, path):
    ranks(3, pass_round_a_ring, path)


@pytest.mark.parametrize(
    ("changes", "kind_of_error", "phrase"),
    [
        ({"peer": 3}, ww.InvalidArgument, "rank 3"),
        ({"offset": 60}, ww.InvalidArgument, "8 bytes at offset 60"),
        ({"offset": -1}, ww.InvalidArgument, "offset=-1"),
        ({"src": np.zeros(8, np.uint8)}, ww.InvalidArgument, "Use a view"),
        ({"window": None}, ww.InvalidArgument, "must be a Window"),
        ({"path": "sdma"}, ww.InvalidArgument, "path='sdma'"),
        ({"signal": 256}, ww.InvalidArgument, "slot 256"),
    ],
)
def test_a_refused_put_gives_the_values_and_fails_the_communicator(changes, kind_of_error, phrase):
    comm = ww.Communicator(ww.unique_id(), 0, 1, backend="cpu")
    window = comm.allocate(64)
    with raises(kind_of_error, "put", phrase):
        comm.put(**{"window": window, "peer": 0, "src": window.view()[:8], "offset": 8} | changes)
    with raises(kind_of_error, phrase):
        comm.check()


def test_a_signal_that_never_comes_is_an_error():
    comm = ww.Communicator(ww.unique_id(), 0, 1, backend="cpu", timeout=0.1)
    with raises(ww.PeerError, "wait_signal", "expected 1, saw 0"):
        comm.wait_signal(0, 0, 1)
