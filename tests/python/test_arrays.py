"""What calls take and give back, and what they refuse."""

import gc
import time
import warnings
import weakref

import ml_dtypes
import numpy as np
import pytest

import warpwire as ww
from kinds import Foreign, address, fetch, send
from support import raises

SHAPE = {"num_experts": 2, "top_k": 2, "hidden": 4, "max_tokens": 3, "dtype": "f32"}
X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
IDS = np.array([[0, 1]] * 3, np.int32)


def round_trip_in_place(comm, kind):
    moe = ww.MoeExchange(comm, **SHAPE)
    x, ids, out = send(comm, kind, X), send(comm, kind, IDS), send(comm, kind, np.full_like(X, np.nan))
    first = moe.dispatch(x, ids).tokens
    got = moe.dispatch(send(comm, kind, 2 * X), ids)
    assert address(got.tokens) == address(first) != address(got.output)
    np.testing.assert_array_equal(fetch(got.tokens), np.vstack([2 * X, 2 * X]))
    assert (got.weights, got.scales) == (None, None)
    if kind != "dlpack":
        got.output[...] = got.tokens + 1
    assert moe.combine(got.tokens if kind == "dlpack" else got.output, got, out=out) is out
    comm.synchronize()
    np.testing.assert_array_equal(fetch(out), 4 * X if kind == "dlpack" else 4 * X + 2)


def test_results_are_the_exchanges_own_memory_and_out_is_filled(ranks, kind):
    ranks(2, round_trip_in_place, kind)


def keep_arrays_past_close(comm, kind):
    moe = ww.MoeExchange(comm, **SHAPE)
    got = moe.dispatch(send(comm, kind, X), send(comm, kind, IDS))
    tokens = got.tokens
    comm.synchronize()
    moe.close()
    with raises(ww.InvalidArgument, "exchange has been closed"):
        got.tokens  # noqa: B018
    with raises(ww.InvalidArgument, "exchange has been closed"):
        moe.dispatch(X, IDS)
    comm.check()
    comm.close()
    del moe, got
    gc.collect()
    np.testing.assert_array_equal(fetch(tokens), X)


def test_arrays_outlive_their_exchange_and_communicator(ranks, kind):
    ranks(1, keep_arrays_past_close, kind)


def strided(comm, kind, array):
    wide = send(comm, "torch" if kind == "dlpack" else kind, np.repeat(array, 2, axis=1))[:, ::2]
    return Foreign(wide) if kind == "dlpack" else wide


# The arguments that rank 1 changes, and what its error must say.
BAD_DISPATCHES = {
    "dtype": ({"x": X.astype(np.float16)}, ["x is f16", "must be f32"]),
    "foreign dtype": ({"x": X.astype(np.float64)}, ["x is float64"]),
    "width": ({"x": X[:, :3].copy()}, ["shape [3, 3]", "[tokens, 4]"]),
    "axes": ({"x": X.reshape(-1)}, ["shape [12]"]),
    "too many": ({"x": np.vstack([X, X]), "expert_ids": np.vstack([IDS, IDS])}, ["6 tokens", "max_tokens=3"]),
    "ids shape": ({"expert_ids": IDS[:2]}, ["expert_ids is i32 of shape [2, 2]", "[3, 2]"]),
    "ids dtype": ({"expert_ids": IDS.astype(np.int16)}, ["int16", "i32 or i64"]),
    "no ids": ({"expert_ids": None}, ["pass either expert_ids"]),
    "weights": ({"weights": np.ones((3, 2), np.float16)}, ["weights is f16"]),
    "scales": ({"scales": X}, ["scales is f32 of shape [3, 4]", "scale_bytes=0"]),
    "list": ({"x": X.tolist()}, ["x is a list"]),
    "stream": ({"stream": "fast"}, ["stream='fast'"]),
    "stride": ({"x": strided}, ["strides", "contiguous"]),
}


def refuse_dispatch(comm, kind, name):
    changes, phrases = BAD_DISPATCHES[name]
    moe = ww.MoeExchange(comm, **SHAPE)
    arguments = {"x": X, "expert_ids": IDS} | (changes if comm.rank == 1 else {})
    for key, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[key] = send(comm, kind, value)
        elif value is strided:
            arguments[key] = strided(comm, kind, X)
    start = time.monotonic()
    with raises(ww.InvalidArgument if comm.rank == 1 else ww.PeerError, "dispatch", *phrases) as caught:
        moe.dispatch(**arguments)
        comm.synchronize()
    assert time.monotonic() - start < 20
    assert comm.rank == 1 or caught[0].ranks == [1]
    with raises(type(caught[0]), *phrases):
        comm.check()


@pytest.mark.parametrize("name", BAD_DISPATCHES)
def test_a_refused_dispatch_gives_the_values_and_tells_the_peers(ranks, kind, name):
    ranks(2, refuse_dispatch, kind, name)


def refuse_combine(comm, kind, changes, phrases):
    moe = ww.MoeExchange(comm, **SHAPE)
    got = moe.dispatch(send(comm, kind, X), send(comm, kind, IDS))
    arguments = {key: send(comm, kind, v) if isinstance(v, np.ndarray) else v for key, v in changes.items()}
    with raises(ww.InvalidArgument, "combine", *phrases):
        moe.combine(**{"y": got.tokens, "got": got} | arguments)
        comm.synchronize()


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"y": X[:2]}, ["3 rows were received", "2 were passed"]),
        ({"y": np.vstack([X, X])}, ["shape [6, 4]", "at most 3"]),
        ({"y": X.astype(np.float16)}, ["y is f16"]),
        ({"out": X[:2]}, ["out is f32 of shape [2, 4]", "[3, 4]"]),
        ({"got": 7}, ["got is a builtins.int"]),
    ],
)
def test_a_refused_combine_gives_the_values(ranks, kind, changes, phrases):
    ranks(1, refuse_combine, kind, changes, phrases)


