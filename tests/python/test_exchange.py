"""The exchange against the reference, over shapes, dtypes, rank counts and routings."""

from dataclasses import dataclass

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import reference
import warpwire as ww
from kinds import fetch, library_of, send
from reference import Batch, assert_same_bits
from support import RankPool

DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "fp4": "uint8",
    "u8": "uint8",
}
SUMMABLE = ["f32", "f16", "bf16"]
ROUTINGS = ["uniform", "with skips", "one expert", "all skipped"]


@dataclass
class Case:
    options: dict
    tokens: list
    id_dtypes: list
    routing: str
    with_weights: bool
    scale_dtype: str
    seed: int

    def batch(self, rank, turn):
        random = np.random.default_rng([self.seed, rank, turn])
        options, tokens = self.options, self.tokens[(rank + turn) % len(self.tokens)]
        slots = (tokens, options["top_k"])

        def any_bits(dtype, row_bytes):
            return random.integers(0, 256, (tokens + 1, row_bytes), np.uint8).view(dtype)[:tokens]

        ids = {
            "uniform": random.integers(0, options["num_experts"], slots),
            "with skips": np.maximum(random.integers(-options["num_experts"], options["num_experts"], slots), -1),
            "one expert": np.full(slots, self.seed % options["num_experts"]),
            "all skipped": np.full(slots, -1),
        }[self.routing]
        dtype = np.dtype(DTYPES[options["dtype"]])
        return Batch(
            any_bits(
                dtype, options["hidden"] // 2 if options["dtype"] == "fp4" else options["hidden"] * dtype.itemsize
            ),
            ids.astype(self.id_dtypes[rank]),
            random.random(slots, np.float32) if self.with_weights else None,
            any_bits(self.scale_dtype, options["scale_bytes"]) if options["scale_bytes"] else None,
        )

    def rows(self, rank, count, width, dtype):
        return np.random.default_rng([self.seed, rank, width]).normal(size=(count, width)).astype(dtype)


@st.composite
def cases(draw, most_ranks):
    size = draw(st.integers(1, most_ranks))
    dtype = draw(st.sampled_from(list(DTYPES)))
    hidden = draw(st.integers(1, 40) | st.sampled_from([128, 1000, 2880]))
    max_tokens = draw(st.integers(1, 40))
    scale_dtype = draw(st.sampled_from(["uint8", "float32"]))
    options = {
        "num_experts": draw(st.integers(1, 70)),
        "top_k": draw(st.integers(1, 12)),
        "hidden": hidden + hidden % 2 if dtype == "fp4" else hidden,
        "max_tokens": max_tokens,
        "dtype": dtype,
        "combine_dtype": draw(st.sampled_from(SUMMABLE)),
        "scale_bytes": draw(st.integers(0, 5)) * np.dtype(scale_dtype).itemsize,
    }

    def for_each_rank(values):
        return draw(st.lists(values, min_size=size, max_size=size))

    return Case(
        options,
        for_each_rank(st.integers(0, max_tokens)),
        for_each_rank(st.sampled_from(["int32", "int64"])),
        draw(st.sampled_from(ROUTINGS)),
        draw(st.booleans()),
        scale_dtype,
        draw(st.integers(0, 2**31)),
    )


def check_received(got, expected, kind, capacity):
    count = len(expected["tokens"])
    assert_same_bits(fetch(got.count), np.array(count, np.int32), "count")
    for name, rows in expected.items():
        field = getattr(got, name)
        if rows is None:
            # A rank with no tokens cannot know whether its peers sent weights.
            assert field is None or (name == "weights" and not fetch(field).any()), name
            continue
        assert library_of(field) == kind, name
        actual = fetch(field)
        assert len(actual) == (len(rows) if name in ("expert_counts", "expert_offsets") else capacity), name
        assert_same_bits(actual[: len(rows)], rows, name)
    assert (fetch(got.expert_ids)[count:] == -1).all()


def check_case(comm, case, kind):
    experts, result_dtype = case.options["num_experts"], DTYPES[case.options["combine_dtype"]]
    moe = ww.MoeExchange(comm, **case.options)
    assert moe.local_experts == reference.experts_of(comm.rank, comm.size, experts)

    def check_combines(routing, batches):
        counts = [len(reference.sources(rank, batches, experts)) for rank in range(comm.size)]
        results = [case.rows(rank, count, case.options["hidden"], result_dtype) for rank, count in enumerate(counts)]
        out = moe.combine(send(comm, kind, results[comm.rank]), routing)
        assert library_of(out) == kind
        assert_same_bits(fetch(out), reference.combined(comm.rank, batches, experts, results), "combine")
        values = [case.rows(rank, count, case.options["top_k"], "float32") for rank, count in enumerate(counts)]
        slots = moe.combine_weights(send(comm, kind, values[comm.rank]), routing)
        assert_same_bits(fetch(slots), reference.combined_weights(comm.rank, batches, experts, values), "weights")

    saved = []
    for turn in range(2):
        batches = [case.batch(rank, turn) for rank in range(comm.size)]
        x, ids, weights, scales = (send(comm, kind, array) for array in vars(batches[comm.rank]).values())
        got = moe.dispatch(x, ids, weights, scales=scales)
        check_received(got, reference.received(comm.rank, batches, experts), kind, moe.capacity)
        check_combines(got, batches)
        saved.append((got.routing(), batches, x, weights, scales))

    routing, batches, x, weights, scales = saved[0]
    check_combines(routing, batches)
    got = moe.dispatch(x, weights=weights, scales=scales, routing=routing)
    check_received(got, reference.received(comm.rank, batches, experts), kind, moe.capacity)
    comm.synchronize()


@settings(max_examples=30)
@given(case=cases(RankPool.MOST))
def test_every_kind_of_array_gives_the_references_bits(ranks, kind, case):
    assume(kind != "cupy" or not case.options["dtype"].startswith("fp8"))  # CuPy has none.
    ranks(len(case.tokens), check_case, case, kind)


@settings(max_examples=60)
@given(case=cases(9))
def test_thread_ranks_give_the_references_bits(case):
    ww.spawn(check_case, len(case.tokens), args=(case, "numpy"), backend="cpu", threads=True)
