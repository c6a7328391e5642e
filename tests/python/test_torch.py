"""warpwire.torch against the same layers in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpwire as ww
import warpwire.torch as wt
from support import raises

HIDDEN, TOP_K, MOST = 16, 3, 6


class Layers(nn.Module):
    """Two MoE layers. With an exchange they share it, and hold only this rank's experts."""

    def __init__(self, num_experts, moe=None):
        super().__init__()
        torch.manual_seed(1)
        self.routers = nn.ModuleList(nn.Linear(HIDDEN, num_experts) for _ in range(2))
        groups = [[nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh()) for _ in range(num_experts)] for _ in range(2)]
        self.layers = nn.ModuleList(
            Plain(group) if moe is None else wt.ExpertParallel(moe, [group[e] for e in moe.local_experts])
            for group in groups
        )

    def forward(self, x, ids):
        for router, layer in zip(self.routers, self.layers, strict=True):
            x = x + layer(x, ids, router(x).softmax(-1).gather(1, ids.clamp(min=0)))
            ids = torch.where(ids < 0, ids, (ids + 1) % router.out_features)
        return x


class Plain(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(self, x, ids, weights):
        return sum((weights * (ids == e)).sum(1, keepdim=True) * expert(x) for e, expert in enumerate(self.experts))


def make_batch(comm, rank, tokens, num_experts):
    """Slots may be skipped or repeated."""
    random = torch.Generator().manual_seed(100 * rank + tokens)
    x = torch.randn(tokens, HIDDEN, generator=random).to(comm.backend).requires_grad_()
    ids = torch.randint(-1, num_experts, (tokens, TOP_K), generator=random).to(comm.backend)
    return x, ids


def make_exchange(comm, num_experts, **options):
    shape = {"num_experts": num_experts, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MOST, "dtype": "f32"}
    return ww.MoeExchange(comm, **shape | options)


def gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def compare(comm, moe, model, call, num_experts, tokens):
    plain = Layers(num_experts).to(comm.backend)
    model.zero_grad()
    x, ids = make_batch(comm, comm.rank, tokens[comm.rank], num_experts)
    out = call(x, ids)
    out.square().sum().backward()
    comm.synchronize()

    # This rank's batch comes first, as only the experts' gradients are sums over all ranks.
    for rank in sorted(range(comm.size), key=lambda rank: rank != comm.rank):
        their_x, their_ids = make_batch(comm, rank, tokens[rank], num_experts)
        expected = plain(their_x, their_ids)
        expected.square().sum().backward()
        if rank == comm.rank:
            torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(x.grad, their_x.grad, rtol=1e-4, atol=1e-4)
            for ours, theirs in zip(model.routers.parameters(), plain.routers.parameters(), strict=True):
                torch.testing.assert_close(gradient(ours), theirs.grad, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(model.layers, plain.layers, strict=True):
        for expert, number in zip(ours.experts.values(), moe.local_experts, strict=True):
            for mine, whole in zip(expert.parameters(), theirs.experts[number].parameters(), strict=True):
                torch.testing.assert_close(mine.grad, whole.grad, rtol=1e-4, atol=1e-4)


def train(comm, num_experts, batches, options):
    torch._dynamo.reset()
    moe = make_exchange(comm, num_experts)
    model = Layers(num_experts, moe).to(comm.backend)
    call = model if options is None else torch.compile(model, fullgraph=True, **options)
    for tokens in batches:
        compare(comm, moe, model, call, num_experts, tokens)


@pytest.mark.parametrize(("size", "num_experts"), [(1, 4), (3, 7), (4, 3)])
def test_outputs_and_gradients_equal_those_of_one_process(ranks, size, num_experts):
    ranks(size, train, num_experts, [(6, 0, 3, 1), (2, 5, 0, 6), (0, 0, 0, 0)], None)


@pytest.mark.slow
def test_they_do_when_traced_with_any_number_of_tokens(ranks):
    ranks(2, train, 4, [(6, 2), (3, 5), (4, 4)], {"backend": "aot_eager", "dynamic": True})


@pytest.mark.slow
def test_they_do_when_compiled_and_a_rank_is_idle(ranks):
    ranks(2, train, 2, [(5, 0)], {})


@pytest.mark.gpu
def test_they_do_when_the_compiler_makes_graphs(ranks):
    ranks(2, train, 2, [(5, 3)] * 4, {"mode": "reduce-overhead"})


def checkpoint_and_compile(comm, backend):
    torch._dynamo.reset()
    moe = make_exchange(comm, 2)
    model = Layers(2, moe).to(comm.backend)
    call = torch.compile(lambda x, ids: checkpoint(model, x, ids, use_reentrant=False), fullgraph=True, backend=backend)
    compare(comm, moe, model, call, 2, (5, 3))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_they_do_under_a_compiled_checkpoint(ranks, compiler):
    ranks(2, checkpoint_and_compile, compiler)


def train_one_ranks_experts(comm):
    moe = make_exchange(comm, 2, dtype="bf16")
    layer = copy.deepcopy(wt.ExpertParallel(moe, [nn.Linear(HIDDEN, HIDDEN, device=comm.backend)]))
    assert set(layer.state_dict()) == {f"experts.{comm.rank}.weight", f"experts.{comm.rank}.bias"}
    layer.requires_grad_(comm.rank == 0)
    x, ids = make_batch(comm, comm.rank, 4, 2)
    with torch.autocast(comm.backend, torch.bfloat16):
        out = layer(x.detach(), ids, torch.ones(ids.shape, device=comm.backend))
    out.sum().backward()
    comm.synchronize()
    if comm.rank == 0:
        slots = sum(int((make_batch(comm, rank, 4, 2)[1] == 0).sum()) for rank in range(2))
        assert (layer.experts["0"].bias.grad == slots).all()


def test_a_rank_with_frozen_experts_takes_part_under_autocast(ranks):
    ranks(2, train_one_ranks_experts)


def drop_results(comm):
    torch._dynamo.reset()
    moe = make_exchange(comm, 2)
    x, ids = make_batch(comm, comm.rank, 4, 2)

    def step(x):
        first, second = wt.dispatch(moe, x, ids), wt.dispatch(moe, x, ids)
        wt.combine(moe, first.tokens, first)
        return wt.combine(moe, 2 * second.tokens, second)

    with torch.no_grad():
        out = (torch.compile(step, fullgraph=True) if comm.rank == 0 else step)(x)
    comm.synchronize()
    torch.testing.assert_close(out, 2 * x * sum((ids == e).any(1, keepdim=True) for e in range(2)))


@pytest.mark.slow
def test_the_compiler_keeps_calls_that_are_repeated_or_unused(ranks):
    ranks(2, drop_results)


def assert_fakes_match(moe, *tensors):
    rest = moe._number, *wt._ops.describe(moe, tensors[0])
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = torch.ops.warpwire.dispatch(*(t if t is None else mode.from_tensor(t) for t in tensors), *rest)
    reals = torch.ops.warpwire.dispatch(*tensors, *rest)
    assert [(t.shape, t.dtype, t.stride()) for t in fakes] == [(t.shape, t.dtype, t.stride()) for t in reals]


def check_ops(comm):
    moe = make_exchange(comm, 4, dtype="fp8_e4m3", scale_bytes=8)
    x, ids = make_batch(comm, 0, 4, 4)
    x, scales = x.detach().to(torch.float8_e4m3fn), torch.rand(4, 2, device=comm.backend)
    ids[0] = 1
    ids[1:3] = -1
    assert_fakes_match(moe, x, ids, None, scales, None)

    plain = moe.dispatch(x, ids, scales=scales)
    plain.tokens.view(torch.uint8).fill_(255)
    plain.scales.fill_(torch.nan)
    got = wt.dispatch(moe, x.view(torch.uint8).T.contiguous().T.view(x.dtype), ids, scales=scales)
    moe.dispatch(x[:0], ids[:0])
    used = (ids >= 0).any(1)
    count = int(used.sum())
    assert (int(got.count), got.weights) == (count, None)
    assert torch.equal(got.tokens[:count].float(), x.float()[used]) and torch.equal(got.scales[:count], scales[used])
    assert not got.tokens[count:].float().any() and not got.scales[count:].any() and not got.source[count:].any()

    y = torch.ones(moe.capacity, HIDDEN, dtype=torch.bfloat16, device=comm.backend, requires_grad=True)
    out = wt.combine(moe, y, got)
    assert torch.equal(out[:, 0] == 1, used)
    with raises(ww.Unsupported, "fp8_e4m3"):
        out.sum().backward()


def test_results_are_copies_with_blank_unused_rows_and_the_shapes_that_tracing_expects(ranks):
    ranks(1, check_ops)


def check_layouts_ops(comm):
    x, ids = make_batch(comm, 0, 4, 4)
    x, weights = x.detach(), torch.rand(ids.shape, device=comm.backend)
    for layout in ("tokens", "experts", "experts_padded"):
        for quantize, order in [("mxfp4", "row"), ("mxfp8", "column"), ("fp8_block128_ue8m0", "column")]:
            moe = make_exchange(
                comm, 4, hidden=16 * 40, layout=layout, quantize=quantize, scale_order=order, extra_bytes=24
            )
            assert_fakes_match(moe, x.repeat(1, 40), ids, weights, None, ids)
            copied, plain = (
                call(x.repeat(1, 40), ids, weights, extra=ids) for call in (partial(wt.dispatch, moe), moe.dispatch)
            )
            used = copied.tokens.view(torch.uint8).any(-1)
            assert used.sum() == plain.count
            for name in ("tokens", "scales", "extra", "weights", "source"):
                ours, theirs = getattr(copied, name), getattr(plain, name)
                assert ours.stride() == theirs.stride() and torch.equal(ours.double()[used], theirs.double()[used])
    with raises(ww.Unsupported, "quantize"):
        wt.dispatch(moe, x.repeat(1, 40).requires_grad_(), ids, extra=ids)


def test_they_are_in_every_layout_and_when_quantised(ranks):
    ranks(1, check_layouts_ops)


def train_in_layout(comm, layout, weighted_in, compiler):
    """Each expert scales its rows by a vector."""
    torch._dynamo.reset()
    placement, tokens = [2, 0, 2, 2, 0], (6, 3, 0)
    moe = make_exchange(comm, 5, layout=layout, alignment=4 if layout == "experts" else 1, expert_ranks=placement)
    torch.manual_seed(1)
    whole = torch.randn(5, HIDDEN).to(comm.backend).requires_grad_()
    mine = torch.tensor(moe.local_experts, dtype=torch.long, device=comm.backend)

    def inputs_of(rank):
        x, ids = make_batch(comm, rank, tokens[rank], 5)
        return x, ids, x.detach()[:, :TOP_K].cos().requires_grad_(), x.detach().sin().requires_grad_()

    def layer(x, ids, weights, bias):
        got = wt.dispatch(moe, x, ids, weights if weighted_in == "dispatch" else None)
        if layout == "experts":
            group = torch.bucketize(torch.arange(moe.capacity, device=x.device), got.expert_offsets[1:], right=True)
            y = got.tokens * nn.functional.pad(whole[mine], (0, 0, 0, 1))[group]
        else:
            y = got.tokens * whole[mine, None]
        if weighted_in == "dispatch":
            return wt.combine(moe, y * got.weights[..., None], got, bias=(bias, x))
        return wt.combine(moe, y, got, weights=weights, bias=bias) + x

    def plain(x, ids, weights, bias):
        return ((weights * (ids >= 0))[..., None] * whole[ids] * x[:, None]).sum(1) + bias + x

    def results(call, rank):
        x, ids, weights, bias = inputs_of(rank)
        out = call(x, ids, weights, bias)
        return out, *torch.autograd.grad(out.square().sum(), [x, weights, bias, whole])

    *ours, of_experts = results(
        torch.compile(layer, fullgraph=True, backend=compiler) if compiler else layer, comm.rank
    )
    comm.synchronize()
    torch.testing.assert_close(ours, list(results(plain, comm.rank)[:-1]), rtol=1e-4, atol=1e-4)
    expected = sum(results(plain, rank)[-1] for rank in range(comm.size))
    torch.testing.assert_close(of_experts[mine], expected[mine], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["experts", "experts_padded"])
@pytest.mark.parametrize("weighted_in", ["dispatch", "combine"])
def test_gradients_flow_in_the_expert_layouts(ranks, layout, weighted_in):
    ranks(3, train_in_layout, layout, weighted_in, None)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "weighted_in"), [("experts", "combine"), ("experts_padded", "dispatch")])
