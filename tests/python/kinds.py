"""Turns NumPy arrays into those of each library, on the communicator's device, and back."""

import ml_dtypes  # noqa: F401
import numpy as np


class Foreign:
    """An array of a library that warpwire has never heard of."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


def send(comm, kind, array):
    if array is None or kind == "numpy":
        return array
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if kind == "cupy":
        import cupy

        result = cupy.empty(array.shape, array.dtype)
        result.data.copy_from_host(raw.ctypes.data, raw.nbytes)
        return result
    import torch

    result = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=comm.backend)
    if raw.size:
        result.view(-1).view(torch.uint8).copy_(torch.tensor(raw))
    return Foreign(result) if kind == "dlpack" else result


def fetch(array):
    """A copy on the host."""
    if array is None or isinstance(array, np.ndarray):
        return None if array is None else array.copy()
    if library_of(array) == "cupy":
        return array.get()
    import torch

    tensor = (array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)).detach().cpu()
    result = np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
    if result.size:
        result.reshape(-1).view(np.uint8)[:] = tensor.reshape(-1).view(torch.uint8).numpy()
    return result


def library_of(array):
    name = type(array).__module__.partition(".")[0]
    return name if name in ("numpy", "torch", "cupy") else "dlpack"


def address(array):
    if library_of(array) == "numpy":
        return array.ctypes.data
    if library_of(array) == "cupy":
        return array.data.ptr
    import torch

    return (array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)).data_ptr()
