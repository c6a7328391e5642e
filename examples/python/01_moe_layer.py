"""One MoE layer in NumPy, on the CPU. Start it with any of:

python 01_moe_layer.py
warpwire run -n 4 -- python 01_moe_layer.py --launched
torchrun --nproc-per-node 4 01_moe_layer.py --launched
mpirun -n 4 python 01_moe_layer.py --launched
"""

import sys

import numpy as np

import warpwire as ww

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 16, 4, 64, 32


def layer(comm: ww.Communicator) -> str:
    # Every rank makes the same experts here so that it can check its result. A real one holds only its own.
    matrices = np.random.default_rng(0).standard_normal((EXPERTS, HIDDEN, HIDDEN), np.float32)
    random = np.random.default_rng(1 + comm.rank)
    tokens = random.integers(1, MAX_TOKENS)
    x = random.standard_normal((tokens, HIDDEN), np.float32)
    expert_ids = random.random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K].copy()
    weights = random.random((tokens, TOP_K), np.float32)

    moe = ww.MoeExchange(comm, num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS, dtype="f32")
    got = moe.dispatch(x, expert_ids, weights)
    assert got.weights is not None

    # Each received row gets the weighted sum of this rank's experts. Writing it into `output` saves a copy.
    y = got.output[: got.count]
    y[:] = 0
    for expert in moe.local_experts:
        rows, slots = np.nonzero(got.expert_ids == expert)
        y[rows] += got.weights[rows, slots, None] * (got.tokens[rows] @ matrices[expert])
    out = moe.combine(y, got)
    comm.synchronize()

    np.testing.assert_allclose(out, np.einsum("tk,th,tkhi->ti", weights, x, matrices[expert_ids]), atol=1e-3)
    return f"rank {comm.rank}: correct; it sent {tokens} tokens and received {got.count}"


if __name__ == "__main__":
    if "--launched" in sys.argv:
        with ww.Communicator.from_env(backend="cpu") as world:
            print(layer(world))
    else:
        print(*ww.spawn(layer, ranks=4, backend="cpu"), sep="\n")
