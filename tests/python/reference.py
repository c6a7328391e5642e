"""The exchange as plain loops over NumPy arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Batch:
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray | None = None
    scales: np.ndarray | None = None


def experts_of(rank, ranks, num_experts):
    return np.array_split(np.arange(num_experts), ranks)[rank].tolist()


def sources(rank, batches, num_experts):
    """The rank and token index of each row that `rank` receives."""
    mine = experts_of(rank, len(batches), num_experts)
    return [
        (sender, token)
        for sender, batch in enumerate(batches)
        for token, ids in enumerate(batch.ids)
        if any(expert in mine for expert in ids)
    ]


def received(rank, batches, num_experts):
    """The rows in use of each field."""
    own = batches[rank]
    mine = experts_of(rank, len(batches), num_experts)
    source = sources(rank, batches, num_experts)

    def rows(field):
        like = getattr(own, field)
        if like is None:
            return None
        result = np.empty((len(source), *like.shape[1:]), like.dtype)
        for row, (sender, token) in enumerate(source):
            result[row] = getattr(batches[sender], field)[token]
        return result

    ids = rows("ids")
    here = np.isin(ids, mine)
    counts = np.array([(ids == expert).any(axis=1).sum() for expert in mine], np.int32)
    return {
        "tokens": rows("x"),
        "scales": rows("scales"),
        "expert_ids": np.where(here, ids, -1).astype(ids.dtype),
        "weights": None if own.weights is None else np.where(here, rows("weights"), np.float32(0)),
        "source": np.array(source, np.int32).reshape(-1, 2),
        "expert_counts": counts,
        "expert_offsets": np.concatenate([[0], np.cumsum(counts)]).astype(np.int32),
    }


def combined(rank, batches, num_experts, results):
    """`results` has each rank's rows. They are summed in f32, in rank order, and rounded once."""
    total = np.zeros((len(batches[rank].x), results[0].shape[1]), np.float32)
    for peer, rows in enumerate(results):
        for row, (sender, token) in enumerate(sources(peer, batches, num_experts)):
            if sender == rank:
                total[token] += rows[row].astype(np.float32)
    return total.astype(results[0].dtype)


def combined_weights(rank, batches, num_experts, values):
    slots = np.zeros(batches[rank].ids.shape, np.float32)
    for peer, rows in enumerate(values):
        mine = experts_of(peer, len(batches), num_experts)
        for row, (sender, token) in enumerate(sources(peer, batches, num_experts)):
            if sender == rank:
                here = np.isin(batches[rank].ids[token], mine)
                slots[token, here] = rows[row, here]
    return slots


def assert_same_bits(actual, expected, name=""):
    if expected is None:
        assert actual is None, name
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (name, actual, expected)
    unsigned = f"u{expected.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned), err_msg=name)
