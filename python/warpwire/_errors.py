from collections.abc import Iterable


class Error(Exception):
    """The base of all that warpwire raises."""


class InvalidArgument(Error, ValueError):
    """A bad value, shape, dtype or handle, or ranks that disagree."""


class Unsupported(Error):
    """A backend, path or feature that this build or machine lacks."""


class OutOfMemory(Error):
    """More bytes were needed than were free. The message gives both."""


class CapacityExceeded(Error):
    """More rows are bound for a rank than it has room for."""


class PeerError(Error):
    """Peers died, timed out or reported a failure."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)
        """The ranks at fault, in rising order."""
