from collections.abc import Iterable

import torch
from torch import Tensor, nn

from warpwire._arrays.torch import to_host, torch_dtype
from warpwire._errors import InvalidArgument
from warpwire._moe import MoeExchange
from warpwire.torch._functions import combine, dispatch


class ExpertParallel(nn.Module):
    """The experts of one MoE layer, spread over the ranks: it dispatches, runs this rank's experts, and combines.

    Eagerly, each expert gets only its own rows, and the host waits to learn how many they are. It cannot under
    torch.compile or in a CUDA graph, so there each expert runs on all `moe.capacity` rows and is masked. That suits
    decoding; for large batches call `dispatch` and `combine` round a grouped GEMM.

    Args:
        moe: Of layout "tokens", with f32, f16 or bf16 rows that it does not quantise. Several layers can share it.
        experts: One module for each of `moe.local_experts`, from [rows, hidden] to [rows, hidden].
    """

    def __init__(self, moe: MoeExchange, experts: Iterable[nn.Module]) -> None:
        super().__init__()
        self.moe = moe
        if moe._rows.layout != "tokens" or moe._rows.code_dtype is not None:
            raise InvalidArgument(
                'ExpertParallel needs an exchange of layout "tokens" with no quantize. With this one, call '
                "warpwire.torch.dispatch and combine round your experts."
            )
        experts = list(experts)
        if len(experts) != len(moe.local_experts):
            raise InvalidArgument(
                f"ExpertParallel: {len(experts)} experts were passed, but this rank has {moe.local_experts}."
            )
        # By their numbers in the whole layer, so that no rank's state dict fits another's experts.
        self.experts = nn.ModuleDict(zip(map(str, moe.local_experts), experts, strict=True))  # type: ignore[arg-type]
        self._token_dtype = torch_dtype(moe._rows.dtypes[0])
        self._placed = moe._local_experts
        # A run of consecutive ids shares what is taken off them to give their places.
        shifts = [0 if moe._rows.local_ids else expert - place for place, expert in enumerate(self._placed)]
        self._runs = [(shifts.index(shift) + shift, shift) for shift in sorted(set(shifts))]
        self._result_dtype = torch_dtype(moe._rows.combine_dtypes[0])

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Each token's sum of weight * expert(token). `x` is [..., hidden], and the others are [..., top_k]."""
        if self.moe._local_experts != self._placed:
            error = InvalidArgument(f"it holds experts {self._placed}, but the rank now has {self.moe._local_experts}.")
            raise self.moe._refusal("ExpertParallel", error)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(self._token_dtype)
        got = dispatch(self.moe, x.flatten(0, -2), expert_ids.flatten(0, -2), weights.flatten(0, -2))
        assert got.weights is not None and got.expert_ids is not None
        chosen, shares = self._by_expert(got.expert_ids, got.weights)
        if len(self.experts) == 0:
            # It must still take part in the backward pass.
            y = (got.tokens + shares) * 0
        elif torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            y = self._run_on_all_rows(got.tokens, chosen, shares)
        else:
            y = self._run_on_own_rows(got.tokens, chosen, shares, to_host(self.moe._rank, got.expert_counts).tolist())
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Peers need this rank in the backward pass, even if nothing here is being trained.
            y.requires_grad_()
        return combine(self.moe, y.to(self._result_dtype), got).view(x.shape)

    def _by_expert(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each row chose each local expert, and with what weight. A last column takes the other slots."""
        count = len(self.experts)
        columns = torch.full_like(ids, count, dtype=torch.int64)
        for first, shift in self._runs:
            columns = torch.where(ids >= first, ids - shift, columns)
        blank = weights.new_zeros((len(ids), count + 1))
        return blank.scatter(1, columns, 1.0) != 0, blank.scatter_add(1, columns, weights)

    def _run_on_all_rows(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        y = torch.zeros_like(tokens, dtype=torch.float32)
        for index, expert in enumerate(self.experts.values()):
            rows = torch.where(chosen[:, index, None], tokens, 0)
            y = y + torch.where(chosen[:, index, None], shares[:, index, None] * expert(rows), 0)
        return y

    def _run_on_own_rows(self, tokens: Tensor, chosen: Tensor, shares: Tensor, counts: list[int]) -> Tensor:
        columns, rows = chosen[:, :-1].T.nonzero(as_tuple=True)
        groups = zip(
            self.experts.values(),
            rows.split(counts),
            tokens[rows].split(counts),
            shares[rows, columns].split(counts),
            strict=True,
        )
        y = torch.zeros_like(tokens, dtype=torch.float32)
        for expert, own_rows, own_tokens, own_shares in groups:
            # In training an idle expert runs too, so that every rank's result depends on its inputs and parameters.
            if len(own_rows) != 0 or torch.is_grad_enabled():
                y.index_add_(0, own_rows, own_shares[:, None] * expert(own_tokens))
        return y
