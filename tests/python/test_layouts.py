"""The options that engines use, through each kind of array. The C++ suite checks their every combination."""

import ml_dtypes
import numpy as np
import pytest

import warpwire as ww
from kinds import address, fetch, send
from reference import assert_same_bits
from support import raises

EXPERTS, TOP_K, HIDDEN, MOST = 5, 3, 640, 7
SHAPE = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MOST, "dtype": "f32"}
PLACEMENT = [1, 0, 1, 1, 0]
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def batch_of(rank, seed=0):
    random = np.random.default_rng([rank, seed])
    tokens = (5, 3)[rank]
    x = random.integers(-99, 100, (tokens, HIDDEN)).astype(np.float32)
    return x, random.integers(-1, EXPERTS, (tokens, TOP_K)), random.integers(1, 9, (tokens, TOP_K)).astype(np.float32)


def members(expert):
    return [(rank, t) for rank in range(2) for t, ids in enumerate(batch_of(rank)[1]) if expert in ids]


def quantized(form, row):
    """Codes and scales, by ml_dtypes' own conversions."""
    blocks = row.reshape(-1, {"fp8_per_token": HIDDEN, "mxfp8": 32, "mxfp4": 32}.get(form, 128))
    peak = np.abs(blocks).max(1, keepdims=True)
    if form in ("fp8_per_token", "fp8_block128"):
        return (blocks * (448 / peak)).astype(E4M3).ravel(), (peak / 448).ravel()
    exponent = np.ceil(np.log2(peak.astype(np.float64) / (6 if form == "mxfp4" else 448)))
    scaled, exponent_bytes = blocks / 2**exponent, (exponent.ravel() + 127).astype(np.uint8)
    if form == "mxfp4":
        codes = scaled.astype(E2M1).view(np.uint8).ravel()
        return codes[::2] | codes[1::2] << 4, exponent_bytes
    scales = {
        "fp8_block128_pow2": (2**exponent).astype(np.float32).ravel(),
        "fp8_block128_ue8m0": np.pad(exponent_bytes, (0, -len(exponent_bytes) % 4)).view(np.int32),
    }
    return scaled.astype(E4M3).ravel(), scales.get(form, exponent_bytes)


def byte_strides(array):
    if hasattr(array, "strides"):
        return array.strides
    import torch

    tensor = torch.from_dlpack(array)
    return tuple(stride * tensor.element_size() for stride in tensor.stride())


