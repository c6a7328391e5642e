"""Passes a unique id from rank 0 through a group that torch or MPI has set up.

Their own waits take no notice of Ctrl-C or of our timeout, so the broadcasts are started and then polled.
"""

import time
from collections.abc import Callable
from typing import Any

from warpwire import _core
from warpwire._errors import Error, InvalidArgument, PeerError

Place = tuple[bytes, int, int]
"""The unique id, this rank's number and the number of ranks."""

# A broadcast that was given up may still write to its buffer.
_unfinished: list[object] = []


def through_torch(group: Any, options: _core.Options) -> Place:
    import torch
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        raise InvalidArgument("from_torch: call torch.distributed.init_process_group first, or use from_env.")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgument(f"from_torch: group={group!r} is not a process group that this process is in.")

    def broadcast(data: bytearray) -> bytes:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        tensor = torch.frombuffer(data, dtype=torch.uint8).to(device)
        work = dist.broadcast(tensor, dist.get_global_rank(group, 0), group, async_op=True)
        _poll("from_torch", work.is_completed, group.rank(), options.timeout, (work, tensor))
        work.wait()
        return bytes(tensor.tolist())

    return _share("from_torch", group.rank(), options.interface, broadcast), group.rank(), group.size()


def through_mpi(comm: Any, options: _core.Options) -> Place:
    if not (hasattr(comm, "Ibcast") and comm and not comm.Is_inter()):
        raise InvalidArgument(f"from_mpi: {comm!r} is not an mpi4py intracommunicator that this process is in.")

    def broadcast(data: bytearray) -> bytes:
        request = comm.Ibcast(data, 0)
        _poll("from_mpi", request.Test, comm.Get_rank(), options.timeout, (request, data))
        return bytes(data)

    return _share("from_mpi", comm.Get_rank(), options.interface, broadcast), comm.Get_rank(), comm.Get_size()


def _share(operation: str, rank: int, interface: str, broadcast: Callable[[bytearray], bytes]) -> bytes:
    blank = bytearray(_core.UNIQUE_ID_BYTES)
    try:
        data = bytearray(_core.unique_id(interface)) if rank == 0 else blank
    except Error:
        broadcast(blank)
        raise
    if not any(unique_id := broadcast(data)):
        raise PeerError(f"{operation}: rank 0 could not make a unique id.", [0])
    return unique_id


def _poll(operation: str, is_done: Callable[[], bool], rank: int, timeout: float, in_use: object) -> None:
    _unfinished.append(in_use)
    deadline = time.monotonic() + timeout
    while not is_done():
        if time.monotonic() < deadline:
            time.sleep(0.001)
        elif rank == 0:
            raise PeerError(f"{operation}: not every rank took the unique id within {timeout} s.")
        else:
            raise PeerError(f"{operation}: rank 0's unique id did not reach rank {rank} within {timeout} s.", [0])
    _unfinished[:] = [entry for entry in _unfinished if entry is not in_use]
