"""`Buffer`'s throughput mode: layout "tokens", with local ids."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from warpwire import InvalidArgument, Unsupported
from warpwire.compat.deep_ep._config import MOST_TOP_K, Config
from warpwire.compat.deep_ep._counts import take_census, tally
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._rows import Bias, Mover, Route, Tokens, split
from warpwire.compat.deep_ep._workspace import Room
from warpwire.compat.deep_ep.utils.event import EventOverlap


@dataclass(eq=False)
class ThroughputHandle:
    """Of DeepEP's tuple it has the first item, [sources, destinations]: the tokens from that source and lower ones."""

    route: Route
    sent: Tensor | None
    device: torch.device

    def __getitem__(self, index: int) -> Tensor:
        if index != 0 or self.sent is None:
            raise Unsupported("Of a throughput handle only item 0 can be read, and not after num_worst_tokens.")
        return self.sent.cumsum(0, dtype=torch.int32).to(self.device)


def _route_of(handle: object) -> Route:
    if not isinstance(handle, ThroughputHandle):
        raise InvalidArgument(f"handle is a {type(handle).__name__}, but must be what Buffer.dispatch returned.")
    return handle.route


class ThroughputCalls:
    num_sms: ClassVar[int]
    _link: Link
    _mover: Mover

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """The tokens for each rank, each node (None on one) and each expert, [tokens, ranks] bool, and an event."""
        link, per_node = self._link, None
        with link.call(async_finish, previous_event) as call:
            per_rank, per_expert, in_rank = tally(link, topk_idx, num_experts, distinct=False)
            if len(link.nodes) > 1:
                in_nodes = [torch.stack([in_rank[:, rank] for rank in node]).any(0) for node in link.nodes]
                per_node = torch.stack(in_nodes).sum(1, dtype=torch.int32)
            call.shares(topk_idx, per_rank, per_node, per_expert, in_rank)
        return per_rank, per_node, per_expert, in_rank, call.event

    def dispatch(
        self,
        x: Tokens,
        handle: ThroughputHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Any, Any, Any, Any, EventOverlap]:
        """Returns the rows, their local ids and weights, a list of each expert's count, a handle and an event.

        Args:
            handle: Sends the rows along an earlier dispatch's route. Only they and the event are then returned.
            num_worst_tokens: The rows to return, with no wait for the host and an empty list. It is the same on all
                ranks, and at least what any of them sends.
        """
        link = self._link
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise InvalidArgument("dispatch: with a handle, pass neither topk_idx nor topk_weights.")
            with link.call(async_finish, previous_event) as call:
                route = _route_of(handle)
                rows = self._mover.dispatch(route, x, None, None).x
                call.shares(x, rows, route.record)
            return rows, None, None, None, None, call.event
        if num_tokens_per_rank is None or is_token_in_rank is None or num_tokens_per_expert is None:
            raise InvalidArgument("dispatch: pass a handle, or the three tensors from get_dispatch_layout.")
        if topk_idx is None and topk_weights is not None:
            raise InvalidArgument("dispatch: topk_weights need topk_idx.")
        link.experts_per_rank(len(num_tokens_per_expert))

        with link.call(async_finish, previous_event) as call:
            ids = self._ranks_as_ids(is_token_in_rank) if topk_idx is None else topk_idx
            options = {
                "num_experts": link.size if topk_idx is None else len(num_tokens_per_expert),
                "top_k": ids.shape[-1],
                "local_ids": True,
                "blocks": (self.num_sms if config is None else config.num_sms) or None,
            }
            if num_worst_tokens:
                route = Route(options, Room(num_worst_tokens, num_worst_tokens), num_worst_tokens)
                sent, per_expert = None, list[int]()
            else:
                counts = num_tokens_per_rank, num_tokens_per_expert
                sent, room, tokens, per_expert = take_census(link, len(split(x)[0]), *counts, expert_alignment, False)
                route = Route(options, room, tokens)
            rows, local_ids, weights, *_ = self._mover.dispatch(route, x, ids, topk_weights)
            local_ids = None if topk_idx is None else local_ids
            call.shares(x, topk_idx, topk_weights, num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert)
            call.shares(rows, local_ids, weights)
        return rows, local_ids, weights, per_expert, ThroughputHandle(route, sent, link.device), call.event

    def combine(
        self,
        x: Tensor,
        handle: ThroughputHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's sum over the ranks of `x` and `bias`, the same sum of `topk_weights`, and an event."""
        route = _route_of(handle)
        with self._link.call(async_finish, previous_event) as call:
            out = self._mover.combine(route, x, bias)
            weights = None if topk_weights is None else self._mover.combine(route, topk_weights)
            call.shares(x, topk_weights, bias, out, weights, route.record)
        return out, weights, call.event

    def _ranks_as_ids(self, is_token_in_rank: Tensor) -> Tensor:
        """With no ids, each rank stands for one expert."""
        if (ranks := self._link.size) > MOST_TOP_K:
            raise Unsupported(f"dispatch: {ranks} ranks need topk_idx. Without it there may be {MOST_TOP_K}.")
        return torch.where(is_token_in_rank, self._link.arange(ranks), -1).contiguous()
