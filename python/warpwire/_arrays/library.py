from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from warpwire import _core
from warpwire._arguments import stream_handle
from warpwire._errors import InvalidArgument

Array: TypeAlias = Any
"""A NumPy, torch, CuPy or DLPack array."""
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Element:
    """An array's dtype. Each library makes one object for each."""

    name: str
    nbytes: int
    native: Any


class Library(ABC):
    """All that one rank needs of an array library."""

    def __init__(self, rank: _core.Rank) -> None:
        self._rank = rank
        self._backend = rank.backend
        self._ordinal = rank.device
        self._own_stream = rank.stream
        self._elements: dict[Any, Element] = {}

    @abstractmethod
    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        """The address, shape and dtype of an array for work on `stream`. It must be contiguous, on the device."""

    @abstractmethod
    def wrap(self, memory: _core.Memory, element: Element, shape: Shape) -> Array:
        """An array over the library's own memory, which it keeps mapped."""

    @abstractmethod
    def empty(self, element: Element, shape: Shape, stream: int) -> tuple[Array, int]:
        """A new array for work on `stream`, and its address."""

    @abstractmethod
    def element_named(self, name: str) -> Element: ...

    @abstractmethod
    def _describe(self, native: Any) -> Element: ...

    def show(self, wrapped: Array, stream: int, writable: bool) -> Array:
        """What the caller gets of a wrapped array, whose contents come from work on `stream`.

        It is a new object each time, since callers may change an array's shape or its place in autograd.
        """
        return wrapped.view()

    def turn(self, wrapped: Array, rows: int) -> Array:
        """A wrapped array of padded columns as one of `rows` rows, over the same memory."""
        return wrapped[..., :rows].swapaxes(-1, -2)

    def hand_over(self, filled: Array, stream: int) -> Array:
        """What the caller gets of an array from `empty`, once the work that fills it has been queued."""
        return filled

    def begin_call(self, stream: Any) -> int:
        """The stream of a call whose first array is this library's."""
        return self.current_stream() if stream is None else stream_handle(stream)

    def current_stream(self) -> int:
        return self._own_stream

    def using(self, stream: int) -> AbstractContextManager[Any]:
        """Makes `stream` the current one."""
        return nullcontext()

    def _element(self, native: Any) -> Element:
        if native not in self._elements:
            self._elements[native] = self._describe(native)
        return self._elements[native]

    def _wrong_device(self, name: str, device: object) -> InvalidArgument:
        mine = "cpu" if self._backend == "cpu" else f"{self._backend}:{self._ordinal}"
        return InvalidArgument(
            f"{name} is on {device}, but this rank's communicator is on {mine}. Move the array there, or create the "
            "communicator with another backend or device."
        )


def not_contiguous(name: str, shape: Iterable[int], strides: Iterable[int], unit: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} has shape {list(shape)} and strides {tuple(strides)} in {unit}, but must be contiguous. "
        "Pass a contiguous copy."
    )


def read_only(name: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is read-only, but this call writes to it.")
