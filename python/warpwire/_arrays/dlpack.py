"""Arrays of any other library, by DLPack, and the arrays that warpwire itself offers that way."""

import dataclasses
import math
from typing import Any

from warpwire import _core
from warpwire._arrays.library import Array, Element, Library, Shape, not_contiguous, read_only
from warpwire._errors import InvalidArgument

# DLPack's numbers for devices, and its code, bits and lanes for each dtype.
_DEVICES = {"cpu": 1, "cuda": 2, "hip": 10}
_CODES = {
    "f32": (2, 32, 1),
    "f16": (2, 16, 1),
    "bf16": (4, 16, 1),
    "fp8_e4m3": (10, 8, 1),
    "fp8_e4m3fnuz": (11, 8, 1),
    "fp8_e5m2": (12, 8, 1),
    "fp4": (1, 8, 1),
    "u8": (1, 8, 1),
    "i32": (0, 32, 1),
    "i64": (0, 64, 1),
}
_NAMES = {code: name for name, code in _CODES.items()} | {(17, 4, 2): "fp4"}
_FAMILIES = {0: "int", 1: "uint", 2: "float", 5: "complex", 6: "bool"}
# The protocol's name for each vendor's default stream, whose handle is 0.
_DEFAULT_STREAMS = {"cuda": 1, "hip": 0}


def dlpack_device(rank: _core.Rank) -> tuple[int, int]:
    return _DEVICES[rank.backend], rank.device


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """Memory of warpwire's, for `torch.from_dlpack`, `cupy.from_dlpack` and their like. It stays mapped for them."""

    shape: Shape
    _element: Element
    _memory: _core.Memory
    _device: tuple[int, int]
    _filled_on: tuple[_core.Rank, int] | None = None
    _columns: Shape | None = None
    """The shape of the memory, if its last two axes are the other way round and padded."""

    @classmethod
    def of_bytes(cls, memory: _core.Memory, nbytes: int, device: tuple[int, int]) -> "DeviceArray":
        return cls((nbytes,), Element("u8", 1, _CODES["u8"]), memory, device)

    @property
    def dtype(self) -> str:
        return self._element.name

    def __repr__(self) -> str:
        return f"<warpwire DLPack array: {self.dtype} {list(self.shape)}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("A warpwire array is only lent where it is. Copy it in the library that takes it.")
        if self._filled_on is not None and stream != -1:
            rank, source = self._filled_on
            if rank.is_open and source != stream:
                rank.order(source, stream or 0)
        stored = self._columns or self.shape
        strides = [math.prod(stored[axis + 1 :]) for axis in range(len(stored))]
        if self._columns:
            strides[-2:] = reversed(strides[-2:])
        lent = _core.lend(self._memory, self._element.native, list(self.shape), strides, self._device)
        return lent.__dlpack__(max_version=max_version)


class Loans:
    """Holds arrays until the kernels that use them have run, since their library does not know of that stream."""

    _MOST = 64
    _MOST_IN_A_CALL = 8

    def __init__(self, rank: _core.Rank) -> None:
        self._rank = rank
        self._held: list[_core.Borrowed] = []

    def end_if_done(self) -> None:
        """Call it only between calls: the arrays of a call are taken before its kernel is queued."""
        if self._held and self._rank.is_idle:
            self.end()

    def hold(self, borrowed: _core.Borrowed) -> None:
        if len(self._held) >= self._MOST:
            self._rank.synchronize_all([])
            del self._held[: -self._MOST_IN_A_CALL]
        self._held.append(borrowed)

    def end(self) -> None:
        self._held.clear()


class DlpackLibrary(Library):
    """Gives back arrays of the caller's kind where that has an array API namespace, and else a DeviceArray."""

    def __init__(self, rank: _core.Rank, loans: Loans) -> None:
        super().__init__(rank)
        self._loans = loans
        self._device = dlpack_device(rank)
        self._namespace: Any = None

    def begin_call(self, stream: Any) -> int:
        self._loans.end_if_done()
        return super().begin_call(stream)

    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        if not (hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")):
            raise InvalidArgument(
                f"{name} is a {type(array).__name__}, but must be a NumPy, torch, CuPy or DLPack array."
            )
        if (device := tuple(array.__dlpack_device__())) != self._device:
            kinds = {number: kind for kind, number in _DEVICES.items()}
            raise self._wrong_device(name, f"{kinds.get(device[0], f'DLPack device {device[0]}')}:{device[1]}")
        if self._namespace is None and hasattr(array, "__array_namespace__"):
            self._namespace = array.__array_namespace__()

        borrowed = _core.borrow(self._capsule(array, stream), writing)
        if borrowed is None:
            raise read_only(name) if writing else InvalidArgument(f"{name}.__dlpack__() gave no DLPack capsule.")
        self._loans.hold(borrowed)
        shape = tuple(borrowed.shape)
        if not _is_contiguous(shape, borrowed.strides):
            raise not_contiguous(name, shape, borrowed.strides, "elements")
        return borrowed.address, shape, self._element(borrowed.element)

    def wrap(self, memory: _core.Memory, element: Element, shape: Shape) -> Array:
        return DeviceArray(shape, element, memory, self._device)

    def show(self, wrapped: Array, stream: int, writable: bool) -> Array:
        return self.hand_over(wrapped, stream)

    def turn(self, wrapped: Array, rows: int) -> Array:
        return dataclasses.replace(
            wrapped, shape=(*wrapped.shape[:-2], rows, wrapped.shape[-2]), _columns=wrapped.shape
        )

    def empty(self, element: Element, shape: Shape, stream: int) -> tuple[Array, int]:
        nbytes = max(1, math.prod(shape) * element.nbytes)
        memory = self._rank.allocate_private("A call that returns a new DLPack array", nbytes, stream)
        return self.wrap(memory, element, shape), memory.address

    def hand_over(self, filled: Array, stream: int) -> Array:
        filled = dataclasses.replace(filled, _filled_on=(self._rank, stream))
        return filled if self._namespace is None else self._namespace.from_dlpack(filled)

    def element_named(self, name: str) -> Element:
        return self._element(_CODES[name])

    def _describe(self, native: Any) -> Element:
        code, bits, lanes = native
        if bits * lanes % 8 != 0:
            raise InvalidArgument(f"an array has elements of {bits * lanes} bits. Pass it as packed bytes.")
        other = f"{_FAMILIES[code]}{bits}" if code in _FAMILIES and lanes == 1 else f"DLPack dtype {native}"
        return Element(_NAMES.get(native, other), bits * lanes // 8, native)

    def _capsule(self, array: Array, stream: int) -> Any:
        """The array's library orders its own work before that on `stream`."""
        named = None if self._backend == "cpu" else stream or _DEFAULT_STREAMS[self._backend]
        try:
            return array.__dlpack__(stream=named, max_version=(1, 1))
        except TypeError:
            return array.__dlpack__(stream=named)


def _is_contiguous(shape: Shape, strides: list[int]) -> bool:
    if not strides or 0 in shape:
        return True
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
