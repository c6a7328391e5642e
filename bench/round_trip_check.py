"""The data of a MoE round trip, and a check of every element that allows rows in any order and with gaps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

EXPERTS, TOP_K, HIDDEN, SCALES = 256, 8, 7168, 56


class Rows(NamedTuple):
    x: torch.Tensor  # FP8, as bytes.
    scales: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True)
class Buffers:
    """One rank's arrays in one library. A row is in use if one of its ids is not -1."""

    received: Rows
    y: torch.Tensor
    out: torch.Tensor
    masked: bool
    """The library itself sets ids to -1, in unused rows and other ranks' slots, and the weights there to 0."""


class Workload:
    """All ranks' tokens, with distinct and uniform experts. A token's first scale is its number."""

    def __init__(self, ranks: int, tokens: int, device: torch.device) -> None:
        self.ranks, self.tokens, self.device = ranks, tokens, device
        total = ranks * tokens
        torch.manual_seed(tokens)
        self.all = Rows(
            torch.randint(256, (total, HIDDEN), dtype=torch.uint8, device=device),
            torch.rand(total, SCALES).to(device),
            torch.rand(total, EXPERTS).topk(TOP_K).indices.int().to(device),
            torch.rand(total, TOP_K).to(device),
        )
        self.all.scales[:, 0] = torch.arange(total).float()
        self.sent = [Rows(*(array.split(tokens)[rank].clone() for array in self.all)) for rank in range(ranks)]

    def new_results(self, rows: int) -> list[torch.Tensor]:
        return [torch.empty(rows, HIDDEN, dtype=torch.bfloat16, device=self.device) for _ in range(self.ranks)]

    def faults(self, buffers: Mapping[int, Buffers], run: Callable[[], object]) -> list[str]:
        """Poisons the buffers, gives the experts new results, calls `run`, and says what is wrong after it.

        The results stay where they are however the rows move, so `run` may make any number of round trips.
        """
        for each in buffers.values():
            each.received.x.fill_(0xFF)
            each.received.scales.fill_(-1)
            if not each.masked:
                each.received.ids.fill_(-1)
                each.received.weights.fill_(-1)
            # Integers, whose sums are exact in bf16 in any order.
            each.y.random_(-31, 32)
            each.out.fill_(float("nan"))
        run()

        faults: list[str] = []
        sums = torch.zeros(self.ranks * self.tokens, HIDDEN, dtype=torch.bfloat16, device=self.device)
        for rank, each in buffers.items():
            local = self.all.ids // (EXPERTS // self.ranks) == rank
            due = local.any(1).nonzero().flatten()
            used = (each.received.ids != -1).any(1).nonzero().flatten()
            numbers, order = each.received.scales[used, 0].sort()
            if not torch.equal(numbers, due.float()):
                return [*faults, f"rank {rank} has {len(used)} rows, which are not its {len(due)} tokens"]
            rows, expected = used[order], self.all
            if each.masked:
                expected = expected._replace(ids=self.all.ids.where(local, -1), weights=self.all.weights * local)
            for name, got, wanted in zip(Rows._fields, each.received, expected, strict=True):
                if not torch.equal(got[rows], wanted[due]):
                    faults.append(f"rank {rank} has wrong {name}")
            sums[due] += each.y[rows]
        for rank, wanted in enumerate(sums.split(self.tokens)):
            if not torch.equal(buffers[rank].out, wanted):
                faults.append(f"rank {rank} has wrong sums")
        return faults
