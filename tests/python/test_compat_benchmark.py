"""The benchmark of the drop-in modules, which checks its own results."""

from argparse import Namespace

from compat_cases import CASES
from compat_round_trip import measure_all


def test_every_case_runs(ranks):
    options = Namespace(cases=list(CASES), tokens=[2], hidden=256, experts=8, top_k=3, json=True)
    figures, others = ranks(2, measure_all, options)
    assert figures == others and [figure.case for figure in figures] == list(CASES)
    assert all(figure.module_us > 0 and figure.native_us > 0 for figure in figures)
