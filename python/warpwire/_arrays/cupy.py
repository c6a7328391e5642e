import math
from contextlib import AbstractContextManager
from typing import Any

import cupy

from warpwire import _core
from warpwire._arrays.library import Array, Element, Shape, not_contiguous
from warpwire._arrays.numpy import NumpyDtypes


class _Handle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class CupyLibrary(NumpyDtypes):
    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        if self._backend == "cpu" or array.device.id != self._ordinal:
            raise self._wrong_device(name, f"cuda:{array.device.id}")
        if not array.flags.c_contiguous:
            raise not_contiguous(name, array.shape, array.strides, "bytes")
        return array.data.ptr, array.shape, self._element(array.dtype)

    def wrap(self, memory: _core.Memory, element: Element, shape: Shape) -> Array:
        span = cupy.cuda.UnownedMemory(memory.address, math.prod(shape) * element.nbytes, memory, self._ordinal)
        return cupy.ndarray(shape, element.native, cupy.cuda.MemoryPointer(span, 0))

    def empty(self, element: Element, shape: Shape, stream: int) -> tuple[Array, int]:
        with cupy.cuda.Device(self._ordinal), self.using(stream):
            array = cupy.empty(shape, element.native)
        return array, array.data.ptr

    def current_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self._ordinal).ptr)

    def using(self, stream: int) -> AbstractContextManager[Any]:
        if stream == self.current_stream():
            return super().using(stream)
        # CuPy 14 deprecates the one for the other.
        adopt = getattr(cupy.cuda.Stream, "from_external", None)
        scope: AbstractContextManager[Any] = adopt(_Handle(stream)) if adopt else cupy.cuda.ExternalStream(stream)
        return scope
