"""The benchmark of the drop-in modules, which checks its own results."""

from argparse import Namespace
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from compat_cases import CASES, Batch
from compat_round_trip import measure_all
from warpwire.compat import mori
from warpwire.compat.deep_ep._link import Link


def test_every_case_runs(ranks):
    options = Namespace(cases=list(CASES), tokens=[2], hidden=256, experts=8, top_k=3, json=True)
    figures, others = ranks(2, measure_all, options)
    assert figures == others and [figure.case for figure in figures] == list(CASES)
    assert all(figure.module_us > 0 and figure.native_us > 0 for figure in figures)


class Kernels(TorchDispatchMode):
    """Names the torch operations that would be nodes of a graph."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def added_in_a_graph(comm):
    added = {}
    for name, case in CASES.items():
        trip, _ = case(comm, Batch(comm, 2, 256, 8, 3))
        rows, _, state = trip.dispatch()
        y = rows.bfloat16().clone()
        trip.combine(y, state)
        with mock.patch.object(Link, "capturing", lambda _: True), Kernels() as kernels:
            trip.combine(y, trip.dispatch()[2])
        added[name] = kernels.names
        comm.barrier()
    mori.shmem.shmem_finalize()
    return {name: names for name, names in added.items() if names}


def test_a_captured_round_trip_adds_only_the_documented_operations(ranks):
    assert ranks(2, added_in_a_graph)[0] == {
        "mori-standard": ["clone"],
    }
