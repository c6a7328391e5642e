import numpy as np
import pytest

import warpwire as ww
from kinds import address, fetch, library_of, send
from support import raises


def input_of(rank, shape, dtype):
    return np.random.default_rng(rank).normal(size=shape, scale=100).astype(dtype)


def summed(arrays):
    total = np.zeros(arrays[0].shape, arrays[0].dtype if arrays[0].dtype.kind == "i" else np.float32)
    for array in arrays:
        total += array.astype(total.dtype)
    return total.astype(arrays[0].dtype)


def expect(comm, kind, result, expected):
    comm.synchronize()
    assert library_of(result) == kind
    np.testing.assert_array_equal(fetch(result), expected, strict=True)


def each_collective(comm, kind):
    for shape, dtype in [((6, 5, 2), "float32"), ((3, 100_003), "bfloat16"), ((3,), "int64"), ((0, 4), "float16")]:
        inputs = [input_of(rank, shape, dtype) for rank in range(comm.size)]
        x = send(comm, kind, inputs[comm.rank].copy())
        parts = [np.split(array, comm.size)[comm.rank] for array in inputs]
        expect(comm, kind, comm.all_reduce(x), summed(inputs))
        expect(comm, kind, comm.reduce_scatter(x), summed(parts))
        for path in ("auto", "copy_engine"):
            expect(comm, kind, comm.all_gather(x, path=path), np.concatenate(inputs))
            expect(comm, kind, comm.all_to_all(x, path=path), np.concatenate(parts))
        assert comm.all_reduce(x, out=x) is x
        expect(comm, kind, x, summed(inputs))


def test_each_collective_splits_and_joins_along_the_first_axis(ranks, kind):
    ranks(3, each_collective, kind)


def odd_arrays(comm):
    import torch

    scalar = torch.tensor(comm.rank + 1.0, device=comm.backend)
    assert comm.all_reduce(scalar).item() == 3
    assert comm.all_gather(scalar.double()).tolist() == [1, 2]
    assert comm.all_gather(scalar[None] > 1).tolist() == [False, True]

    view = comm.allocate(1 << 21).view(dtype="i32", shape=(2, 1 << 18))
    whole = torch.from_dlpack(view)
    for path in ("direct", "copy_engine"):
        whole.zero_()[comm.rank] = comm.rank + 1
        result = comm.all_gather(whole[comm.rank, None], out=whole, path=path)
        assert address(result) == address(view)
        assert (whole == torch.tensor([[1], [2]], device=comm.backend)).all()
    assert (fetch(comm.all_reduce(view)) == [[2], [4]]).all()


def test_scalars_any_dtype_and_views_of_windows_are_taken(ranks):
    ranks(2, odd_arrays)


def gather_lazy_view(comm, part):
    import torch

    view = torch.tensor([1 + 2j], device=comm.backend).conj()
    if part == "imag":
        view = view.imag
    assert comm.all_gather(view.resolve_conj().resolve_neg()).tolist() == [-2 if part == "imag" else 1 - 2j]
    with raises(ww.InvalidArgument, "all_gather", "resolve_conj()"):
        comm.all_gather(view)


@pytest.mark.parametrize("part", ["whole", "imag"])
def test_a_tensor_whose_memory_holds_other_values_is_refused(ranks, part):
    ranks(1, gather_lazy_view, part)


def replay_with_new_data(comm):
    import torch

    x = torch.zeros(1 << 18, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        small, large, joined = comm.all_reduce(x[:8]), comm.all_reduce(x), comm.all_gather(x, path="copy_engine")
    for turn in (1, 2, 3):
        x.fill_(turn * (comm.rank + 1))
        graph.replay()
        assert (small == 3 * turn).all() and (large == 3 * turn).all()
        assert (joined.view(2, -1).cpu() == torch.tensor([[turn], [2 * turn]])).all()


@pytest.mark.gpu
def test_collectives_may_be_captured_by_torch(ranks):
    ranks(2, replay_with_new_data)


X = np.zeros((4, 2), np.float32)


def refuse(comm, call, arguments, phrase):
    if comm.rank == 0:
        with raises(ww.PeerError, call, phrase):
            comm.all_reduce(X)
    else:
        with raises(ww.InvalidArgument, call, phrase):
            getattr(comm, call)(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("call", "arguments", "phrase"),
    [
        ("all_reduce", {"x": X.astype(np.float64)}, "x is float64"),
        ("all_reduce", {"x": X.T}, "strides (4, 8)"),
        ("all_reduce", {"out": X.astype(np.int32)}, "out is i32"),
        ("reduce_scatter", {"x": X[:3]}, "shape [3, 2]"),
        ("all_gather", {"out": X.copy()}, "shape [8, 2]"),
        ("all_gather", {"x": [1]}, "x is a list"),
        ("all_to_all", {"x": X[:2], "out": X[1:3]}, "overlap"),
        ("all_to_all", {"path": "sdma"}, "path='sdma'"),
    ],
)
def test_a_refused_call_gives_the_values_and_tells_the_peer(call, arguments, phrase):
    ww.spawn(refuse, 2, args=(call, arguments, phrase), backend="cpu", threads=True)
