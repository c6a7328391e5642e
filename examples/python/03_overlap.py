"""Two micro-batches take turns: while one's tokens travel, the experts' GEMMs run on the other's.

python 03_overlap.py
"""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

import warpwire as ww

RANKS, EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 2, 8, 2, 256, 128, 32


def layer(comm: ww.Communicator) -> float:
    device = "cpu" if comm.backend == "cpu" else f"cuda:{comm.device}"
    moe = ww.MoeExchange(
        comm,
        num_experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        layout="experts",
        alignment=16,
        buffers=2,
    )
    torch.manual_seed(0)
    up = (torch.randn(EXPERTS, HIDDEN, INNER) / HIDDEN**0.5).to(device, torch.bfloat16)
    down = (torch.randn(EXPERTS, INNER, HIDDEN) / INNER**0.5).to(device, torch.bfloat16)
    own_up, own_down = up[moe.local_experts], down[moe.local_experts]
    torch.manual_seed(1 + comm.rank)
    x = torch.randn(2, TOKENS, HIDDEN).to(device, torch.bfloat16)
    scores, ids = torch.randn(2, TOKENS, EXPERTS).to(device).topk(TOP_K)
    weights = scores.softmax(-1)

    def experts(got: ww.Dispatched) -> Tensor:
        ends = got.expert_offsets[1:]
        return grouped_mm(silu(grouped_mm(got.tokens, own_up, offs=ends)), own_down, offs=ends)

    first = moe.dispatch(x[0], ids[0], buffer=0)
    second_going = moe.dispatch_send(x[1], ids[1], buffer=1)
    first_coming = moe.combine_send(experts(first), first, weights=weights[0])  # The second's tokens arrive meanwhile.
    second = moe.dispatch_recv(second_going)
    second_coming = moe.combine_send(experts(second), second, weights=weights[1])  # Slow peers finish the first.
    out = torch.stack([moe.combine_recv(first_coming), moe.combine_recv(second_coming)])
    comm.synchronize()

    expected = sum((weights * (ids == e)).sum(-1, keepdim=True) * (silu(x @ up[e]) @ down[e]) for e in range(EXPERTS))
    return float((out - expected).abs().max())


if __name__ == "__main__":
    for rank, error in enumerate(ww.spawn(layer, RANKS)):
        assert error < 0.02, error
        print(f"rank {rank}: correct, within {error:.4f} of one device")