def test_they_do_when_traced(ranks, layout, weighted_in):
    ranks(3, train_in_layout, layout, weighted_in, "aot_eager")


def train_scattered_experts(comm, local_ids):
    moe = make_exchange(comm, 6, expert_ranks=[1, 0, 0, 1, 1, 0], local_ids=local_ids)
    model = Layers(6, moe).to(comm.backend)
    compare(comm, moe, model, model, 6, (6, 4))
    moe.set_expert_ranks([0, 0, 0, 1, 1, 1])
    comm.barrier()
    with raises(ww.Error, "the rank now has"):
        model(*make_batch(comm, 0, 2, 6))


@pytest.mark.parametrize("local_ids", [False, True])
def test_a_module_takes_experts_that_lie_anywhere_and_notices_a_move(ranks, local_ids):
    ranks(2, train_scattered_experts, local_ids)


def zero_odd_rows(comm):
    for hidden, capacity in [(1, 3), (7, 50), (2881, 700)]:
        moe = ww.MoeExchange(comm, num_experts=1, top_k=1, hidden=hidden, max_tokens=capacity, dtype="u8")
        x = torch.randint(1, 256, (capacity, hidden), dtype=torch.uint8, device=comm.backend)
        for tokens in (capacity, capacity // 3, 1, 0):
            # The last result's memory, which is full of rows, is likely to be used again.
            got = wt.dispatch(moe, x[:tokens], torch.zeros(tokens, 1, dtype=torch.int32, device=comm.backend))
            assert torch.equal(got.tokens[:tokens], x[:tokens]) and not got.tokens[tokens:].any()
            got.tokens.fill_(255)
            del got


def test_unused_rows_are_blank_at_any_alignment(ranks):
    ranks(1, zero_odd_rows)


def use_a_wrong_routing(comm):
    moe, other = make_exchange(comm, 4), make_exchange(comm, 5)
    with torch.no_grad():
        got = wt.dispatch(moe, *make_batch(comm, 0, 4, 4))
        with raises(ww.InvalidArgument, "saved for another"):
            wt.combine(other, got.tokens, got)
            comm.synchronize()
    with raises(ww.InvalidArgument, "1 experts were passed", "[0, 1, 2, 3]"):
        wt.ExpertParallel(moe, [nn.Identity()])


def test_another_shapes_routing_is_refused(ranks):
    ranks(1, use_a_wrong_routing)


def capture_training(comm):
    moe = make_exchange(comm, 6)
    model = Layers(6, moe).cuda()
    x, ids = make_batch(comm, comm.rank, 5, 6)
    inputs = [x, *model.parameters()]

    def step():
        out = model(x, ids)
        return out.detach(), *torch.autograd.grad(out.square().sum(), inputs)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    for _ in range(3):
        x.data.normal_()
        ids.random_(-1, 6)
        graph.replay()
        for replayed, eager in zip(captured, step(), strict=True):
            torch.testing.assert_close(replayed, eager, rtol=1e-4, atol=1e-4)
    comm.synchronize()


@pytest.mark.gpu
def test_a_captured_forward_and_backward_pass_equals_eager(ranks):
    ranks(3, capture_training)
