"""The MoE round trip at the standard shape, beside FlashInfer's all-to-all at its best setting, on one NVIDIA GPU.

It needs flashinfer-python: 0.7.2.post1, the last release whose block sizes can be set, or 0.7.8. Run it without MPS.

Each rank has SMs of its own, and replays a graph of a gate and up to 100 round trips. The time runs from the first gate
to the last rank's end. A figure is the median of 11 replays, and the libraries take turns. What the timed graphs leave
is checked in every element, before and after. All their round trips have the same data, so that would not show a row
that came late. It exits with 1 if a check fails.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import warpwire as ww
from flashinfer_kernels import Peer, Setting, installed_module, open_peer
from green_ranks import GreenRanks, green_ranks
from round_trip_check import EXPERTS, HIDDEN, SCALES, TOP_K, Buffers, Rows, Workload

RANKS, SMS = 8, 16
REPLAYS, TUNING_REPLAYS = 11, 3
OURS = "warpwire"


class Ours:
    def __init__(self, ranks: GreenRanks, workload: Workload, plain: bool) -> None:
        self.buffers: dict[int, Buffers] = {}
        self.exchanges = ranks.together(
            lambda rank: ww.MoeExchange(
                ranks.comms[rank],
                num_experts=EXPERTS,
                top_k=TOP_K,
                hidden=HIDDEN,
                max_tokens=workload.tokens,
                dtype=torch.float8_e4m3fn,
                scale_bytes=4 * SCALES,
                blocks=ranks.sms,
            )
        )
        self._sent = workload.sent
        self._plain = workload.new_results(self.exchanges[0].capacity) if plain else None
        self._out = workload.new_results(workload.tokens)

    def queue(self, rank: int) -> None:
        moe, sent = self.exchanges[rank], self._sent[rank]
        got = moe.dispatch(sent.x.view(torch.float8_e4m3fn), sent.ids, sent.weights, scales=sent.scales)
        if rank not in self.buffers:
            assert got.scales is not None and got.weights is not None
            received = Rows(got.tokens.view(torch.uint8), got.scales, got.expert_ids, got.weights)
            y = self._plain[rank] if self._plain else got.output
            self.buffers[rank] = Buffers(received, y, self._out[rank], masked=True)
        moe.combine(self.buffers[rank].y, got, out=self._out[rank])


def best_setting(choices: Mapping[str, Sequence[Any]], microseconds: Callable[[Setting], float]) -> Setting:
    """From the defaults, one field after another: each block size belongs to a kernel of its own."""
    best, once = Setting(), cache(microseconds)
    for field, values in choices.items():
        best = min((replace(best, **{field: value}) for value in values), key=once)
    return best


def tune(ranks: GreenRanks, peer: Peer, calls: int) -> Setting:
    def microseconds(setting: Setting) -> float:
        replay = ranks.timer(partial(peer.queue, setting), calls)
        return statistics.median(replay() for _ in range(TUNING_REPLAYS))

    return best_setting(peer.choices, microseconds)


def measure(ranks: GreenRanks, modules: Mapping[str, Path], tokens: int, plain: bool) -> list[dict[str, Any]]:
    """A result for each library, ours first."""
    workload = Workload(ranks.size, tokens, ranks.device)
    calls = max(4, min(100, 32768 // tokens))
    ours = Ours(ranks, workload, plain)
    peers = {f"FlashInfer {version}": open_peer(file, workload, plain) for version, file in modules.items()}
    settings = {name: tune(ranks, peer, max(4, calls // 2)) for name, peer in peers.items()}
    replays = {OURS: ranks.timer(ours.queue, calls)}
    replays |= {name: ranks.timer(partial(peer.queue, settings[name]), calls) for name, peer in peers.items()}
    buffers = {OURS: ours.buffers} | {name: peer.buffers for name, peer in peers.items()}

    def check() -> dict[str, list[str]]:
        return {name: workload.faults(buffers[name], replay) for name, replay in replays.items()}

    before = check()
    turns = [{name: replay() for name, replay in replays.items()} for _ in range(REPLAYS)]
    after = check()
    for moe in ours.exchanges:
        moe.close()
    return [
        {
            "library": name,
            "tokens": tokens,
            "plain": plain,
            "round_trip_us": round(statistics.median(turn[name] for turn in turns), 2),
            "range_us": [round(pick(turn[name] for turn in turns), 2) for pick in (min, max)],
            "setting": asdict(settings[name]) if name in settings else None,
            "faults": before[name] + after[name],
        }
        for name in replays
    ]


LINE = "{:>6}  {:7} {:23} {:>13} {:>17} {:>8}  {:16} {}"
HEADER = LINE.format("tokens", "results", "library", "round trip us", "range us", "to ours", "best setting", "check")


def as_line(result: dict[str, Any], ours_us: float) -> str:
    setting = result["setting"]
    blocks = f"{setting['dispatch_block']}/{setting['combine_block']}" if setting else ""
    return LINE.format(
        result["tokens"],
        "plain" if result["plain"] else "buffer",
        result["library"],
        f"{result['round_trip_us']:.1f}",
        "{:.1f} to {:.1f}".format(*result["range_us"]),
        f"{result['round_trip_us'] / ours_us:.2f}x",
        blocks + (", no PDL" if setting and not setting["dependent_launch"] else ""),
        f"WRONG: {result['faults'][0]}" if result["faults"] else "exact",
    )


def token_counts(text: str) -> list[int]:
    counts = [int(word) for word in text.split(",") if word]
    if any(count < 1 for count in counts):
        raise argparse.ArgumentTypeError(f"{text} has a count below 1")
    return counts


def named_module(text: str) -> tuple[str, Path]:
    version, _, file = text.partition("=")
    if not Path(file).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a version, '=' and a file")
    return version, Path(file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=token_counts, default="1,16,128,1024,4096", help="on each rank")
    parser.add_argument(
        "--plain",
        type=token_counts,
        default=[],
        metavar="TOKENS",
        help="also these counts, with the experts' results in an ordinary tensor and not in the library's buffer",
    )
    parser.add_argument(
        "--module",
        type=named_module,
        action="append",
        metavar="VERSION=FILE",
        help="what a release of FlashInfer has compiled, in place of the installed one; several take turns in one run",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to standard error")
    options = parser.parse_args()
    show = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)

    results = []
    with green_ranks(RANKS, SMS) as ranks:
        modules = dict(options.module or [installed_module()])
        device = torch.cuda.get_device_name(ranks.device)
        show(f"{RANKS} ranks with {SMS} SMs each share one {device}: these figures do not show a link's speed.")
        show(HEADER)
        for plain, counts in (False, options.tokens), (True, options.plain):
            for tokens in counts:
                measured = measure(ranks, modules, tokens, plain)
                show(*(as_line(result, measured[0]["round_trip_us"]) for result in measured), sep="\n")
                results += measured
        if options.json:
            shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "dtype": "fp8", "layout": "tokens"}
            report = {"device": device, "ranks": RANKS, "sms": SMS, "shape": shape, "results": results}
            print(json.dumps(report, indent=2), flush=True)
    return int(any(result["faults"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
