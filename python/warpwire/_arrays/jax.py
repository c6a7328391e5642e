import math

from warpwire._arrays.dlpack import DlpackLibrary
from warpwire._arrays.library import Array, Element, Library, Shape, read_only


class JaxLibrary(DlpackLibrary):
    """JAX takes it that arrays never change, and reads them when it likes. So it gets copies of the exchange's."""

    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        if writing:
            raise read_only(name)
        return super().read(name, array, stream, writing)

    def show(self, wrapped: Array, stream: int, writable: bool) -> Array:
        stored = wrapped._columns or wrapped.shape
        copy, address = self.empty(wrapped._element, stored, stream)
        self._rank.copy(address, wrapped._memory.address, math.prod(stored) * wrapped._element.nbytes, stream)
        shown = self.hand_over(copy, stream)
        return Library.turn(self, shown, wrapped.shape[-2]) if wrapped._columns else shown
