"""Batches that every rank can draw for all ranks, and what DeepEP's calls must make of them, in plain loops."""

import gc
from unittest import mock

import torch

from warpwire.compat.deep_ep._link import Link

EXPERTS, TOP_K, HIDDEN, MOST = 12, 3, 1024, 8
# Each rank's tokens. Some are idle, and in the last all tokens go to the first experts, as in an engine's warm-up.
SIZES = [(5, 8, 0), (1, 0, 3), (8, 8, 8)]


def device_of(comm):
    if comm.backend == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(comm.device)
    return torch.device("cuda", comm.device)


def same(got, expected):
    """In shape, dtype and every bit."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (got.shape, got.dtype, expected.shape)
    if got.dtype.itemsize == 1:
        got, expected = got.view(torch.uint8), expected.view(torch.uint8)
    assert torch.equal(got.cpu(), expected), (got, expected)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def quantize(x, powers_of_two=False):
    blocks = x.float().unflatten(1, (-1, 128))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4)
    scales = torch.exp2(torch.log2(peaks / 448).ceil()) if powers_of_two else peaks / 448
    codes = blocks / scales if powers_of_two else blocks * (torch.tensor(448.0) / peaks)
    return codes.flatten(1).to(torch.float8_e4m3fn), scales[..., 0]


def packed(scales):
    """UE8M0, four in an int32."""
    return (torch.log2(scales) + 127).to(torch.uint8).view(torch.int32)


def widen(rows, scales=None):
    if scales is None:
        return rows.float()
    if scales.dtype == torch.int32:
        scales = (scales.contiguous().view(torch.uint8).int() << 23).view(torch.float32)
    return rows.float() * scales.repeat_interleave(128, -1)


class Batch:
    """Values are multiples of 1/8 that a block of FP8 holds exactly, so sums in f32 are exact in any order."""

    def __init__(self, comm, sizes, seed):
        self.rank, self.size, self.local = comm.rank, comm.size, EXPERTS // comm.size
        self.device, random = device_of(comm), torch.Generator().manual_seed(seed)
        self.xs, self.ids, self.weights = [], [], []
        for tokens in sizes[: comm.size]:
            x = torch.randint(-7, 8, (tokens, HIDDEN // 128, 128), generator=random)
            x[..., 0] = 7
            x = x * 2.0 ** torch.randint(-3, 0, (tokens, HIDDEN // 128, 1), generator=random)
            ids = torch.rand((tokens, EXPERTS), generator=random).argsort(1)[:, :TOP_K].contiguous()
            ids[torch.rand(ids.shape, generator=random) < 0.2] = -1
            if tokens > 4:
                x[2], ids[2] = torch.nan, -1
            if min(sizes) == MOST:
                x, ids = x.nan_to_num(7), torch.arange(TOP_K).repeat(tokens, 1)
            self.xs.append(x.flatten(1).bfloat16())
            self.ids.append(ids)
            self.weights.append(torch.randint(1, 9, ids.shape, generator=random) / 8)

    def inputs(self, fp8=False):
        """This rank's rows (with `fp8` also their scales), ids and weights."""
        x = quantize(self.xs[self.rank]) if fp8 else [self.xs[self.rank]]
        return [each.to(self.device, copy=True) for each in (*x, self.ids[self.rank], self.weights[self.rank])]

    def tokens_of(self, *experts):
        """The (rank, token) of all that name one of these local experts."""
        wanted = {self.rank * self.local + expert for expert in experts}
        return [(r, t) for r, ids in enumerate(self.ids) for t, row in enumerate(ids.tolist()) if wanted & set(row)]

    @property
    def arriving(self):
        return self.tokens_of(*range(self.local))

    def counts(self, alignment=1):
        return [-(-len(self.tokens_of(expert)) // alignment) * alignment for expert in range(self.local)]

    def pick(self, arrays, tokens):
        return torch.cat([arrays[0][:0], *(arrays[rank][token : token + 1] for rank, token in tokens)])

    def check_rows(self, x, tokens, powers_of_two=False):
        rows = self.pick(self.xs, tokens)
        if isinstance(x, torch.Tensor):
            return same(x, rows)
        codes, scales = quantize(rows, powers_of_two)
        same(x[0], codes)
        same(x[1], packed(scales) if x[1].dtype == torch.int32 else scales)

    def check_tokens_layout(self, x, ids, weights):
        self.check_rows(x, self.arriving)
        local = self.pick(self.ids, self.arriving) - self.rank * self.local
        here = (local >= 0) & (local < self.local)
        same(ids, torch.where(here, local, -1))
        same(weights, self.pick(self.weights, self.arriving) * here)

    def sums(self, by_rank, skipped=()):
        """Expert e multiplies by e + 1. Each rank's weighted share, or else each expert's row, is rounded to bf16."""
        out = torch.zeros((len(self.xs[self.rank]), HIDDEN))
        mine = self.xs[self.rank], self.ids[self.rank], self.weights[self.rank]
        for token, (x, ids, weights) in enumerate(zip(*mine, strict=True)):
            for rank in set(range(self.size)) - set(skipped):
                slots = [(e, w) for e, w in zip(ids.tolist(), weights.tolist(), strict=True) if e // self.local == rank]
                if by_rank and slots:
                    out[token] += (x.float() * sum(w * (e + 1) for e, w in slots)).bfloat16()
                for expert, weight in [] if by_rank else slots:
                    out[token] += weight * (x.float() * (expert + 1)).bfloat16().float()
        return out.bfloat16()


def run_experts(batch, x, ids, weights):
    """In layout "tokens": each row's weighted sum over the local experts."""
    factors = torch.where(ids >= 0, (ids + batch.rank * batch.local + 1) * weights, 0).sum(1, keepdim=True)
    return (widen(*(x if isinstance(x, tuple) else [x])) * factors).bfloat16()


def eager_and_replayed(comm, step, fp8=False, capturable=True):
    """Yields batches with what `step(batch, *inputs)` returned. The very first call is a captured one."""
    if capturable and comm.backend == "cpu":
        batch = Batch(comm, SIZES[0], 10)
        with mock.patch.object(Link, "capturing", lambda _: True):
            results = step(batch, *batch.inputs(fp8))
        yield batch, results
    elif capturable:
        batch = Batch(comm, SIZES[0], 0)
        inputs, graph = batch.inputs(fp8), torch.cuda.CUDAGraph()
        gc.collect()  # What earlier tests have left must not be freed during the capture.
        with torch.cuda.graph(graph):
            results = step(batch, *inputs)
        for seed in (10, 11):
            batch = Batch(comm, SIZES[0], seed)
            for static, new in zip(inputs, batch.inputs(fp8), strict=True):
                static.copy_(new)
            graph.replay()
            yield batch, results
    for seed, sizes in enumerate(SIZES):
        batch = Batch(comm, sizes, seed)
        yield batch, step(batch, *batch.inputs(fp8))
