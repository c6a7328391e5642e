import time

import ml_dtypes
import numpy as np
import pytest

import warpwire as ww
from kinds import fetch, send
from support import raises


def values_of(rank, shape):
    return np.random.default_rng(rank).integers(-8, 9, shape).astype(np.float32)


def ids_of(rank):
    return np.argsort(np.random.default_rng(100 + rank).random((70, 12)), axis=1)[:, :3].copy()


def layer(comm, layout):
    """Expert e multiplies by e + 1. The values are small integers, so every sum is exact."""
    options = {"num_experts": 12, "top_k": 3, "hidden": 33, "max_tokens": 70, "dtype": "f32", "layout": layout}
    window = comm.allocate(ww.MoeExchange.bytes_needed(comm.size, nodes=comm.nodes, **options))
    moe = ww.MoeExchange(comm, **options, memory=window, counters=True)
    got = moe.dispatch(values_of(comm.rank, (70, 33)), ids_of(comm.rank))
    if layout == "tokens":
        factors = (got.expert_ids + 1).sum(axis=1)
    else:
        factors = np.repeat(np.array(moe.local_experts) + 1, got.expert_counts)
    out = moe.combine(got.tokens[: len(factors)] * factors[:, None].astype(np.float32), got.routing())
    total = comm.all_reduce(values_of(comm.rank, 50).astype(ml_dtypes.bfloat16))
    comm.synchronize()
    return out, total.astype(np.float32), comm.nodes, moe.counters()


@pytest.mark.parametrize(("layout", "threads"), [("tokens", False), ("experts", True)])
def test_a_layer_and_a_sum_span_nodes(layout, threads):
    network = ww.NetworkOptions(connections="rail", devices=["lo"], proxy_threads=2)
    results = ww.spawn(layer, 4, args=(layout,), nodes=2, backend="cpu", threads=threads, network=network)
    for rank, (out, total, nodes, counters) in enumerate(results):
        np.testing.assert_array_equal(out, values_of(rank, (70, 33)) * (ids_of(rank) + 1).sum(axis=1)[:, None])
        np.testing.assert_array_equal(total, sum(values_of(peer, 50) for peer in range(4)))
        assert nodes == [[0, 1], [2, 3]]
        crossing = (ids_of(rank) // 6 != rank // 2).any(axis=1).sum()
        assert counters[rank ^ 2]["dispatch_bytes"] == crossing * 33 * 4
        assert [peer["network_transfers"] > 0 for peer in counters] == [peer == rank ^ 2 for peer in range(4)]


def queue_behind_a_late_peer(local, unique_id):
    with ww.Communicator(unique_id, local.rank, 2, backend=local.backend, node=str(local.rank), timeout=20) as comm:
        moe = ww.MoeExchange(comm, num_experts=12, top_k=3, hidden=33, max_tokens=70, dtype="f32")
        x, ids = send(comm, "torch", values_of(comm.rank, (70, 33))), send(comm, "torch", ids_of(comm.rank))
        # Over TCP, a GPU must have loaded the kernels that follow a dispatch.
        half = x * 0.5
        for late in range(2):
            comm.barrier()
            time.sleep(0.3 * (comm.rank == late))
            got = moe.dispatch(half, ids)
            out = moe.combine(got.tokens * 2.0, got)
            comm.synchronize()
            nodes = 1 + (np.ptp(ids_of(comm.rank) // 6, axis=1) != 0)
            np.testing.assert_array_equal(fetch(out), values_of(comm.rank, (70, 33)) * nodes[:, None])
        comm.barrier()


def test_torchs_kernels_may_queue_behind_an_exchange_that_waits_for_the_network(ranks):
    ranks(2, queue_behind_a_late_peer, ww.unique_id())


@pytest.mark.parametrize(("nodes", "path"), [(1, "network"), (2, "network"), (2, "auto")])
def test_puts_and_gets_take_the_network(nodes, path):
    def swap(comm):
        window, peer = comm.allocate(3000), 1 - comm.rank
        own = window.view(dtype="f32", shape=(3, 250))
        own[0] = values_of(comm.rank, 250)
        comm.put(window, peer, own[0], 1000, path=path, signal=4)
        comm.wait_signal(peer, 4, 1)
        comm.get(window, peer, own[2], path=path)
        comm.barrier()
        return own[1:].copy()

    for rank, got in enumerate(ww.spawn(swap, 2, nodes=nodes, backend="cpu", threads=True)):
        np.testing.assert_array_equal(got, [values_of(1 - rank, 250)] * 2)


@pytest.mark.parametrize(
    ("network", "phrase"),
    [
        ("rail", "not a NetworkOptions"),
        (ww.NetworkOptions(connections="some"), '"some" is none of "all", "nodes", "rail", "none"'),
        (ww.NetworkOptions(devices="mlx5_0"), "not a list"),
        (ww.NetworkOptions(devices=["mlx9_9"]), "mlx9_9"),
        (ww.NetworkOptions(service_level=16), "service_level=16"),
        (ww.NetworkOptions(interface="nowhere0"), "nowhere0"),
    ],
)
def test_bad_options_are_refused_with_their_values(network, phrase):
    with raises(ww.InvalidArgument, phrase):
        ww.Communicator(ww.unique_id(interface="lo"), 0, 1, backend="cpu", network=network)


def test_an_exchange_needs_connections():
    def create(comm):
        ww.MoeExchange(comm, num_experts=2, top_k=1, hidden=1, max_tokens=1)

    with raises(ww.Unsupported, "MoeExchange", 'connections="none"'):
        ww.spawn(create, 2, nodes=2, backend="cpu", threads=True, network=ww.NetworkOptions(connections="none"))


def test_the_bytes_needed_depend_on_the_nodes():
    options = {"num_experts": 8, "top_k": 2, "hidden": 4096, "max_tokens": 128}
    across = ww.MoeExchange.bytes_needed(4, nodes=2, **options)
    assert across == ww.MoeExchange.bytes_needed(4, nodes=[[0, 2], [1, 3]], **options)
    assert across > ww.MoeExchange.bytes_needed(4, **options)
    with raises(ww.InvalidArgument, "4 ranks", "nodes=3"):
        ww.MoeExchange.bytes_needed(4, nodes=3, **options)
