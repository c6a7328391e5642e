"""The host time of an eager dispatch or combine of torch tensors, at the standard shape.

Each rank queues a burst of calls on torch's current stream without waiting for the GPU, and divides the time by
their number. A figure is the median of the bursts, on the slowest rank. On the CPU it includes the kernel.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch

import warpwire as ww
import warpwire.torch

EXPERTS, TOP_K, HIDDEN, SCALES = 256, 8, 7168, 56
BURSTS = 31
# A burst must fit in the driver's queue, or it would wait for the GPU.
CALLS, CALLS_OF_AN_OP = 100, 20


def microseconds(comm: ww.Communicator, call: Callable[[], object], calls: int = CALLS) -> float:
    times = []
    for _ in range(BURSTS):
        comm.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def measure(comm: ww.Communicator, tokens: int) -> dict[str, float]:
    torch.manual_seed(comm.rank)
    device = "cpu" if comm.backend == "cpu" else f"cuda:{comm.device}"
    x = torch.randn(tokens, HIDDEN).to(device, torch.float8_e4m3fn)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.to(device)
    weights, scales = torch.rand(tokens, TOP_K).to(device), torch.rand(tokens, SCALES).to(device)
    moe = ww.MoeExchange(
        comm, num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=tokens, dtype=x.dtype, scale_bytes=4 * SCALES
    )

    # Each expert rank returns the token as it came, so its sum is the token times the ranks that it reached.
    reached = torch.zeros(tokens, comm.size, device=device).scatter_(1, ids // (EXPERTS // comm.size), 1).sum(1)
    expected = (x.float() * reached[:, None]).bfloat16()

    times = {"dispatch_us": microseconds(comm, lambda: moe.dispatch(x, ids, weights, scales=scales))}
    got = moe.dispatch(x, ids, weights, scales=scales)
    y, out = got.output.copy_(got.tokens), torch.empty_like(expected)
    times["combine_us"] = microseconds(comm, lambda: moe.combine(y, got))
    times["combine_into_out_us"] = microseconds(comm, lambda: moe.combine(y, got, out=out))
    times["field_us"] = microseconds(comm, lambda: got.tokens)
    assert torch.equal(out, expected) and torch.equal(moe.combine(y, got), expected)

    times["op_dispatch_us"] = microseconds(
        comm, lambda: warpwire.torch.dispatch(moe, x, ids, weights, scales=scales), CALLS_OF_AN_OP
    )
    copied = warpwire.torch.dispatch(moe, x, ids, weights, scales=scales)
    rows = copied.tokens.bfloat16()
    times["op_combine_us"] = microseconds(comm, lambda: warpwire.torch.combine(moe, rows, copied), CALLS_OF_AN_OP)
    assert torch.equal(warpwire.torch.combine(moe, rows, copied), expected)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--ranks", type=int, default=8, choices=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    by_rank = ww.spawn(measure, arguments.ranks, args=(arguments.tokens,), backend=arguments.backend)
    if arguments.json:
        print(json.dumps(by_rank))
        return
    print(f"Host µs for a call: {arguments.ranks} ranks on {arguments.backend}, {arguments.tokens} tokens on each")
    print(f"{'':20}{'slowest rank':>14}{'fastest':>10}")
    for name in by_rank[0]:
        times = [rank[name] for rank in by_rank]
        print(f"{name.removesuffix('_us'):20}{max(times):14.1f}{min(times):10.1f}")


if __name__ == "__main__":
    main()
