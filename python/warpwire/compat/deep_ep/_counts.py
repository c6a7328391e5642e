"""Counts a batch before it moves, for the calls that return exactly the rows received."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpwire import InvalidArgument, Unsupported
from warpwire._arrays.torch import to_host
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._workspace import Room


def align(count: int, alignment: int) -> int:
    return -(-count // alignment) * alignment


def tally(link: Link, topk_idx: Tensor, num_experts: int, distinct: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens for each rank, those for each expert, and [tokens, ranks] bool.

    Args:
        distinct: Whether a token that names an expert twice counts once.
    """
    local = link.experts_per_rank(num_experts)
    if topk_idx.dim() != 2:
        raise InvalidArgument(f"topk_idx has shape {list(topk_idx.shape)}, but must have [tokens, top-k].")
    # Column 0 takes the skipped slots. A bad id is left for the dispatch to report, as a scatter would trap.
    columns = (topk_idx.long() + 1).clamp_(0, num_experts)
    hits = torch.zeros((len(topk_idx), num_experts + 1), dtype=torch.int32, device=link.device)
    ones = link.arange(2)[1].expand_as(columns)
    hits = (hits.scatter_(1, columns, 1) if distinct else hits.scatter_add_(1, columns, ones))[:, 1:]
    in_rank = hits.unflatten(1, (link.size, local)).any(2)
    return in_rank.sum(0, dtype=torch.int32), hits.sum(0, dtype=torch.int32), in_rank


class Census(NamedTuple):
    sent: Tensor
    """[sources, destinations] int32 on the host: the tokens."""
    room: Room
    tokens: int
    """That this rank receives."""
    per_expert: list[int]
    """Of this rank's experts, each rounded up to the alignment."""


def take_census(link: Link, tokens: int, per_rank: Tensor, per_expert: Tensor, alignment: int, expand: bool) -> Census:
    """Collective, and the host waits for it. With `expand` the room is for a row for each expert of a token."""
    if link.capturing():
        raise Unsupported(
            "A dispatch that returns exactly its rows makes the host wait, and cannot be captured. Pass "
            "num_worst_tokens or do_cpu_sync=False."
        )
    if alignment < 1 or per_rank.shape != (link.size,):
        raise InvalidArgument(
            f"expert_alignment={alignment} must be positive, and the shape of num_tokens_per_rank, "
            f"{list(per_rank.shape)}, must be [{link.size}]."
        )
    mine = torch.cat([per_rank.new_full((1,), tokens), per_rank, per_expert]).int()
    everyone = to_host(link.comm._core, link.comm.all_gather(mine[None]))
    batches, sent, experts = everyone.split([1, link.size, len(per_expert)], dim=1)
    received = sent.sum(0)
    groups = ((experts.sum(0) + alignment - 1) // alignment * alignment).view(link.size, -1)
    rows = groups.sum(1) if expand else received
    room = Room(int(batches.max()), int(rows.max()), counted=True)
    return Census(sent, room, int(received[link.rank]), groups[link.rank].tolist())
