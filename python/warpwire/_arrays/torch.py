import math
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch

from warpwire import _core, _dtypes
from warpwire._arrays.dlpack import DeviceArray, dlpack_device
from warpwire._arrays.library import Array, Element, Library, Shape, not_contiguous
from warpwire._errors import InvalidArgument


def _stream_by_public_call(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# What torch.compile's own code calls, where this torch has it. The public ways each take a microsecond or two longer.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _stream_by_public_call)
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_empty_on_gpu = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None)
# A later torch may have no torch.jit.trace.
_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _dtypes.SPELLINGS[name])
    return dtype


def to_host(rank: _core.Rank, tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the rank's calls first, and raises their error.

    A copy that did the waiting would not heed Ctrl-C, and would hold up the driver, which the proxy needs over TCP.
    """
    if tensor.is_cuda:
        rank.synchronize(_current_stream(tensor.get_device()))
    else:
        rank.check()
    return tensor.cpu()


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class TorchLibrary(Library):
    def __init__(self, rank: _core.Rank) -> None:
        super().__init__(rank)
        # A torch for ROCm calls its GPUs "cuda" too. No tensor is on a GPU of the vendor that torch was not built for.
        built_for = "hip" if torch.version.hip else "cuda"
        self._on_gpu = self._backend == built_for and torch.backends.cuda.is_built()
        kind = "cuda" if self._backend == built_for else "hip"
        self._device = torch.device("cpu") if self._backend == "cpu" else torch.device(kind, self._ordinal)
        self._reader = _core.tensor_reader(torch.Tensor, dlpack_device(rank), self._elements)

    def read(self, name: str, array: Array, stream: int, writing: bool) -> tuple[int, Shape, Element]:
        if plain := self._reader.read(array):
            return plain
        if array.device != self._device:
            raise self._wrong_device(name, array.device)
        if not array.is_contiguous():
            raise not_contiguous(name, array.shape, array.stride(), "elements")
        dtype = array.dtype
        if array.is_neg() or (dtype.is_complex and array.is_conj()):
            raise InvalidArgument(
                f"{name} is a view that torch negates or conjugates as it reads, so its memory holds other values. "
                "Pass its resolve_conj().resolve_neg()."
            )
        if array.requires_grad and torch.is_grad_enabled():
            warnings.warn(
                f"{name} requires grad, but no gradient flows through this call. Use warpwire.torch for training, or "
                "torch.no_grad() for inference.",
                stacklevel=4,
            )
        return array.data_ptr(), array.shape, self._element(dtype)

    def wrap(self, memory: _core.Memory, element: Element, shape: Shape) -> Array:
        # As bytes, since each torch version takes different dtypes by DLPack.
        raw = DeviceArray.of_bytes(memory, math.prod(shape) * element.nbytes, dlpack_device(self._rank))
        # The tensor is kept, and may be written to outside inference mode later.
        with torch.inference_mode(False):
            return torch.utils.dlpack.from_dlpack(raw.__dlpack__()).view(element.native).view(shape)

    def show(self, wrapped: Array, stream: int, writable: bool) -> Array:
        return wrapped.detach()

    def empty(self, element: Element, shape: Shape, stream: int) -> tuple[Array, int]:
        if not self._on_gpu:
            array = torch.empty(shape, dtype=element.native, device=self._device)
        elif _empty_on_gpu and stream == _current_stream(self._ordinal) and _current_device() == self._ordinal:
            array = _empty_on_gpu(shape, (shape[1], 1) if len(shape) == 2 else _strides(shape), element.native)
        else:
            with self.using(stream):
                array = torch.empty(shape, dtype=element.native, device=self._device)
        return array, array.data_ptr()

    def element_named(self, name: str) -> Element:
        return self._element(torch_dtype(name))

    def _describe(self, native: Any) -> Element:
        return Element(_dtypes.name_of(native), native.itemsize, native)

    def begin_call(self, stream: Any) -> int:
        if _is_tracing():
            warnings.warn(
                "torch.jit.trace does not record this call, so the traced function will give wrong results. Use "
                "torch.compile or a CUDA graph.",
                stacklevel=4,
            )
        return _current_stream(self._ordinal) if stream is None and self._on_gpu else super().begin_call(stream)

    def current_stream(self) -> int:
        # Asking before torch has set itself up for the GPU would do that.
        if self._on_gpu and torch.cuda.is_initialized():
            return _current_stream(self._ordinal)
        return self._own_stream

    def using(self, stream: int) -> AbstractContextManager[Any]:
        if not self._on_gpu:
            return super().using(stream)
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self._device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device))
