"""examples/smollm2.py on a tiny random model, against `transformers`."""

import json
import runpy
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from optional_packages import oracle

import opkit as ok
from opkit import graph

EXAMPLE = Path(__file__).parent.parent / "examples/smollm2.py"
PROMPT = [5, 9, 33, 2, 17]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_theta": 500,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}


@pytest.fixture(scope="module")
def theirs(torch, tmp_path_factory):
    """A model whose weights bfloat16 holds, and the file that it saved them in."""
    folder = tmp_path_factory.mktemp("llama")
    with warnings.catch_warnings(action="ignore"):
        transformers = oracle("transformers")
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
        for weight in model.eval().requires_grad_(False).parameters():
            weight.add_(torch.randn_like(weight) / 8)
            weight.copy_(weight.bfloat16())
        weights = {name: x.bfloat16() for name, x in model.named_parameters()}
        oracle("safetensors.torch").save_file(weights, folder / "model.safetensors")
    return model, folder / "model.safetensors"


@pytest.fixture(scope="module")
def example(theirs):
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def model(example, theirs):
    return example["Llama"](CONFIG, example["load_weights"](theirs[1]))


@pytest.mark.parametrize("compiled", [False, True])
def test_its_logits_and_greedy_tokens_are_those_of_transformers(
    torch, theirs, example, model, compiled
):
    function, logits = model.compile() if compiled else model, []

    def step(tokens, cache):
        results = function(tokens, cache)
        logits.append(results[0].numpy())
        return results

    with ok.kernel_library("optimized" if compiled else "portable"):
        tokens = list(example["generate"](model, step, PROMPT, 8))
    wanted = theirs[0](torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(logits, wanted.numpy(), atol=1e-4)
    assert tokens == wanted.argmax(-1).tolist() and len(set(tokens)) > 2


def test_quantized_weights_change_the_logits_a_little(model):
    inputs = ok.tensor(PROMPT), ok.empty(model.cache_shape(0))
    with ok.kernel_library("portable"):
        exact, *rounded = (model.compile(bits)(*inputs)[0].numpy() for bits in (None, 8, 4))
    errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in rounded]
    assert 0 < errors[0] < 0.05 < errors[1] < 0.6


def test_a_token_is_fused_and_does_not_copy_the_cache(model):
    shapes = {"tokens": (("tokens",), "int64"), "cache": (model.cache_shape("past"), "float32")}
    compiled = graph.compile(
        graph.capture(model, {k: ok.empty(*v, "meta") for k, v in shapes.items()})
    )
    cache = ok.zeros(model.cache_shape(900))
    with ok.kernel_library("optimized"):
        short, long = (
            compiled.program({"tokens": [1], "cache": cache.narrow(4, 0, n)}) for n in (9, 809)
        )
    steps = Counter(long.plan.steps)
    assert (steps["fused::attention"], steps["fused::rms_norm"], steps["fused::linear"]) == (
        2,
        5,
        15,
    )
    assert not long.kept and "one program" in repr(compiled)
    assert long.plan.nbytes - short.plan.nbytes < 800 * 32  # a layer's keys take 128 bytes a token


def test_it_runs_without_pytorch(theirs):
    code = f"""
import json, runpy, sys
sys.modules.update(torch=None, transformers=None, safetensors=None)
import opkit as ok
example = runpy.run_path(sys.argv[1])
model = example["Llama"](json.loads(sys.argv[2]), example["load_weights"](sys.argv[3]))
with ok.kernel_library("portable"):
    assert len([*example["generate"](model, model.compile(), {PROMPT}, 2)]) == 2
"""
    subprocess.run([sys.executable, "-c", code, EXAMPLE, json.dumps(CONFIG), theirs[1]], check=True)
