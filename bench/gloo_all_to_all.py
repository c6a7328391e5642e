"""Sets the exchange beside the usual way in torch on the CPU: `all_to_all_single` over gloo.

Both send a token once to each rank that has one of its experts, with its ids and weights, and sum the results in f32.
Both start and end with ordinary tensors. They take turns, and every element of both is checked.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import warpwire as ww

EXPERTS, TOP_K, HIDDEN = 256, 8, 7168
TURNS = 15

Received = tuple[Tensor, Tensor, Tensor]
"""The rows, and their ids and weights."""


def with_gloo(x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> tuple[Received, Tensor]:
    ranks = dist.get_world_size()
    goes_to = torch.zeros(len(x), ranks, dtype=torch.bool).scatter_(1, ids // (EXPERTS // ranks), True)
    tokens = goes_to.T.nonzero()[:, 1]
    sent_counts, received_counts = goes_to.sum(0), torch.empty(ranks, dtype=torch.int64)
    dist.all_to_all_single(received_counts, sent_counts)
    sent, received = sent_counts.tolist(), received_counts.tolist()

    def exchange(rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(incoming), rows.shape[1])
        dist.all_to_all_single(arrived, rows, incoming, outgoing)
        return arrived

    rows = exchange(x.index_select(0, tokens), sent, received)
    # Ids and weights travel together, which saves a call.
    slots = exchange(torch.cat([ids.float(), weights], 1).index_select(0, tokens), sent, received)
    results = exchange(y[: len(rows)], received, sent)
    out = torch.zeros(x.shape).index_add_(0, tokens, results.float()).to(x.dtype)
    return (rows, slots[:, :TOP_K].long(), slots[:, TOP_K:]), out


def with_warpwire(moe: ww.MoeExchange, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> tuple[Received, Tensor]:
    got = moe.dispatch(x, ids, weights)
    assert got.weights is not None
    return (got.tokens, got.expert_ids, got.weights), moe.combine(y, got)


def make_batch(rank: int, ranks: int, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last holds the experts' results."""
    torch.manual_seed(rank)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    return (
        torch.randn(tokens, HIDDEN).bfloat16(),
        ids,
        torch.rand(ids.shape),
        torch.randn(ranks * tokens, HIDDEN).bfloat16(),
    )


def check(comm: ww.Communicator, tokens: int, received: Received, out: Tensor) -> None:
    x, ids, weights, y = zip(*(make_batch(rank, comm.size, tokens) for rank in range(comm.size)), strict=True)
    homes = torch.cat(ids) // (EXPERTS // comm.size)
    arrive = (homes == comm.rank).any(1)
    mine = (homes == comm.rank)[arrive]
    rows, row_ids, row_weights = (field[: len(mine)] for field in received)
    assert torch.equal(rows, torch.cat(x)[arrive])
    assert torch.equal(row_ids[mine], torch.cat(ids)[arrive][mine])
    assert torch.equal(row_weights[mine], torch.cat(weights)[arrive][mine])

    own = slice(comm.rank * tokens, (comm.rank + 1) * tokens)
    total = torch.zeros(tokens, HIDDEN)
    for peer in range(comm.size):
        there = (homes == peer).any(1)
        total += y[peer][(there.cumsum(0) - 1)[own]].float() * there[own, None]
    assert torch.equal(out, total.bfloat16())


def microseconds(comm: ww.Communicator, call: Callable[[], object], calls: int) -> float:
    comm.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    comm.barrier()
    return (time.perf_counter() - start) / calls * 1e6


def measure(comm: ww.Communicator, tokens: int) -> dict[str, float]:
    batch = make_batch(comm.rank, comm.size, tokens)
    moe = ww.MoeExchange(
        comm, num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=tokens, blocks=torch.get_num_threads()
    )
    ways: list[Callable[[], tuple[Received, Tensor]]] = [lambda: with_warpwire(moe, *batch), lambda: with_gloo(*batch)]
    for way in ways:
        check(comm, tokens, *way())
    turns = [[microseconds(comm, way, max(1, min(20, 2048 // tokens))) for way in ways] for _ in range(TURNS)]
    for way in ways:
        check(comm, tokens, *way())
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return {"tokens": tokens, "warpwire_us": ours, "gloo_us": theirs, "ratio": theirs / ours}


def run_rank(comm: ww.Communicator, sizes: list[int], meeting_file: str) -> list[dict[str, float]]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=comm.rank, world_size=comm.size)
    results = [measure(comm, tokens) for tokens in sizes]
    dist.destroy_process_group()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128, 1024], help="on each rank")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = ww.spawn(run_rank, arguments.ranks, args=(arguments.tokens, f"{folder}/store"), backend="cpu")[0]
    if arguments.json:
        print(json.dumps(results))
        return
    print(f"Round trip in µs: {arguments.ranks} ranks, {EXPERTS} experts, top-{TOP_K}, hidden {HIDDEN}, bf16")
    print(f"{'tokens':>8}{'warpwire':>12}{'gloo':>12}{'ratio':>8}")
    for row in results:
        print("{tokens:8}{warpwire_us:12.1f}{gloo_us:12.1f}{ratio:8.1f}".format(**row))


if __name__ == "__main__":
    main()
