"""Draws the round trip and its floor against the tokens on a rank, from what the benchmarks print with --json."""

import argparse
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

WIDTH, HEIGHT = 720, 460
LEFT, RIGHT, TOP, BOTTOM = 76, 690, 56, 366

# The picture has a ground of its own, since a page's theme need not be the one that the browser reports.
STYLE = """
svg { font: 13px system-ui, sans-serif }
.ground { fill: #ffffff } text { fill: #1f2328 } .grid { stroke: #d8dee4 }
.ours { color: #0969da } .floor { color: #6e7781 } .peer { color: #bc4c00 }
@media (prefers-color-scheme: dark) {
  .ground { fill: #0d1117 } text { fill: #e6edf3 } .grid { stroke: #30363d }
  .ours { color: #58a6ff } .floor { color: #9198a1 } .peer { color: #f0883e }
}
.line { fill: none; stroke: currentColor; stroke-width: 2 } .mark { fill: currentColor }
.floor .line { stroke-dasharray: 6 4 } .peer .line { stroke-dasharray: 2 3 }
"""


@dataclass(frozen=True)
class Series:
    label: str
    kind: str
    microseconds: dict[int, float]


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)


def our_series(report: dict[str, Any]) -> list[Series]:
    results = report["results"]
    if not all(result["verified"] for result in results):
        raise ValueError("a round trip failed its check")
    return [
        Series("warpwire", "ours", {result["tokens"]: result["round_trip_us"] for result in results}),
        Series("Floor: the same bytes, with no waits", "floor", {r["tokens"]: r["floor_us"] for r in results}),
    ]


def best_of(report: dict[str, Any], library: str) -> dict[int, float]:
    """At each size, its fastest release in a run of `bench/flashinfer_all_to_all.py`."""
    best: dict[int, float] = {}
    for result in report["results"]:
        if result["faults"]:
            raise ValueError(f"{result['library']} failed its check")
        if result["library"].startswith(library) and not result["plain"]:
            best[result["tokens"]] = min(result["round_trip_us"], best.get(result["tokens"], math.inf))
    return best


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'


def trace(kind: str, line: Iterable[tuple[float, float]], marks: Iterable[tuple[float, float]]) -> str:
    points = " ".join(f"{x},{y}" for x, y in line)
    circles = "".join(f'<circle class="mark" cx="{x}" cy="{y}" r="3"/>' for x, y in marks)
    return f'<g class="{kind}"><polyline class="line" points="{points}"/>{circles}</g>'


def plot(series: list[Series]) -> list[str]:
    counts = sorted({tokens for each in series for tokens in each.microseconds})
    times = [time for each in series for time in each.microseconds.values()]
    if len(counts) < 2 or min(counts + times) <= 0 or not all(each.microseconds for each in series):
        raise ValueError("log axes need two token counts or more, and only positive figures")
    steps = [step * 10.0**power for power in range(-3, 10) for step in (1, 2, 5)]
    low, high = max(step for step in steps if step < min(times)), min(step for step in steps if step > max(times))
    x, y = LogAxis(counts[0], counts[-1], LEFT + 16, RIGHT - 16), LogAxis(low, high, BOTTOM, TOP)

    parts = []
    for count in counts:
        parts.append(f'<path class="grid" d="M{x(count)} {TOP}V{BOTTOM}"/>')
        parts.append(text(x(count), BOTTOM + 18, str(count), 'text-anchor="middle"'))
    for time in (step for step in steps if low <= step <= high):
        parts.append(f'<path class="grid" d="M{LEFT} {y(time)}H{RIGHT}"/>')
        parts.append(text(LEFT - 8, y(time), f"{time:,g}", 'text-anchor="end" dy="4"'))
    # Ours last, so that it lies on top.
    for each in reversed(series):
        points = [(x(tokens), y(time)) for tokens, time in sorted(each.microseconds.items())]
        parts.append(trace(each.kind, points, points))
    return parts


def legend(series: list[Series]) -> list[str]:
    left, top = LEFT + 28, TOP + 10
    parts = [f'<rect class="ground" x="{left}" y="{top}" width="300" height="{20 * len(series) + 8}"/>']
    for row, each in enumerate(series):
        y = top + 14 + 20 * row
        parts.append(trace(each.kind, [(left + 8, y), (left + 40, y)], [(left + 24, y)]))
        parts.append(text(left + 48, y + 4, each.label))
    return parts


def draw(ours: dict[str, Any], peer: dict[str, Any] | None = None) -> str:
    if ours["backend"] == "cpu":
        raise ValueError("the picture is of ranks that share a GPU, but these ran on the CPU")
    if ours["ranks_on_device"] != ours["ranks"]:
        raise ValueError(f"the picture is of ranks that share a GPU, but only {ours['ranks_on_device']} did")
    series = our_series(ours)
    if peer is not None:
        if any(peer[key] != ours[key] for key in ("ranks", "device", "shape")):
            raise ValueError("the two reports differ in their ranks, their GPU or their shape")
        # The two libraries' lines come from one run, with the same SMs.
        series[:1] = [
            Series("warpwire", "ours", best_of(peer, "warpwire")),
            Series("FlashInfer, at its best", "peer", best_of(peer, "FlashInfer")),
        ]
    title = "MoE dispatch and combine: the round trip"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="ground" width="{WIDTH}" height="{HEIGHT}" rx="6"/>',
        text(LEFT, 34, title, 'font-size="16" font-weight="600"'),
        *plot(series),
        *legend(series),
        text((LEFT + RIGHT) / 2, BOTTOM + 38, "Tokens a rank", 'text-anchor="middle"'),
        text(-(TOP + BOTTOM) / 2, 22, "Microseconds", 'text-anchor="middle" transform="rotate(-90)"'),
        text(LEFT, HEIGHT - 32, f"{ours['ranks']} ranks shared one GPU ({ours['device']})."),
        text(LEFT, HEIGHT - 14, "So this shows software overhead and memory bandwidth, and not a link between GPUs."),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="from `warpwire bench moe --json`")
    parser.add_argument("flashinfer", type=Path, nargs="?", help="from `bench/flashinfer_all_to_all.py --json`")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(__file__).resolve().parents[1] / "docs/round-trip.svg"
    )
    options = parser.parse_args()
    try:
        reports = [json.loads(file.read_text()) for file in (options.ours, options.flashinfer) if file]
        options.output.write_text(draw(*reports), encoding="utf-8")
    except (KeyError, TypeError) as error:
        parser.error(f"that is not the benchmark's JSON: {error!r}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
