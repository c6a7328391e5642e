import os
from pathlib import Path

import pytest

from support import ROOT, mpirun, ranks_that_say, torchrun


@pytest.mark.slow
def test_expert_parallel_models_give_the_unchanged_models_logits_and_gradients(backend, monkeypatch):
    size = 4 if backend == "cpu" else 8
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples/python"), prepend=os.pathsep)
    output = torchrun(size, Path(__file__).with_name("model_check.py"), backend)
    for name in ("qwen3", "olmoe"):
        assert ranks_that_say(f"{name} matches", output) == list(range(size))
        assert backend == "cpu" or ranks_that_say(f"{name}'s graph matches", output) == list(range(size))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_the_example_writes_what_the_unchanged_model_writes(launcher, tmp_path):
    import tokenizers
    import transformers

    import model_check

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = model_check.make_model("olmoe")
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)

    prompts = ["w5 w9 w40", "w17"]
    options = ["--model", tmp_path, "--backend=cpu", "--new-tokens=8", *(f"--prompt={prompt}" for prompt in prompts)]
    output = launcher(2, ROOT / "examples/python/hugging_face.py", *options)
    for rank, prompt in enumerate(prompts):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), min_new_tokens=8, max_new_tokens=8)
        assert f"rank {rank}: wrote {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}" in output
