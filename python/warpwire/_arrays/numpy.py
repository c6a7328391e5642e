import math
from typing import Any

import numpy as np

from warpwire import _core, _dtypes
from warpwire._arrays.library import Array, Element, Library, Shape, not_contiguous, read_only
from warpwire._errors import InvalidArgument


class _Bytes:
    """Becomes the base of an array, and so keeps its memory mapped."""

    def __init__(self, memory: _core.Memory, nbytes: int) -> None:
        self._memory = memory
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (memory.address, False)}


class NumpyDtypes(Library):
    """A library whose dtypes are NumPy's."""

    def element_named(self, name: str) -> Element:
        return self._element(np.dtype(_dtypes.SPELLINGS[name]))

    def _describe(self, native: Any) -> Element:
        if native.hasobject:
            raise InvalidArgument(f"an array of dtype {native} holds Python objects, which cannot leave their process.")
        return Element(_dtypes.name_of(native), native.itemsize, native)


class NumpyLibrary(NumpyDtypes):
    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        if self._backend != "cpu":
            raise self._wrong_device(name, "cpu")
        if not array.flags.c_contiguous:
            raise not_contiguous(name, array.shape, array.strides, "bytes")
        if writing and not array.flags.writeable:
            raise read_only(name)
        return array.ctypes.data, array.shape, self._element(array.dtype)

    def wrap(self, memory: _core.Memory, element: Element, shape: Shape) -> Array:
        return np.asarray(_Bytes(memory, math.prod(shape) * element.nbytes)).view(element.native).reshape(shape)

    def show(self, wrapped: Array, stream: int, writable: bool) -> Array:
        shown = wrapped.view()
        shown.flags.writeable = writable
        return shown

    def empty(self, element: Element, shape: Shape, stream: int) -> tuple[Array, int]:
        array = np.empty(shape, element.native)
        return array, array.ctypes.data
