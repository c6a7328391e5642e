"""Spreads the experts of a transformers 5 model (Qwen3-MoE, OLMoE, Granite MoE) over the ranks, and generates text.

    torchrun --nproc-per-node 4 hugging_face.py --model ibm-granite/granite-3.1-1b-a400m-instruct

Each rank keeps the attention layers and the routers, and has a prompt of its own.
"""

import argparse
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import warpwire as ww
from warpwire.torch import ExpertParallel

PROMPTS = ["The capital of France is", "Water boils at", "To sort a list in Python,", "The largest planet is"]


class Expert(nn.Module):
    """One expert, copied out of the tensors in which transformers keeps them all."""

    def __init__(self, experts: Any, index: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(experts.gate_up_proj[index].detach().clone())
        self.down = nn.Parameter(experts.down_proj[index].detach().clone())
        self.activation = experts.act_fn

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = nn.functional.linear(x, self.gate_up).chunk(2, dim=-1)
        return nn.functional.linear(self.activation(gate) * up, self.down)


def spread_experts(model: Any, comm: ww.Communicator, max_tokens: int) -> ww.MoeExchange:
    """Replaces each MoE block's experts with this rank's share of them. All layers use one exchange."""
    blocks = [block for block in model.modules() if hasattr(getattr(block, "experts", None), "gate_up_proj")]
    if not blocks or {name for name, _ in blocks[0].experts.named_parameters()} != {"gate_up_proj", "down_proj"}:
        raise ValueError(f"{type(model).__name__} has no experts of just a gate_up_proj and a down_proj.")
    moe = ww.MoeExchange(
        comm,
        num_experts=len(blocks[0].experts.gate_up_proj),
        top_k=model.config.num_experts_per_tok,
        hidden=model.config.hidden_size,
        max_tokens=max_tokens,
        dtype=model.dtype,
    )
    for block in blocks:
        # Both are called with the tokens, their expert ids and their weights.
        block.experts = ExpertParallel(moe, [Expert(block.experts, index) for index in moe.local_experts])
    return moe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", action="append", help="one for each rank, in turn")
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument("--dtype", default="auto", help="such as float32; by default the checkpoint's")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in arguments.prompt or PROMPTS]

    # Some ranks may take minutes longer to load the model than others.
    with ww.Communicator.from_env(backend=arguments.backend, timeout=600) as comm:
        spread_experts(model, comm, max_tokens=max(prompt.input_ids.numel() for prompt in prompts))
        device = "cpu" if comm.backend == "cpu" else f"cuda:{comm.device}"
        # A rank that stopped early would leave its peers without its experts, so all make the same number of steps.
        tokens = model.to(device).generate(
            **prompts[comm.rank % len(prompts)].to(device),
            do_sample=False,
            min_new_tokens=arguments.new_tokens,
            max_new_tokens=arguments.new_tokens,
        )
        comm.synchronize()
        print(f"rank {comm.rank}: wrote {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
