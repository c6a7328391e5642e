"""What thread ranks and process ranks have in common: the work, and how its end is told."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warpwire._communicator import Communicator
from warpwire._errors import Error, PeerError
from warpwire._network import NetworkOptions

GRACE_SECONDS = 2.0
"""How long ranks get to report a failure's cause, and then to end."""


@dataclass(frozen=True)
class Job:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    unique_id: bytes
    nodes: list[str]
    backend: str
    timeout: float
    network: NetworkOptions | None

    @property
    def size(self) -> int:
        return len(self.nodes)

    def connect(self, rank: int) -> Communicator:
        return Communicator(
            self.unique_id,
            rank,
            self.size,
            backend=self.backend,
            node=self.nodes[rank],
            timeout=self.timeout,
            network=self.network,
        )

    def run(self, comm: Communicator) -> Any:
        result = self.fn(comm, *self.args)
        if comm._core.is_open:
            comm._core.finish(comm._current_streams())
        return result


@dataclass(frozen=True)
class Success:
    rank: int
    result: Any


@dataclass(frozen=True)
class Failure:
    rank: int
    story: str
    error: BaseException | None = None

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        summary = traceback.format_exception_only(error)[0].strip()
        return cls(rank, f"raised {summary}\n\n{''.join(traceback.format_exception(error)).rstrip()}", error)

    def as_error(self) -> Error:
        message = f"spawn: rank {self.rank} {self.story}"
        if isinstance(self.error, PeerError):
            return PeerError(message, self.error.ranks)
        if isinstance(self.error, Error) and type(self.error).__module__ == "warpwire":
            return type(self.error)(message)
        return PeerError(message, [self.rank])


def gather(size: int, next_outcome: Callable[[float | None], Success | Failure | None]) -> list[Any]:
    """The ranks' results. `next_outcome` waits up to the given seconds, and gives None if no rank ended in them."""
    results: list[Any] = [None] * size
    failure: Failure | None = None
    deadline: float | None = None
    for _ in range(size):
        outcome = next_outcome(None if deadline is None else max(0.0, deadline - time.monotonic()))
        if outcome is None:
            break
        if isinstance(outcome, Success):
            results[outcome.rank] = outcome.result
        elif not isinstance(outcome.error, PeerError):
            failure = outcome
            break
        elif failure is None:
            # This rank may only have noticed another's failure, whose report is on its way.
            failure, deadline = outcome, time.monotonic() + GRACE_SECONDS
        elif isinstance(failure.error, PeerError) and outcome.rank in failure.error.ranks:
            failure = outcome if failure.rank not in outcome.error.ranks else failure
    if failure is not None:
        raise failure.as_error() from failure.error
    return results
