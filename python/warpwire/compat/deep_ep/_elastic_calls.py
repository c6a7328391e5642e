"""`ElasticBuffer`'s dispatch and combine."""

from typing import Any

from torch import Tensor

from warpwire import InvalidArgument, Unsupported
from warpwire.compat.deep_ep._counts import align, take_census, tally
from warpwire.compat.deep_ep._ep_handle import Arrivals, EPHandle
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._rows import Bias, Mover, Route, Tokens
from warpwire.compat.deep_ep._workspace import Room
from warpwire.compat.deep_ep.utils.event import EventHandle, EventOverlap


def _route_of(handle: object) -> Route:
    if not isinstance(handle, EPHandle):
        raise InvalidArgument(f"handle is a {type(handle).__name__}, but must be an EPHandle.")
    return handle._route


def _require_fit(handle: EPHandle, do_expand: bool, **given: int | None) -> None:
    if do_expand != handle.do_expand:
        raise Unsupported(f"dispatch: do_expand={do_expand}, but the handle is of the other layout.")
    for name, value in given.items():
        if value not in (None, getattr(handle, name)):
            raise InvalidArgument(f"dispatch: {name}={value}, but the handle has {getattr(handle, name)}.")


class ElasticCalls:
    num_max_tokens_per_rank: int
    _link: Link
    _mover: Mover

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Returns the rows, their local ids (None with `do_expand`) and weights, a handle and an event.

        Args:
            handle: Sends the rows along an earlier dispatch's route, in place of `topk_idx`.
            do_cpu_sync: The host waits, and the arrays have exactly the rows received. The default with no handle.
            do_expand: A row for each expert of a token, in groups that start at multiples of `expert_alignment`.
        """
        if do_zero_padding and not do_expand:
            raise InvalidArgument("dispatch: do_zero_padding needs do_expand.")
        if (handle is None) == (topk_idx is None) or (handle is not None and do_cpu_sync):
            raise InvalidArgument("dispatch: pass either topk_idx, or a handle and no do_cpu_sync.")
        form: Any = {"columns": bool(use_tma_aligned_col_major_sf), "zero_unused": bool(do_zero_padding)}
        totals, most, expand = cumulative_local_expert_recv_stats, num_max_tokens_per_rank, bool(do_expand)
        with self._link.call(async_with_compute_stream, previous_event) as call:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            if handle is not None:
                route = _route_of(handle)
                given = {"num_experts": num_experts, "expert_alignment": expert_alignment}
                _require_fit(handle, expand, **given, num_max_tokens_per_rank=most)
                received = self._mover.dispatch(route, x, None, topk_weights, **form)
            else:
                assert topk_idx is not None
                most = self.num_max_tokens_per_rank if most is None else most
                alignment = 1 if expert_alignment is None else expert_alignment
                sync = do_cpu_sync is None or bool(do_cpu_sync)
                route, rows, per_expert = self._plan(topk_idx, num_experts, most, alignment, num_sms, sync, expand)
                # The handle tells each expanded row's slot from its token's ids.
                extra = topk_idx if expand else None
                received = self._mover.dispatch(route, x, topk_idx, topk_weights, extra=extra, **form)
                got, keep = received.got, received.keep
                arrivals = Arrivals(
                    keep(got.count),
                    keep(got.source[: route.rows]),
                    keep(got.expert_counts),
                    keep(got.expert_offsets),
                    keep(got.expert_ends if expand else got.source_offsets[1:]),
                    None if got.extra is None else keep(got.extra[: route.rows]),
                )
                handle = EPHandle(
                    self._link, route, arrivals, keep(topk_idx) if do_handle_copy else topk_idx,
                    expert_alignment=alignment, max_tokens=most, num_sms=num_sms, rows=rows, per_expert=per_expert,
                )  # fmt: skip
                if totals is not None:
                    totals.add_(arrivals.expert_counts)
                call.shares(topk_idx, totals, arrivals, handle.topk_idx)
            call.shares(x, topk_weights, received[:3], route.record)
        if topk_idx is not None:
            handle._ready = call.event.event
        return received.x, received.ids, received.weights, handle, call.event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's plain sum with `bias`, each slot's value of `topk_weights`, and an event."""
        route = _route_of(handle)
        with self._link.call(async_with_compute_stream, previous_event) as call:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            weights = None if topk_weights is None else self._mover.combine_slots(route, topk_weights)
            out = self._mover.combine(route, x, bias)
            call.shares(x, topk_weights, bias, out, weights, route.record)
        return out, weights, call.event

    def _plan(
        self, ids: Tensor, num_experts: int | None, most: int, alignment: int, num_sms: int, sync: bool, expand: bool
    ) -> tuple[Route, tuple[int, int], list[int]]:
        """The route, the rows of the plain and the expanded layout, and with `sync` each expert's."""
        if num_experts is None or alignment < 1 or most < max(len(ids), 1):
            raise InvalidArgument(
                f"dispatch: num_experts={num_experts} and expert_alignment={alignment} must be positive, and "
                f"num_max_tokens_per_rank={most} too, and at least the {len(ids)} tokens."
            )
        link, top_k = self._link, ids.shape[-1]
        local = link.experts_per_rank(num_experts)
        options: dict[str, Any] = {"num_experts": num_experts, "top_k": top_k, "blocks": num_sms or None}
        options |= {"layout": "experts", "alignment": alignment} if expand else {"local_ids": True}
        if sync:
            per_rank, per_expert, _ = tally(link, ids, num_experts, distinct=True)
            census = take_census(link, len(ids), per_rank, per_expert, alignment, expand)
            rows = census.tokens, sum(census.per_expert)
            return Route(options, census.room, rows[expand]), rows, census.per_expert
        tokens = link.size * most
        rows = tokens, align(tokens * min(top_k, local) + (alignment - 1) * local, alignment)
        # Powers of two keep the exchanges few, whatever bounds the calls name.
        room = 1 << (most - 1).bit_length()
        if most <= self.num_max_tokens_per_rank:
            room = min(room, self.num_max_tokens_per_rank)
        return Route(options, Room(room), rows[expand], bound=most), rows, []
