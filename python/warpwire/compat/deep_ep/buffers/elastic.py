"""DeepEP's second interface: layout "tokens", or "experts" with `do_expand`."""

from typing import Any

import torch
from torch import Tensor

from warpwire import Communicator, InvalidArgument, Unsupported
from warpwire.compat.deep_ep._config import estimate_for_tokens
from warpwire.compat.deep_ep._elastic_calls import ElasticCalls
from warpwire.compat.deep_ep._ep_handle import EPHandle
from warpwire.compat.deep_ep._link import Link
from warpwire.compat.deep_ep._rows import Mover
from warpwire.compat.deep_ep.utils.event import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]

_SMS_BESIDE_COMPUTE = 20  # Each copies about 50 GB/s, so these fill an NVLink.


class ElasticBuffer(ElasticCalls):
    """Dispatch and combine. Creating it and its calls are collective.

    It works on torch's current GPU, or on the CPU if torch has none. Results are always deterministic.

    Args:
        group: A torch process group, or a `warpwire.Communicator`, whose device and timeout it then takes.
        num_bytes: The first size of the workspace, which grows as calls need. By default `get_buffer_size_hint`.
        num_gpu_timeout_secs: Bounds every wait.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise Unsupported(f"ElasticBuffer: num_cpu_bytes={num_cpu_bytes} is for Engram, which warpwire lacks.")
        if num_bytes is None:
            if num_max_tokens_per_rank < 1 or hidden < 1:
                raise InvalidArgument("ElasticBuffer: pass num_bytes, or num_max_tokens_per_rank and hidden.")
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self._link = link = Link(group, None, num_gpu_timeout_secs)
        self._mover = Mover(link, num_bytes)
        self.group, self.rank_idx, self.num_ranks = group, link.rank, link.size
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, num_max_tokens_per_rank
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.allow_multiple_reduction = allow_hybrid_mode, allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, link.rank
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self._token: Tensor = torch.zeros(1, dtype=torch.int32, device=link.device)
        # The first call may come on another stream, or in a capture.
        self.barrier(with_cpu_sync=True)

    def destroy(self) -> None:
        """Waits for all ranks, and lets go of the memory."""
        self._link.close()
        self._mover.close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The bytes for the worst case without `do_expand`."""
        ranks = group.size if isinstance(group, Communicator) else group.size()
        return estimate_for_tokens(ranks, num_max_tokens_per_rank, hidden, num_topk)

    @staticmethod
    def capture() -> EventHandle:
        """An event after the current stream's work so far, for `previous_event`."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of asynchronous calls, and outside a capture of those with `previous_event`. None on the CPU."""
        return self._link.stream

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Later work on the current stream waits for all ranks, and with `with_cpu_sync` so does the host."""
        with self._link.call(False):
            self._link.comm.all_reduce(self._token, out=self._token)
        if with_cpu_sync:
            self._link.comm.synchronize()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks of this one."""
        return len(self._link.nodes), len(self._link.comm.local_ranks)

    def get_logical_domain_size(self) -> tuple[int, int]:
        """1 and the ranks, as without hybrid mode: results do not show how nodes forward."""
        return 1, self._link.size

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """A value for `num_sms`: 20 with `prefer_overlap_with_compute`, and else all."""
        if self.prefer_overlap_with_compute or self._link.stream is None:
            return _SMS_BESIDE_COMPUTE
        return int(torch.cuda.get_device_properties(self._link.device).multi_processor_count)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """A value for `num_qps`, which has no effect."""
        return self.num_allocated_qps