def refuse_other_device(comm, library):
    import torch

    moe = ww.MoeExchange(comm, **SHAPE)
    elsewhere = {"torch": torch.tensor(X), "numpy": X, "dlpack": Foreign(X), "meta": torch.empty(3, 4, device="meta")}
    with raises(ww.InvalidArgument, "x is on meta" if library == "meta" else "x is on cpu", f"is on {comm.backend}"):
        moe.dispatch(elsewhere[library], send(comm, "torch", IDS))


def test_an_array_on_another_device_is_refused(ranks, backend):
    for library in ["meta"] if backend == "cpu" else ["meta", "torch", "numpy", "dlpack"]:
        ranks(1, refuse_other_device, library)


def alone(**options):
    comm = ww.Communicator(ww.unique_id(), 0, 1, backend="cpu")
    return ww.MoeExchange(comm, **SHAPE | options)


def test_numpy_arrays_that_would_be_misread_or_may_not_be_written_are_refused():
    for x, phrase in [
        (X.astype(">f4"), ">f4"),
        (np.asfortranarray(X), "strides (4, 12)"),
        (X.astype(object), "object"),
    ]:
        with raises(ww.InvalidArgument, phrase):
            alone().dispatch(x, IDS)
    frozen = X.copy()
    frozen.flags.writeable = False
    for out in (frozen, Foreign(frozen)):
        moe = alone()
        got = moe.dispatch(frozen, IDS)
        with raises(ww.InvalidArgument, "out is read-only"):
            moe.combine(got.tokens, got, out=out)
    with raises(ValueError, "read-only"):
        got.expert_ids[0] = 0


def test_on_the_cpu_a_kernels_error_is_raised_at_once():
    with raises(ww.InvalidArgument, "dispatch", "77"):
        alone().dispatch(X, IDS * 77)


def test_an_array_with_a_namespace_gets_its_own_kind_back():
    class Standard(Foreign):
        def __array_namespace__(self):
            return self

        def from_dlpack(self, array):
            return Standard(np.from_dlpack(array))

    moe = alone()
    got = moe.dispatch(Standard(X), Standard(IDS))
    out = moe.combine(got.tokens, got)
    assert isinstance(out, Standard)
    np.testing.assert_array_equal(out.inner, X)


def test_jax_gets_arrays_that_never_change():
    class Immutable(Foreign):
        __module__ = "jaxlib.double"

    moe = alone()
    tokens = moe.dispatch(Immutable(X), IDS).tokens
    got = moe.dispatch(Immutable(2 * X), IDS)
    np.testing.assert_array_equal(fetch(tokens), X)
    with raises(ww.InvalidArgument, "out is read-only"):
        moe.combine(got.tokens, got, out=Immutable(X.copy()))


def test_other_libraries_arrays_are_let_go():
    moe, ids = alone(), IDS.copy()
    first = weakref.ref(ids)
    for _ in range(100):
        moe.dispatch(X, Foreign(ids))
        ids = IDS.copy()
    assert first() is None


def test_a_dtype_is_a_name_or_a_numpy_or_torch_object():
    import torch

    for dtype in ("bf16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16):
        assert alone(dtype=dtype).dispatch(X.astype(ml_dtypes.bfloat16), IDS).output.dtype == ml_dtypes.bfloat16
    packed = torch.arange(6, dtype=torch.uint8).view(3, 2).view(torch.float4_e2m1fn_x2)
    got = alone(dtype=packed.dtype).dispatch(packed, torch.tensor(IDS))
    assert (got.tokens.dtype, got.output.dtype) == (packed.dtype, torch.bfloat16)
    assert torch.equal(got.tokens.view(torch.uint8), packed.view(torch.uint8))
    for dtype in ("float64", np.float64, torch.float64, None, float):
        with raises(ww.InvalidArgument, f"dtype={dtype!r}", "bf16"):
            alone(dtype=dtype)


def test_changing_a_returned_tensor_does_not_change_the_next():
    import torch

    moe = alone()
    with torch.inference_mode():
        moe.dispatch(torch.tensor(X), torch.tensor(IDS)).output.t_()
    got = moe.dispatch(torch.tensor(X), torch.tensor(IDS))
    got.output.copy_(torch.ones(3, 4, requires_grad=True))
    assert (got.output.shape, got.output.requires_grad) == ((3, 4), False)


def test_a_gradient_is_not_lost_in_silence():
    import torch

    x = torch.tensor(X, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient flows"):
        alone().dispatch(x, IDS)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        alone().dispatch(x, IDS)


def test_bytes_needed_takes_the_options_of_an_exchange():
    standard = {"num_experts": 256, "top_k": 8, "hidden": 7168, "max_tokens": 128}
    assert ww.MoeExchange.bytes_needed(ranks=8, **standard, dtype="fp8_e4m3", scale_bytes=224) == 24 << 20
    with raises(ww.InvalidArgument, "top_k=33"):
        ww.MoeExchange.bytes_needed(ranks=8, **standard | {"top_k": 33})
