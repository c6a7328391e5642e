"""What the benchmark against FlashInfer does with no GPU: its check, and its search for the peer's best setting."""

import pytest
import torch

from flashinfer_all_to_all import best_setting
from flashinfer_kernels import MoeAlltoAll, Setting
from round_trip_check import EXPERTS, Buffers, Rows, Workload

RANKS, TOKENS = 8, 3


class ShuffledExchange:
    """Rows land anywhere, with gaps."""

    def __init__(self, masked):
        self.workload = workload = Workload(RANKS, TOKENS, torch.device("cpu"))
        y, out = workload.new_results(RANKS * TOKENS), workload.new_results(TOKENS)
        self.buffers = {
            rank: Buffers(Rows(*map(torch.empty_like, workload.all)), y[rank], out[rank], masked)
            for rank in range(RANKS)
        }

    def run(self):
        for each in self.buffers.values():
            each.out.zero_()
        for rank, each in self.buffers.items():
            if each.masked:
                each.received.ids.fill_(-1)
            for token, row in enumerate(torch.randperm(RANKS * TOKENS)):
                x, scales, ids, weights = (array[token] for array in self.workload.all)
                foreign = ids * RANKS // EXPERTS != rank
                if foreign.all():
                    continue
                if each.masked:
                    ids, weights = ids.masked_fill(foreign, -1), weights.masked_fill(foreign, 0)
                for array, value in zip(each.received, (x, scales, ids, weights), strict=True):
                    array[row] = value
                self.buffers[token // TOKENS].out[token % TOKENS] += each.y[row]


@pytest.mark.parametrize("masked", [False, True])
def test_a_right_exchange_passes_and_a_stale_one_does_not(masked):
    exchange = ShuffledExchange(masked)
    assert exchange.workload.faults(exchange.buffers, exchange.run) == []
    assert exchange.workload.faults(exchange.buffers, lambda: None)


@pytest.mark.parametrize("name", [*Rows._fields, "sums"])
def test_one_wrong_element_is_found(name):
    exchange = ShuffledExchange(masked=False)

    def run():
        exchange.run()
        victim = exchange.buffers[5]
        row = victim.received.ids[:, 0].argmax()
        (victim.out[-1] if name == "sums" else getattr(victim.received, name)[row])[-1] += 1

    assert exchange.workload.faults(exchange.buffers, run) == [f"rank 5 has wrong {name}"]


def test_each_block_size_is_tuned_and_no_setting_is_timed_twice():
    tried = []

    def microseconds(setting):
        tried.append(setting)
        return abs(setting.dispatch_block - 128) + abs(setting.combine_block - 512) + setting.dependent_launch

    assert best_setting(MoeAlltoAll.choices, microseconds) == Setting(128, 512, False)
    assert Setting() in tried and len(set(tried)) == len(tried)
