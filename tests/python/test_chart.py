"""scripts/chart.py, on figures made up so that their places are easy to tell."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import ROOT

RUN = {"device": "A <GPU>", "ranks": 8, "shape": {"hidden": 8}}


def ours(times=((1, 10), (100, 1000), (10, 100)), verified=True, **changes):
    results = [{"tokens": n, "round_trip_us": us, "floor_us": us / 10, "verified": verified} for n, us in times]
    return RUN | {"backend": "cuda", "ranks_on_device": 8, "results": results} | changes


def peer(faults=(), **changes):
    figures = [("warpwire", False, 1000), ("FlashInfer 1", True, 2), ("FlashInfer 1", False, 100)]
    results = [
        {"library": name, "tokens": 1, "plain": plain, "round_trip_us": us, "faults": faults}
        for name, plain, us in [*figures, ("FlashInfer 2", False, 300)]
    ]
    return RUN | {"results": results} | changes


def chart(folder, *reports):
    files = [folder / f"{index}.json" for index in range(len(reports))]
    for file, report in zip(files, reports, strict=True):
        file.write_text(json.dumps(report))
    command = [sys.executable, ROOT / "scripts/chart.py", *files, "-o", folder / "chart.svg"]
    return subprocess.run(command, capture_output=True, text=True)


def points(picture, kind):
    line = picture.find(f"{{*}}g[@class='{kind}']/{{*}}polyline")
    return [tuple(map(float, point.split(","))) for point in line.get("points").split()]


def test_figures_lie_on_log_axes_above_the_caveat(tmp_path):
    assert chart(tmp_path, ours()).returncode == 0
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    (x0, y0), (x1, y1), (x2, y2) = points(picture, "ours")
    assert x0 < x1 and y0 > y1
    assert (x1 - x0, y1 - y0) == pytest.approx((x2 - x1, y2 - y1), abs=0.2)
    assert points(picture, "floor")[1:] == [(x1, y0), (x2, y1)]
    assert "8 ranks shared one GPU (A <GPU>)." in picture.itertext()
    assert "FlashInfer" not in (tmp_path / "chart.svg").read_text()


def test_beside_the_peer_our_line_is_from_the_same_run(tmp_path):
    assert chart(tmp_path, ours(times=[(1, 10), (10, 1000), (100, 10000)]), peer()).returncode == 0
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    (x, _), (_, y_of_100), (_, y_of_1000) = points(picture, "floor")
    assert points(picture, "peer") == [(x, y_of_100)]
    assert points(picture, "ours") == [(x, y_of_1000)]


@pytest.mark.parametrize(
    ("reports", "reason"),
    [
        ([ours(verified=False)], "failed its check"),
        ([ours(), peer(faults=["rank 0 has wrong sums"])], "failed its check"),
        ([ours(), peer(ranks=4)], "differ"),
        ([ours(), peer(shape={"hidden": 16})], "differ"),
        ([ours(ranks_on_device=1)], "only 1 did"),
        ([ours(backend="cpu")], "on the CPU"),
        ([ours(times=[(1, 10)])], "log axes"),
        ([ours(times=[(0, 5), (1, 10)])], "log axes"),
        ([peer()], "not the benchmark's JSON"),
    ],
)
def test_what_cannot_be_shown_is_refused(tmp_path, reports, reason):
    result = chart(tmp_path, *reports)
    assert result.returncode == 2 and reason in result.stderr
    assert not (tmp_path / "chart.svg").exists()
