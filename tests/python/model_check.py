"""One rank of test_model.py: small transformers models, expert-parallel and unchanged. Run it under torchrun."""

import copy
import sys

import torch
import torch.distributed as dist
import transformers

import warpwire as ww
from hugging_face import spread_experts

COMMON = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "eos_token_id": 1}
CONFIGS = {
    "qwen3": transformers.Qwen3MoeConfig(
        **COMMON, num_key_value_heads=2, moe_intermediate_size=32, num_experts=16, num_experts_per_tok=4
    ),
    "olmoe": transformers.OlmoeConfig(**COMMON, intermediate_size=32, num_experts=11, num_experts_per_tok=3),
}


def make_model(name):
    torch.manual_seed(0)
    config = copy.deepcopy(CONFIGS[name])
    # Large enough for the experts to matter to the logits.
    config.initializer_range = 0.15
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def make_batch(rank, device, seed=0):
    random = torch.Generator().manual_seed(1000 * seed + rank)
    return torch.randint(2, COMMON["vocab_size"], (2, 3 + rank), generator=random).to(device)


def assert_close(actual, expected, name):
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * scale, msg=lambda text: f"{name}: {text}")


def step(model, tokens):
    result = model(tokens, labels=tokens)
    result.loss.backward()
    return result.logits


def check_logits_and_gradients(comm, moe, model, whole):
    tokens = make_batch(comm.rank, comm.backend)
    assert_close(step(model, tokens), step(whole, tokens), "logits")
    comm.synchronize()
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            assert parameter.grad.any(), name
            assert_close(parameter.grad, whole.get_parameter(name).grad, name)

    # An expert's gradient is the sum over all ranks' batches.
    for rank in set(range(comm.size)) - {comm.rank}:
        step(whole, make_batch(rank, comm.backend))
    for ours, theirs in zip(model.model.layers, whole.model.layers, strict=True):
        for expert, number in zip(ours.mlp.experts.experts.values(), moe.local_experts, strict=True):
            assert_close(expert.gate_up.grad, theirs.mlp.experts.gate_up_proj.grad[number], f"gate_up {number}")
            assert_close(expert.down.grad, theirs.mlp.experts.down_proj.grad[number], f"down {number}")


@torch.no_grad()
def check_graph(comm, model, whole):
    tokens = make_batch(comm.rank, "cuda")
    # With a ready mask, transformers has nothing to ask the GPU during the capture.
    mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool, device="cuda").tril()

    def forward(of):
        return of(tokens, attention_mask=mask, use_cache=False).logits

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward(model)
    with torch.cuda.graph(graph, stream=side):
        captured = forward(model)
    for seed in (1, 2, 3):
        tokens.copy_(make_batch(comm.rank, "cuda", seed))
        graph.replay()
        assert_close(captured, forward(model), "graph and eager")
        assert_close(captured, forward(whole), "graph and unchanged")
    comm.synchronize()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with ww.Communicator.from_torch(backend=sys.argv[1], timeout=120) as comm:
        if comm.backend == "cuda":
            torch.cuda.set_device(comm.device)
        for name in CONFIGS:
            model, whole = make_model(name), make_model(name).to(comm.backend)
            moe = spread_experts(model, comm, max_tokens=2 * (3 + comm.size))
            check_logits_and_gradients(comm, moe, model.to(comm.backend), whole)
            print(f"rank {comm.rank}: {name} matches\n", end="", flush=True)
            if comm.backend == "cuda":
                check_graph(comm, model, whole)
                print(f"rank {comm.rank}: {name}'s graph matches\n", end="", flush=True)
    dist.destroy_process_group()
