"""Runs a function on several ranks of this machine."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from warpwire import _core, _network
from warpwire._arguments import integer, naming, seconds, text
from warpwire._errors import InvalidArgument
from warpwire._network import NetworkOptions
from warpwire._spawn.job import Job

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    ranks: int,
    *,
    args: Sequence[Any] = (),
    backend: str = "auto",
    nodes: int = 1,
    threads: bool = False,
    timeout: float = 60.0,
    network: NetworkOptions | None = None,
) -> list[T]:
    """Runs `fn(comm, *args)` on each rank, waits for its queued work, and returns the results in rank order.

    Ranks are new processes, so `fn`, `args` and the results are pickled: define `fn` at the top of a module, and call
    this under `if __name__ == "__main__":`.

    If a rank raises or dies, the others are ended, and this raises an error with that rank's number and traceback:
    one of the same class if it was warpwire's, and else a PeerError whose `__cause__` is the rank's exception. An
    error that a rank has caught is not raised again.

    Args:
        nodes: Deals the ranks, in equal runs, into this many pretended nodes.
        threads: Ranks are threads of this process, each with a stream of its own, and nothing is pickled.
        timeout: Seconds. It bounds each wait for a peer, and not the whole run.
        network: For each rank's communicator.
    """
    with naming("spawn"):
        if not callable(fn):
            raise InvalidArgument(f"fn={fn!r} cannot be called.")
        if not isinstance(args, tuple | list):
            raise InvalidArgument(f"args is a {type(args).__name__}, but must be a tuple.")
        size = integer("ranks", ranks, 1, _core.MAX_RANKS)
        labels = [_core.pretended_node(rank, size, integer("nodes", nodes)) for rank in range(size)]
        _network.checked(network)
        job = Job(
            fn,
            tuple(args),
            _core.unique_id_on_this_host(),
            labels,
            text("backend", backend),
            seconds("timeout", timeout),
            network,
        )
    # Few programs need these, and they take time to import.
    if threads:
        from warpwire._spawn.threads import run_threads

        return run_threads(job)
    from warpwire._spawn.processes import run_processes

    return run_processes(job)
