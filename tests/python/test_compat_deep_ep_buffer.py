"""`deep_ep.Buffer` in throughput mode, called as vLLM and SGLang call it."""

import pytest
import torch

import warpwire as ww
from deep_ep_batches import (
    EXPERTS,
    HIDDEN,
    MOST,
    SIZES,
    Batch,
    device_of,
    eager_and_replayed,
    integers,
    run_experts,
    same,
)
from support import raises, ranks_that_say, torchrun
from warpwire.compat.deep_ep import Buffer, Config


def check_layout(batch, per_rank, per_expert, in_rank):
    ids = batch.ids[batch.rank].tolist()
    goes = [[any(e // batch.local == rank for e in row) for rank in range(batch.size)] for row in ids]
    same(in_rank, torch.tensor(goes, dtype=torch.bool).view(-1, batch.size))
    same(per_rank, integers([sum(row[rank] for row in goes) for rank in range(batch.size)]))
    same(per_expert, integers([sum(row.count(expert) for row in ids) for expert in range(EXPERTS)]))


def dispatch(buffer, x, ids, weights, **options):
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank")
    layout = dict(zip(names, buffer.get_dispatch_layout(ids, EXPERTS), strict=False))
    return buffer.dispatch(x, **layout, **{"topk_idx": ids, "topk_weights": weights} | options)


def like_vllm_with_two_micro_batches(comm):
    buffer = Buffer(
        group=comm, num_nvl_bytes=1 << 20, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=1,
        explicitly_destroy=True,
    )  # fmt: skip
    for seed in range(len(SIZES)):
        flying = []
        for batch in (Batch(comm, SIZES[seed], seed), Batch(comm, SIZES[seed - 1], seed + 5)):
            x, ids, weights = batch.inputs()
            before = buffer.capture()
            per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
                topk_idx=ids, num_experts=EXPERTS, previous_event=before, async_finish=False,
                allocate_on_comm_stream=False,
            )  # fmt: skip
            assert per_node is None and event.event is None
            check_layout(batch, per_rank, per_expert, in_rank)
            *got, counts, handle, event = buffer.dispatch(
                x=x, handle=None, num_tokens_per_rank=per_rank, num_tokens_per_rdma_rank=per_node,
                is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, topk_idx=ids, topk_weights=weights,
                expert_alignment=1, config=Buffer.get_dispatch_config(comm.size), previous_event=before,
                async_finish=True, allocate_on_comm_stream=False,
            )  # fmt: skip
            assert counts == batch.counts() and event.event is not None
            flying.append((batch, got, handle, event))
        for batch, got, handle, event in flying:
            event.current_stream_wait()
            batch.check_tokens_layout(*got)
            y = run_experts(batch, *got)
            out, _, event = buffer.combine(
                x=y, handle=handle, topk_weights=None, config=Buffer.get_combine_config(comm.size),
                previous_event=buffer.capture(), async_finish=True, allocate_on_comm_stream=False,
            )  # fmt: skip
            event.current_stream_wait()
            same(out, batch.sums(by_rank=True))
    buffer.destroy()


def like_sglang_in_fp8(comm):
    config = Config(num_sms=8, num_max_nvl_chunked_send_tokens=4, num_max_nvl_chunked_recv_tokens=16)
    sizes = [
        hint(2 * HIDDEN, comm.size) for hint in (config.get_nvl_buffer_size_hint, config.get_rdma_buffer_size_hint)
    ]
    buffer = Buffer(
        comm, *sizes, low_latency_mode=False, num_qps_per_rank=Buffer.num_sms, allow_mnnvl=True, use_fabric=True
    )

    def step(batch, codes, scales, ids, weights):
        overlap = {"async_finish": True, "allocate_on_comm_stream": True}
        x = codes, scales.T.contiguous().T
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            ids, EXPERTS, previous_event=Buffer.capture(), **overlap
        )
        *got, counts, handle, event = buffer.dispatch(
            x, topk_idx=ids, topk_weights=weights, num_tokens_per_rank=per_rank, num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, previous_event=event, expert_alignment=128,
            config=config, **overlap,
        )  # fmt: skip
        event.current_stream_wait()
        y = run_experts(batch, *got)
        out, _, event = buffer.combine(y, handle, previous_event=Buffer.capture(), config=config, **overlap)
        event.current_stream_wait()
        return got, counts, out

    for batch, (got, counts, out) in eager_and_replayed(comm, step, fp8=True, capturable=False):
        batch.check_tokens_layout(*got)
        assert counts == batch.counts(128)
        same(out, batch.sums(by_rank=True))
    buffer.destroy()


def with_worst_case_rows(comm, with_weights=True):
    buffer, worst = Buffer(comm, 4 << 20), comm.size * MOST

    def step(batch, x, ids, weights):
        *got, counts, handle, _ = dispatch(buffer, x, ids, weights, num_worst_tokens=worst)
        assert counts == []
        y, ids = run_experts(batch, *got), got[1].clone()
        got[1].zero_()  # Engines rewrite the ids in place.
        out, shares, _ = buffer.combine(y, handle, got[2] if with_weights else None)
        return ids, out, *([shares] if with_weights else [])

    for batch, (ids, out, *shares) in eager_and_replayed(comm, step):
        assert len(ids) == worst and (ids[len(batch.arriving) :] == -1).all()
        same(out, batch.sums(by_rank=True))
        if with_weights:
            same(shares[0], batch.weights[comm.rank] * (batch.ids[comm.rank] >= 0))
    buffer.destroy()


def as_in_training(comm):
    """A handle and its tensors outlive later dispatches, and the growth of the workspace."""
    buffer, batch = Buffer(comm), Batch(comm, SIZES[0], 0)
    *codes, ids, weights = batch.inputs(fp8=True)
    *got, _, handle, _ = dispatch(buffer, tuple(codes), ids, weights)
    large = Batch(comm, (400, 3, 300), 1)
    large.check_tokens_layout(*dispatch(buffer, *large.inputs())[:3])
    batch.check_tokens_layout(*got)
    x = batch.inputs()[0]
    again, *nothing, _ = buffer.dispatch(x, handle=handle)
    batch.check_rows(again, batch.arriving)
    assert nothing == [None] * 4
    same(handle[0][:, comm.rank], integers([sum(r <= last for r, _ in batch.arriving) for last in range(comm.size)]))

    reached = integers([len({e // batch.local for e in row if e >= 0}) for row in ids.tolist()]).view(-1, 1)
    bias = torch.full_like(x, 2), torch.full_like(x, 3)
    out, ones, _ = buffer.combine(again, handle, torch.ones_like(got[2]), bias)
    same(out, (batch.xs[comm.rank].float().nan_to_num() * reached + 5).bfloat16())
    same(ones, reached.float().expand(ids.shape))

    rows, no_ids, no_weights, counts, handle, _ = dispatch(buffer, x, ids, None, topk_idx=None)
    batch.check_rows(rows, batch.arriving)
    assert (no_ids, no_weights, counts) == (None, None, batch.counts())
    same(buffer.combine(rows, handle)[0], (batch.xs[comm.rank].float().nan_to_num() * reached).bfloat16())

    with raises(ww.InvalidArgument, "neither topk_idx"):
        buffer.dispatch(x, handle=handle, topk_idx=ids)
    with raises(ww.InvalidArgument, "num_experts=13", "3 ranks"):
        buffer.get_dispatch_layout(ids, 13)
    with raises(ww.InvalidArgument, "handle is a tuple"):
        buffer.combine(rows, ())
    buffer.destroy()
    buffer.destroy()


@pytest.mark.parametrize(
    "case", [like_vllm_with_two_micro_batches, like_sglang_in_fp8, with_worst_case_rows, as_in_training]
)
def test_throughput_mode(ranks, case):
    ranks(3, case)


def test_unused_ids_are_blank_again_after_the_caller_wrote_them(ranks):
    ranks(3, with_worst_case_rows, False)


def after_an_exchange_that_lends_its_ids(comm):
    shape = {"num_experts": 2, "top_k": 1, "hidden": 4, "max_tokens": 4, "dtype": "f32"}
    window = comm.allocate(ww.MoeExchange.bytes_needed(1, **shape))
    lender, other = (ww.MoeExchange(comm, **shape, memory=window) for _ in range(2))
    lender._core.let_ids_be_written()
    device = device_of(comm)
    x, ids = torch.ones(1, 4, device=device), torch.ones(1, 1, dtype=torch.int64, device=device)
    lender.dispatch(x, ids).expert_ids.zero_()
    assert other.dispatch(x, ids).expert_ids.flatten().tolist() == [1, -1, -1, -1]


def test_another_exchange_in_the_window_blanks_them_too(ranks):
    ranks(1, after_an_exchange_that_lends_its_ids)


def count_by_node(comm):
    buffer, batch = Buffer(comm), Batch(comm, SIZES[0], 0)
    x, ids, weights = batch.inputs()
    nodes = [{e >= 8 for e in row if e >= 0} for row in ids.tolist()]
    same(buffer.get_dispatch_layout(ids, EXPERTS)[1], integers([sum(n in row for row in nodes) for n in (0, 1)]))
    got = dispatch(buffer, x, ids, weights)
    if comm.backend != "cpu":
        # A copy to pageable memory would hold the driver, which the proxy needs over TCP.
        torch.cuda.current_stream().synchronize()
    batch.check_tokens_layout(*got[:3])
    buffer.destroy()


def test_across_nodes_the_layout_counts_the_tokens_for_each(ranks):
    ranks(3, count_by_node, nodes=["a", "a", "b"])


def test_an_unchanged_program_runs_on_its_process_group(backend, scripts, monkeypatch):
    monkeypatch.setenv("WARPWIRE_COMPAT", "deep_ep")
    if backend == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = scripts.write("""
        import importlib.metadata, importlib.util, os, site
        # As Python does for site-packages, but not for a package on PYTHONPATH.
        site.addsitedir(os.path.dirname(importlib.util.find_spec("_warpwire_compat").origin))
        import torch, torch.distributed as dist
        import deep_ep
        from deep_ep.utils import EventOverlap

        assert importlib.metadata.version("deep_ep") == deep_ep.__version__
        dist.init_process_group("gloo")
        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        group, x = dist.group.WORLD, torch.randn(4, 64, dtype=torch.bfloat16)
        ids, weights = torch.tensor([[0, 1]] * 4), torch.ones(4, 2)
        old, new = deep_ep.Buffer(group), deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=4, hidden=64)
        rows, _, handle, event, _ = old.low_latency_dispatch(x, ids, 4, 2, use_fp8=False)
        assert torch.equal(old.low_latency_combine(rows, ids, weights, handle)[0], 2 * x)
        rows, _, _, handle, event = new.dispatch(x, ids, num_experts=2)
        assert torch.equal(new.combine(rows, handle)[0], 2 * x) and isinstance(event, EventOverlap)
        old.destroy(), new.destroy()
        os.write(1, f"rank {old.rank}: correct\\n".encode())
        os._exit(0)  # gloo's threads can abort an orderly exit.
    """)
    assert ranks_that_say("correct", torchrun(2, program)) == [0, 1]
