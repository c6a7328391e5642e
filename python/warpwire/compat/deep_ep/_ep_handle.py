"""`ElasticBuffer`'s handle. Its tensors are worked out when they are read, so a graph pays only for those in use."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._rows import Route
from warpwire.compat.deep_ep.utils.event import EventHandle


class Arrivals(NamedTuple):
    """The arrays of a `Dispatched` that a handle needs."""

    rows_in_use: Tensor
    source: Tensor
    expert_counts: Tensor
    expert_offsets: Tensor
    ends: Tensor
    """Of each expert's rows in the expanded layout, and else of each rank's."""
    token_ids: Tensor | None
    """In the expanded layout, [rows, top-k]: all ids of each row's token."""


class _Derived:
    """Like a property, but a program may assign to it. It is not cached, as each replay of a graph changes it."""

    def __init__(self, derive: Callable[["EPHandle"], Tensor]) -> None:
        self._derive, self.__doc__ = derive, derive.__doc__

    def __get__(self, handle: "EPHandle | None", owner: type) -> "Tensor | _Derived":
        if handle is None:
            return self
        if handle._ready is not None:
            handle._ready.current_stream_wait()
        return self._derive(handle)


class EPHandle:
    """What `ElasticBuffer.dispatch` returns for `combine`, and for later dispatches along the same route.

    Attributes:
        num_recv_tokens, num_expanded_tokens: The rows of the two layouts. Without `do_cpu_sync`, their worst cases.
        num_recv_tokens_per_expert_list: Each rounded up to `expert_alignment`. Empty without `do_cpu_sync`.
    """

    def __init__(
        self,
        link: Link,
        route: Route,
        arrivals: Arrivals,
        topk_idx: Tensor,
        *,
        expert_alignment: int,
        max_tokens: int,
        num_sms: int,
        rows: tuple[int, int],
        per_expert: list[int],
    ) -> None:
        self._link, self._route, self._arrivals = link, route, arrivals
        self._ready: EventHandle | None = None
        self.do_expand = arrivals.token_ids is not None
        self.num_experts: int = route.options["num_experts"]
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = max_tokens
        self.num_sms = num_sms
        self.topk_idx = topk_idx
        self.num_recv_tokens, self.num_expanded_tokens = rows
        self.num_recv_tokens_per_expert_list = per_expert
        self.num_unaligned_recv_tokens_per_expert = arrivals.expert_counts
        # Where DeepEP's kernels stage each token. Nothing is staged here.
        self.dst_buffer_slot_idx = arrivals.expert_counts[:0]

    @_Derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """[local experts] int32: where each group's rows end, or unexpanded the running sum of the aligned counts."""
        counts, offsets, alignment = self._arrivals.expert_counts, self._arrivals.expert_offsets, self.expert_alignment
        if self.do_expand:
            return self._arrivals.ends
        if alignment == 1:
            return offsets[1:]
        return ((counts + (alignment - 1)) // alignment * alignment).cumsum(0, dtype=torch.int32)

    @_Derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """[ranks] int32: the running sum of the tokens that came from each."""
        if self.do_expand:
            return self._tokens_up_to(self._keys()[0]).view(self._link.size, -1)[:, -1].contiguous()
        return self._arrivals.ends

    @_Derived
    def recv_src_metadata(self) -> Tensor:
        """[num_recv_tokens, 2 + top-k] int32: rank * most tokens + token, -1, and each slot's expanded row or -1."""
        keys, in_use, experts = self._keys()
        tokens, ids = self.num_recv_tokens, self._arrivals.token_ids
        values = keys.new_full((len(keys), 2 + self.topk_idx.shape[1]), -1)
        values[:, 0] = keys
        if ids is None:
            return values.masked_fill_(~in_use[:, None], -1)
        first = self._link.rank * len(self._arrivals.expert_counts)
        values[:, 2:] = torch.where(ids == first + experts[:, None], self._link.arange(len(keys))[:, None], -1)
        # A token's rows merge into one line, and those not in use go to a line that is cut off.
        lines = torch.where(in_use, self._tokens_up_to(keys)[keys * in_use] - 1, tokens)
        merged = values.new_full((tokens + 1, values.shape[1]), -1)
        return merged.scatter_reduce_(0, lines.long()[:, None].expand_as(values), values, "amax")[:-1]

    def _keys(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: its token's number in the job or else the one past all, whether it is in use, and its group."""
        count, source, _, offsets, ends, _ = self._arrivals
        rows = self._link.arange(len(source))
        groups = torch.searchsorted(offsets[1:-1], rows, right=True)
        in_use = rows < (ends[groups] if self.do_expand else count)
        most = self.num_max_tokens_per_rank
        return torch.where(in_use, source[:, 0] * most + source[:, 1], self._link.size * most), in_use, groups

    def _tokens_up_to(self, keys: Tensor) -> Tensor:
        """For each token of the job, how many have come here up to and with it."""
        came = keys.new_zeros(self._link.size * self.num_max_tokens_per_rank + 1)
        return came.scatter_(0, keys.long(), 1)[:-1].cumsum(0, dtype=torch.int32)
