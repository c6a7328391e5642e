"""Checks the plain arguments of a call, and tells the peers of any that is bad."""

import numbers
import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from warpwire import _core
from warpwire._errors import Error, InvalidArgument

_INT32 = 2**31 - 1
_PATHS = dict(_core.Path.__members__)


def integer(name: str, value: Any, least: int = -_INT32 - 1, most: int = _INT32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name}={value!r} is not an integer.") from None
    if not least <= number <= most:
        raise InvalidArgument(f"{name}={number} is not in [{least}, {most}].")
    return number


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name}={value!r} is not a string.")
    return value


def seconds(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) <= 1e9):
        raise InvalidArgument(f"{name}={value!r} is not in (0, 1000000000] seconds.")
    return float(value)


def path_named(value: Any) -> _core.Path:
    if text("path", value) not in _PATHS:
        raise InvalidArgument(f"path={value!r} is none of {', '.join(_PATHS)}.")
    return _PATHS[value]


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch or CuPy stream, an object with `__cuda_stream__`, or a handle itself."""
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and 0 <= stream < 2**64:
        return stream
    raise InvalidArgument(f"stream={stream!r} is not a torch or CuPy stream, nor a stream's handle.")


def explain(operation: str, error: Exception) -> str:
    return f"{operation}: {error}" if isinstance(error, Error) else f"{operation}: {type(error).__name__}: {error}"


@contextmanager
def naming(operation: str) -> Iterator[None]:
    """For the arguments of a local call."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(explain(operation, error)) from None


@contextmanager
def failing_together(rank: _core.Rank, operation: str) -> Iterator[None]:
    """For the arguments of a collective call: the peers' calls fail too, and the communicator stays usable."""
    try:
        yield
    except InvalidArgument as error:
        message = explain(operation, error)
    else:
        return
    rank.refuse_together(operation, message)


def refusal(rank: _core.Rank, operation: str, error: Exception) -> Exception:
    """Fails the rank over a stream-ordered call that its peers may be waiting in, and gives what to raise."""
    message = explain(operation, error)
    # An earlier error is the one that counts.
    rank.check()
    with suppress(Error):
        rank.refuse(message)
    return InvalidArgument(message) if isinstance(error, InvalidArgument) else error
