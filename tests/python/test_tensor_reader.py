"""Once a rank has seen a dtype, the binding reads tensors of it. These tests take that path."""

import pytest
import torch

import warpwire as ww
from support import raises

TABLE = "__dlpack_c_exchange_api__"


def grid(comm, dtype=torch.float32):
    """Of a dtype that the rank has seen."""
    x = torch.arange(24, device=comm.backend).view(4, 6).to(dtype)
    comm.all_gather(x)
    return x


def gather_views(comm):
    x = grid(comm)
    for view in (x, x[1:3], x[2, 1:], x[:0], x[1:2].T, x[::2][:1], x.view(2, 2, 6), torch.nn.Parameter(x, False)):
        gathered = comm.all_gather(view)
        assert gathered.shape == view.shape and torch.equal(gathered, view)


def test_contiguous_views_are_read_where_they_lie(ranks):
    ranks(1, gather_views)


REFUSED = {
    "transposed": (lambda comm: grid(comm).T, "contiguous"),
    "with gaps": (lambda comm: grid(comm)[:, :3], "contiguous"),
    "expanded": (lambda comm: grid(comm)[:1].expand(4, 6), "contiguous"),
    "sparse": (lambda comm: grid(comm).to_sparse(), "contiguous"),
    "negated": (lambda comm: torch._neg_view(grid(comm)), "resolve_neg()"),
    "conjugated": (lambda comm: grid(comm, torch.complex64).conj(), "resolve_conj()"),
    "meta": (lambda comm: grid(comm).to("meta"), "is on meta"),
    "on the host": (lambda comm: grid(comm).cpu(), "is on cpu"),
}


def refuse(comm, name):
    make, phrase = REFUSED[name]
    x = make(comm)
    with raises(ww.InvalidArgument, phrase):
        comm.all_gather(x)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_is_refused(ranks, backend, name):
    if name == "on the host" and backend == "cpu":
        pytest.skip("It is the right place for a CPU rank.")
    ranks(1, refuse, name)


def test_a_gradient_is_not_lost_in_silence():
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        x = grid(comm).requires_grad_()
        with pytest.warns(UserWarning, match="no gradient flows"):
            comm.all_gather(x)


def test_a_torch_without_the_table_works_too(monkeypatch):
    monkeypatch.setattr(torch.Tensor, TABLE, None, raising=False)
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        gather_views(comm)
        assert questions_asked(comm) == [True, True]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_a_trace_that_would_be_wrong_is_warned_of():
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        x = grid(comm)
        with pytest.warns(UserWarning, match="does not record this call"):
            torch.jit.trace(lambda x: comm.all_gather(x) + 1, x, check_trace=False)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_ranks_first_call_may_be_inside_a_compiled_function():
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        compiled = torch.compile(lambda x: comm.all_reduce(2 * x) + 1, backend="eager")
        assert compiled(torch.ones(3)).tolist() == [3, 3, 3]


def questions_asked(comm):
    asked = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            asked[-1].append(function)
            return function(*args, **kwargs or {})

    x = torch.ones(3, device=comm.backend)
    out = torch.empty_like(x)
    for _ in range(2):
        asked.append([])
        with Watch():
            comm.all_gather(x, out=out)
    return [torch.Tensor.data_ptr in functions for functions in asked]


@pytest.mark.skipif(not hasattr(torch.Tensor, TABLE), reason="this torch has no table of DLPack's C functions")
def test_only_the_first_tensor_of_a_dtype_is_read_from_python(ranks):
    assert ranks(1, questions_asked) == [[True, False]]
