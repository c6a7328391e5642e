"""The examples and the benchmarks, which check their own results."""

import json
import sys

import pytest

from support import ROOT, mpirun, ranks_that_say, run, torchrun

EXAMPLES = ROOT / "examples/python"


def warpwire_run(size, *command):
    return run(sys.executable, "-m", "warpwire", "run", "-n", size, "--", sys.executable, *command)


@pytest.mark.parametrize("launcher", [torchrun, mpirun, warpwire_run])
def test_the_numpy_example_runs_under_each_launcher(launcher):
    assert ranks_that_say("correct", launcher(3, EXAMPLES / "01_moe_layer.py", "--launched")) == [0, 1, 2]


def test_the_numpy_example_starts_its_own_ranks():
    assert ranks_that_say("correct", run(sys.executable, EXAMPLES / "01_moe_layer.py")) == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_training_example_learns(backend, monkeypatch):
    if backend == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ranks_that_say("the loss fell", torchrun(2, EXAMPLES / "02_training.py")) == [0, 1]


@pytest.mark.slow
def test_the_overlap_example_equals_one_device(backend, monkeypatch):
    if backend == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ranks_that_say("correct", run(sys.executable, EXAMPLES / "03_overlap.py")) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "figure"),
    [("gloo_all_to_all.py", ["--tokens=4"], "ratio"), ("host_time.py", ["--backend=cpu", "--tokens=1"], "dispatch_us")],
)
def test_the_benchmarks_run(name, options, figure):
    output = run(sys.executable, ROOT / "bench" / name, "--ranks=2", "--json", *options)
    assert json.loads(output.splitlines()[-1])[0][figure] > 0