def round_trip(comm, kind, layout, halves):
    alignment = 4 if layout == "experts" else 1
    moe = ww.MoeExchange(
        comm,
        **SHAPE,
        layout=layout,
        alignment=alignment,
        expert_ranks=np.array(PLACEMENT),
        extra_bytes=24,
        zero_unused=True,
        buffers=2,
    )
    x, ids, weights = batch_of(comm.rank)
    arrays = [send(comm, kind, array) for array in (x, ids, weights)]
    options = {"extra": arrays[1], "buffer": 1, "max_tokens": 5}
    got = moe.dispatch_recv(moe.dispatch_send(*arrays, **options)) if halves else moe.dispatch(*arrays, **options)

    local = moe.local_experts
    assert local == [e for e in range(EXPERTS) if PLACEMENT[e] == comm.rank]
    axes = (len(local), 10) if layout == "experts_padded" else (40,)
    assert (moe.capacity, got.expert_ids, got.scales) == (14 if layout == "experts_padded" else 52, None, None)
    wanted = {
        "tokens": np.zeros((np.prod(axes), HIDDEN), np.float32),
        "extra": np.zeros((np.prod(axes), TOP_K), np.int64),
        "weights": np.zeros(np.prod(axes), np.float32),
        "source": np.zeros((np.prod(axes), 2), np.int32),
    }
    offsets, y = [0], np.full_like(wanted["tokens"], np.nan)
    for expert in local:
        for row, (rank, token) in enumerate(members(expert), offsets[-1]):
            their_x, their_ids, their_weights = (array[token] for array in batch_of(rank))
            values = their_x, their_ids, their_weights[their_ids == expert].sum(), (rank, token)
            for array, value in zip(wanted.values(), values, strict=True):
                array[row] = value
            y[row] = (expert + 1) * their_x
        offsets.append(offsets[-1] + (10 if layout == "experts_padded" else -(-len(members(expert)) // 4) * 4))
    for name, array in wanted.items():
        assert_same_bits(fetch(getattr(got, name)), array.reshape(axes + array.shape[1:]), name)
    assert fetch(got.expert_offsets).tolist() == offsets
    assert fetch(got.expert_ends).tolist() == [offsets[i] + len(members(e)) for i, e in enumerate(local)]
    assert got.source_offsets is None
    assert fetch(got.expert_counts).tolist() == fetch(moe.expert_totals).tolist() == [len(members(e)) for e in local]
    assert tuple(got.output.shape) == (*axes, HIDDEN)

    y, options = send(comm, kind, y.reshape(*axes, HIDDEN)), {"weights": arrays[2], "bias": (arrays[0], arrays[0])}
    saved = got.routing()
    out = moe.combine_recv(moe.combine_send(y, saved, **options)) if halves else moe.combine(y, got, **options)
    np.testing.assert_array_equal(fetch(out), (2 + ((ids + 1) * weights).sum(1, keepdims=True)) * x)
    merged = ((ids[:, :, None] == ids[:, None]) * weights[:, None]).sum(2) * (ids >= 0)
    np.testing.assert_array_equal(fetch(moe.combine_weights(got.weights, saved)), merged)

    room = send(comm, kind, np.ones((*axes, HIDDEN), np.float32))
    assert moe.dispatch(arrays[0], routing=saved, extra=arrays[1], out=room).tokens is room
    comm.synchronize()
    assert_same_bits(fetch(room.inner if kind == "dlpack" else room), wanted["tokens"].reshape(*axes, HIDDEN))


@pytest.mark.parametrize(("layout", "halves"), [("experts", False), ("experts", True), ("experts_padded", True)])
def test_an_expert_layout_goes_there_and_back(ranks, kind, layout, halves):
    ranks(2, round_trip, kind, layout, halves)


def quantize_rows(comm, kind, form):
    x, ids, _ = batch_of(comm.rank)
    for layout, order in [("experts_padded", "column"), ("experts", "column"), ("experts", "row")]:
        moe = ww.MoeExchange(
            comm, **SHAPE, layout=layout, quantize=form, scale_order=order, combine_quantize="fp8_cast"
        )
        got = moe.dispatch(send(comm, kind, x), send(comm, kind, ids))
        tokens, scales = (array.reshape(-1, array.shape[-1]) for array in map(fetch, (got.tokens, got.scales)))
        if order == "column" and scales.shape[1] > 1:
            column = -(-moe.capacity * scales.itemsize // 16) * 16
            assert byte_strides(got.scales)[-2:] == (scales.itemsize, column)
        for expert, start in zip(moe.local_experts, fetch(got.expert_offsets), strict=False):
            for row, (rank, token) in enumerate(members(expert), start):
                codes, row_scales = quantized(form, batch_of(rank)[0][token])
                assert_same_bits(tokens[row], codes)
                assert_same_bits(np.ascontiguousarray(scales[row]), row_scales)
        y = send(comm, kind, np.full((len(tokens), HIDDEN), 3.3, np.float32))
        np.testing.assert_array_equal(fetch(moe.combine(y, got))[:, 0], [3.25 * len(set(row) - {-1}) for row in ids])


@pytest.mark.parametrize(
    "form", ["fp8_per_token", "fp8_block128", "fp8_block128_pow2", "fp8_block128_ue8m0", "mxfp8", "mxfp4"]
)
def test_quantised_rows_equal_those_of_ml_dtypes(ranks, kind, form):
    ranks(2, quantize_rows, kind, form)


def share_a_window(comm, kind):
    shapes = [SHAPE | {"layout": "experts", "counters": True}, SHAPE | {"local_ids": True, "dtype": "f16"}]
    window = comm.allocate(max(ww.MoeExchange.bytes_needed(2, **shape) for shape in shapes))
    with raises(ww.InvalidArgument, "4096 bytes"):
        ww.MoeExchange(comm, **SHAPE, memory=comm.allocate(4096))
    first, second = (ww.MoeExchange(comm, **shape, memory=window) for shape in shapes)
    start = address(window.view())
    window.close()
    x, ids, _ = batch_of(comm.rank)
    for placement in (PLACEMENT, [0] * EXPERTS):
        for moe, dtype in [(first, np.float32), (second, np.float16)]:
            moe.set_expert_ranks(placement)
            got = moe.dispatch(send(comm, kind, x.astype(dtype)), send(comm, kind, ids))
            assert 0 < address(got.tokens) - start < 4 << 20
            assert fetch(got.expert_counts).tolist() == [len(members(e)) for e in moe.local_experts]
            rows = [len({e if moe is first else placement[e] for e in row if e >= 0}) for row in ids]
            np.testing.assert_array_equal(fetch(moe.combine(got.tokens, got)), np.array(rows)[:, None] * x)
    assert fetch(got.expert_ids).max() == (EXPERTS - 1 if comm.rank == 0 else -1)
    counters = first.counters()
    sent = sum(any(e >= 0 and PLACEMENT[e] == 1 for e in row) for row in ids)
    assert (counters[1]["dispatch_rows"], counters[1]["dispatch_bytes"]) == (sent, sent * HIDDEN * 4)


def test_exchanges_share_a_window_and_move_their_experts(ranks, kind):
    ranks(2, share_a_window, kind)


def overflow(comm, kind):
    moe = ww.MoeExchange(comm, **SHAPE, capacity=5)
    x, ids, _ = batch_of(comm.rank)
    with raises(ww.CapacityExceeded, "rank 0 needs 8 rows", "room for 5"):
        moe.dispatch(send(comm, kind, x), send(comm, kind, 0 * ids))
        comm.synchronize()


def test_an_overflow_is_raised_on_every_rank(ranks, kind):
    ranks(2, overflow, kind)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"layout": "packed"}, "layout='packed' is none of tokens, experts, experts_padded"),
        ({"quantize": "fp8"}, "quantize='fp8' is none of fp8_per_token"),
        ({"combine_quantize": "mxfp4"}, "must be fp8_cast or fp8_block128"),
        ({"scale_order": None}, "scale_order=None"),
        ({"expert_ranks": []}, "a rank for each expert"),
        ({"expert_ranks": [0, 0.5]}, r"expert_ranks\[1\]=0.5"),
        ({"zero_unused": "yes"}, "neither True nor False"),
        ({"memory": b""}, "must be a Window"),
    ],
)
def test_bad_options_are_named(options, phrase):
    with pytest.raises(ww.InvalidArgument, match=phrase):
        ww.MoeExchange.bytes_needed(2, **SHAPE | options)


