"""DeepEP's first interface."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from warpwire.compat.deep_ep._config import Config
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._low_latency import LowLatencyCalls
from warpwire.compat.deep_ep._masks import MaskCalls
from warpwire.compat.deep_ep._rows import Mover
from warpwire.compat.deep_ep._throughput import ThroughputCalls
from warpwire.compat.deep_ep._workspace import Pair
from warpwire.compat.deep_ep.utils.event import EventHandle, EventOverlap

_TIMEOUT_SECONDS = 100.0  # DeepEP's.


class Buffer(ThroughputCalls, LowLatencyCalls, MaskCalls):
    """Dispatch and combine, in throughput and low-latency modes. Creating it and its calls are collective.

    It works on torch's current GPU, or on the CPU if torch has none.

    Args:
        group: A torch process group, or a `warpwire.Communicator`, whose device and timeout it then takes.
        num_nvl_bytes: The first size of the throughput workspace, which grows as calls need.
        num_rdma_bytes: With `low_latency_mode`, likewise of the two low-latency workspaces together.
        enable_shrink: Allows the mask calls.
        comm: An mpi4py communicator, in place of `group`.
    """

    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        use_fabric: bool = False,
    ) -> None:
        self._link = Link(group, comm, _TIMEOUT_SECONDS)
        self.group = comm if group is None else group
        self.rank, self.group_size = self._link.rank, self._link.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._mover = Mover(self._link, num_nvl_bytes)
        half = num_rdma_bytes // 2 if low_latency_mode else 0
        self._padded = Pair(self._link, half, half)
        self._start_masks()

    def destroy(self) -> None:
        """Waits for all ranks, and lets go of the memory."""
        self._link.close()
        self._mover.close()
        self._padded.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Programs ask this to learn whether they may send FP8, which every backend can."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Bounds the SMs of throughput calls that have no config, and of the configs that are made later."""
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """The same for any number of ranks."""
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        """The same for any number of ranks."""
        return Config(Buffer.num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        """An event after the current stream's work so far, for `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of asynchronous calls, and outside a capture of those with `previous_event`. None on the CPU."""
        return self._link.stream

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """A new tensor, empty if there is no `size`. Programs zero this, which would harm the workspace."""
        return torch.empty((0,) if size is None else size, dtype=dtype, device=self._link.device)
