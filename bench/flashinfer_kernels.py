"""FlashInfer's one-sided MoE all-to-all, called through the module that the package compiles.

Its Python classes need NVLink and a GPU for each rank. The module takes any [ranks, bytes] tensor as its workspace.
"""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from round_trip_check import EXPERTS, HIDDEN, TOP_K, Buffers, Rows, Workload


@dataclass(frozen=True)
class Setting:
    """The defaults are the package's."""

    dispatch_block: int = 256
    combine_block: int = 256
    dependent_launch: bool = True


def installed_module() -> tuple[str, Path]:
    """The package's version and its module, which it compiles on first use."""
    import flashinfer.jit.comm

    recipes = flashinfer.jit.comm
    recipe = getattr(recipes, "gen_nvlink_one_sided_alltoall_module", None) or recipes.gen_moe_alltoall_module
    module = recipe()
    module.build_and_load()
    return flashinfer.__version__, module.get_library_path()


@cache
def load(file: Path, block: int) -> Any:
    """A module reads its block sizes once, so each size has a copy of its own."""
    import tvm_ffi

    with tempfile.TemporaryDirectory() as folder:
        return tvm_ffi.load_module(shutil.copy(file, Path(folder, f"{block}.so")))


class Peer(ABC):
    """All ranks of one release. It leaves out the kernel that marks unused rows, which a caller may do without."""

    choices: dict[str, Sequence[Any]]
    """For each field of `Setting` that the release heeds."""

    def __init__(self, file: Path, workload: Workload, plain: bool) -> None:
        self.buffers: dict[int, Buffers] = {}
        self._file, self._workload = file, workload
        self._ranks, self._tokens = workload.ranks, workload.tokens
        self._rows = self._ranks * self._tokens
        self._dispatch_bytes = sum(array.nbytes for array in workload.all)
        self._combine_bytes = self._rows * HIDDEN * 2
        self._plain = workload.new_results(self._rows) if plain else None
        self._out = workload.new_results(self._tokens)
        self._initialize(load(file, Setting.dispatch_block))

    def queue(self, setting: Setting, rank: int) -> None:
        """A round trip on torch's current stream."""
        os.environ["TLLM_MOE_A2A_DISPATCH_BLOCK_SIZE"] = str(setting.dispatch_block)
        os.environ["TLLM_MOE_A2A_COMBINE_BLOCK_SIZE"] = str(setting.combine_block)
        sent, early = self._workload.sent[rank], setting.dependent_launch
        offsets, y_offset = self._dispatch(load(self._file, setting.dispatch_block), rank, sent, early)
        if rank not in self.buffers:
            received = Rows(*(self._view(rank, offset, like) for offset, like in zip(offsets, sent, strict=True)))
            y = self._plain[rank] if self._plain else self._view(rank, y_offset, self._out[rank])
            self.buffers[rank] = Buffers(received, y, self._out[rank], masked=False)
        y = self.buffers[rank].y.view(self._ranks, self._tokens, HIDDEN)
        self._combine(load(self._file, setting.combine_block), rank, y, y_offset, early)

    def _allocate(self, nbytes: int) -> None:
        # Whole pages for each rank, as the package's own allocator gives.
        page = 2 << 20
        shape = self._ranks, -(-nbytes // page) * page
        self._workspace = torch.empty(shape, dtype=torch.uint8, device=self._workload.device)

    def _view(self, rank: int, offset: int, like: torch.Tensor) -> torch.Tensor:
        return self._workspace[rank, offset : offset + self._ranks * like.nbytes].view(like.dtype).view(self._rows, -1)

    def _place(self, rank: int) -> tuple[Any, ...]:
        return self._workspace, self._layout, self._tokens, rank, self._ranks, TOP_K

    @abstractmethod
    def _initialize(self, module: Any) -> None:
        self._layout: Any

    @abstractmethod
    def _dispatch(self, module: Any, rank: int, sent: Rows, early: bool) -> tuple[Sequence[int], int]:
        """Where the received arrays and the experts' results lie in the rank's part of the workspace."""

    @abstractmethod
    def _combine(self, module: Any, rank: int, y: torch.Tensor, y_offset: int, early: bool) -> None: ...


class MoeAlltoAll(Peer):
    """`flashinfer.comm.MoeAlltoAll`, as in 0.7.2, the last release that has it and lets its block sizes be set."""

    # 448 threads take a row of FP8 in one step. Its kernels use too many registers to launch with 1024.
    BLOCKS = (64, 128, 256, 448, 512)
    choices = {"dispatch_block": BLOCKS, "combine_block": BLOCKS, "dependent_launch": (True, False)}  # noqa: RUF012

    def _initialize(self, module: Any) -> None:
        control_bytes, padding = module.moe_a2a_get_aux_data_size(self._ranks, self._tokens, 0), 128
        self._allocate(control_bytes + self._dispatch_bytes + padding + self._combine_bytes)
        for rank in range(self._ranks):
            self._layout = module.moe_a2a_initialize(self._workspace, rank, self._ranks, self._tokens, 0)

    def _dispatch(self, module: Any, rank: int, sent: Rows, early: bool) -> tuple[Sequence[int], int]:
        statistics, rank_mask = None, (False, None)
        offsets, _, y_offset, *_ = module.moe_a2a_dispatch(
            sent.ids, list(sent), *self._place(rank), EXPERTS, early, statistics, *rank_mask
        )
        return [offset - rank * self._workspace.stride(0) for offset in offsets], y_offset

    def _combine(self, module: Any, rank: int, y: torch.Tensor, y_offset: int, early: bool) -> None:
        in_workspace, unquantized, rank_mask = not self._plain, (None, None, 1.0, 2, False), (False, None)
        module.moe_a2a_combine_into(
            y, self._tokens, *self._place(rank), y_offset, in_workspace, *unquantized, early, *rank_mask,
            self._out[rank],
        )  # fmt: skip


class OneSidedAlltoAll(Peer):
    """`flashinfer.moe_ep.NVLinkOneSidedAlltoAll`, as in 0.7.8. Its blocks have 256 threads.

    This is its fence protocol. The other, which polls the data, is built only for Blackwell.
    """

    TIMEOUT_SECONDS = 10
    choices = {"dependent_launch": (True, False)}  # noqa: RUF012

    def _initialize(self, module: Any) -> None:
        constants = {
            str(name).removeprefix("MOE_A2A_"): value
            for name, value in zip(*module.moe_a2a_get_metainfo_index_pairs(), strict=True)
        }
        padding = constants["MAX_PAYLOADS"] * constants["WORKSPACE_ALIGNMENT"]
        self._layout = torch.empty(constants["NUM_METAINFO_FIELDS"], dtype=torch.int64)
        sizes = self._dispatch_bytes + padding, self._combine_bytes
        module.moe_a2a_get_workspace_layout(self._ranks, self._tokens, TOP_K, *sizes, 0, 0, False, self._layout)
        self._allocate(int(self._layout[constants["WORKSPACE_SIZE_INDEX"]]))
        for rank in range(self._ranks):
            module.moe_a2a_initialize(self._workspace, self._layout, rank, self._ranks)

    def _dispatch(self, module: Any, rank: int, sent: Rows, early: bool) -> tuple[Sequence[int], int]:
        statistics, fence_protocol, rank_mask = None, (False, -1, -1, False), (False, None)
        offsets, y_offset, _ = module.moe_a2a_dispatch(
            sent.ids, list(sent), *self._place(rank), EXPERTS, statistics, *fence_protocol, *rank_mask,
            self.TIMEOUT_SECONDS, early,
        )  # fmt: skip
        return offsets, y_offset

    def _combine(self, module: Any, rank: int, y: torch.Tensor, y_offset: int, early: bool) -> None:
        in_workspace, rank_mask = not self._plain, (False, None)
        as_fp8 = counted_writes = polls_data = False
        module.moe_a2a_combine(
            y, self._tokens, *self._place(rank), y_offset, in_workspace, as_fp8, counted_writes, *rank_mask,
            self._out[rank], self.TIMEOUT_SECONDS, early, polls_data,
        )  # fmt: skip


def open_peer(file: Path, workload: Workload, plain: bool) -> Peer:
    newer = load(file, Setting.dispatch_block).implements_function("moe_a2a_get_workspace_layout")
    return (OneSidedAlltoAll if newer else MoeAlltoAll)(file, workload, plain)