PADDED = SHAPE | {"layout": "experts_padded"}
MISUSES = {
    "max_tokens=8 is not in [1, 7]": (SHAPE, lambda moe, x, ids: moe.dispatch(x, ids, max_tokens=8)),
    "buffer=1": (SHAPE, lambda moe, x, ids: moe.dispatch(x, ids, buffer=1)),
    "extra= is missing": (SHAPE | {"extra_bytes": 4}, lambda moe, x, ids: moe.dispatch(x, ids)),
    "elements of 4 bytes": (
        SHAPE | {"scale_bytes": 24, "scale_order": "column"},
        lambda moe, x, ids: moe.dispatch(x, ids, scales=ids),
    ),
    "shape [5, 7, 640]": (PADDED, lambda moe, x, ids: moe.dispatch(x, ids, out=x)),
    "[local experts, 7, 640]": (PADDED, lambda moe, x, ids: moe.combine(np.tile(x, (7, 1, 1)), moe.dispatch(x, ids))),
    "for the expert layouts": (SHAPE, lambda moe, x, ids: moe.combine(x, moe.dispatch(x, ids), weights=x)),
    "bias has 3 arrays": (SHAPE, lambda moe, x, ids: moe.combine(x, moe.dispatch(x, ids), bias=[x] * 3)),
    "what combine_send returned": (SHAPE, lambda moe, x, ids: moe.combine_recv(moe.dispatch_send(x, ids))),
    "what dispatch_send returned": (SHAPE, lambda moe, x, ids: moe.dispatch_recv(moe.dispatch(x, ids))),
}


@pytest.mark.parametrize("phrase", MISUSES)
def test_bad_calls_are_named(phrase):
    options, call = MISUSES[phrase]
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm, raises(ww.InvalidArgument, phrase):
        call(ww.MoeExchange(comm, **options), *batch_of(0)[:2])
