"""SmolLM2 in opkit: it loads the weights, compiles the model, and streams an answer.

    pip install ".[llm]"
    python examples/smollm2.py "Why is the sky blue?" --bits 8

docs/compile.md explains it.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opkit as ok
from opkit import graph

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def load_weights(path):
    """A safetensors file is a length, a JSON header, and raw arrays. They are mapped, not read."""
    file = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(bytes(file[8:start]))
    header.pop("__metadata__", None)
    dtypes = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
    weights = {}
    for name, entry in header.items():
        array = file[start:][slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]])
        weights[name] = ok.from_numpy(array.reshape(entry["shape"]))
    return weights


class Llama:
    """The architecture of SmolLM2, for one sequence."""

    def __init__(self, config, weights):
        is_tied = config.get("model_type") == "llama" and config.get("tie_word_embeddings")
        if not is_tied or config.get("rope_scaling") or any(".bias" in name for name in weights):
            raise ValueError("it takes a Llama like SmolLM2: tied, with no bias or rope_scaling.")
        self.config, self.weights = config, weights
        self.width = config["hidden_size"] // config["num_attention_heads"]  # of a head

    def cache_shape(self, length):
        """For each layer, the keys and the values of each head for so many tokens."""
        layers, heads = self.config["num_hidden_layers"], self.config["num_key_value_heads"]
        return layers, 2, 1, heads, length, self.width

    def __call__(self, tokens, cache):
        """The logits of the token after these, and what these add to the cache."""
        past, count = cache.shape[4], tokens.shape[0]
        positions = ok.arange(past, past + count)[:, None]
        visible = ok.arange(past + count) <= positions
        speeds = 1 / self.config["rope_theta"] ** (ok.arange(0, self.width, 2) / self.width)
        angles = positions * speeds
        cos, sin = ok.cat([angles.cos()] * 2, -1), ok.cat([-angles.sin(), angles.sin()], -1)

        def rotated(x):  # each pair of elements is a point, which turns as the position grows
            return x * cos + ok.cat(x.chunk(2, -1)[::-1], -1) * sin

        def heads(x, name):
            return self.linear(x, name).view(1, count, -1, self.width).transpose(1, 2)

        x, added = self.weights["model.embed_tokens.weight"].index_select(0, tokens).float(), []
        for layer in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{layer}."
            h = self.norm(x, at + "input_layernorm")
            q, k, v = (heads(h, f"{at}self_attn.{each}_proj") for each in "qkv")
            q, k = rotated(q), rotated(k)
            added += [k, v]
            k, v = ok.cat([cache[layer, 0], k], 2), ok.cat([cache[layer, 1], v], 2)
            h = ok.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            x = x + self.linear(h.transpose(1, 2).reshape(x.shape), at + "self_attn.o_proj")
            h = self.norm(x, at + "post_attention_layernorm")
            h = ok.silu(self.linear(h, at + "mlp.gate_proj")) * self.linear(h, at + "mlp.up_proj")
            x = x + self.linear(h, at + "mlp.down_proj")
        logits = self.linear(self.norm(x[-1:], "model.norm"), "model.embed_tokens")
        return logits[0], ok.stack(added).view(self.cache_shape(count))

    def linear(self, x, name):
        return ok.linear(x, self.weights[f"{name}.weight"].float())

    def norm(self, x, name):
        weight = self.weights[f"{name}.weight"].float()
        return ok.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])

    def compile(self, bits=None):
        """The same function, for any number of tokens and any length of the cache."""
        tokens = ok.empty(("tokens",), "int64", "meta")
        cache = ok.empty(self.cache_shape("past"), "float32", "meta")
        g = graph.capture(self, {"tokens": tokens, "cache": cache})
        compiled = graph.compile(graph.passes.quantize_weights(g, bits) if bits else g)
        return lambda tokens, cache: compiled({"tokens": tokens, "cache": cache})


def generate(model, step, prompt, most):
    """Yields the likeliest token, again and again. The first step takes the whole prompt."""
    cache, past, tokens = np.empty(model.cache_shape(len(prompt) + most), np.float32), 0, prompt
    for _ in range(most):
        logits, added = step(ok.from_numpy(np.array(tokens)), ok.from_numpy(cache[..., :past, :]))
        cache[..., past : past + len(tokens), :] = added.numpy()
        past, tokens = past + len(tokens), [int(logits.numpy().argmax())]
        if tokens[0] == model.config["eos_token_id"]:
            return
        yield tokens[0]


def fetch(source, name):
    if Path(source).is_dir():
        return str(Path(source, name))
    from huggingface_hub import hf_hub_download  # a folder needs neither it nor a network

    return hf_hub_download(source, name)


def load(source=REPOSITORY):
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    config, weights, tokenizer = (fetch(source, name) for name in files)
    model = Llama(json.loads(Path(config).read_bytes()), load_weights(weights))
    return model, Tokenizer.from_file(tokenizer)


def main():
    parser = argparse.ArgumentParser(description="Ask SmolLM2 a question.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=REPOSITORY, help="a name on Hugging Face, or a folder")
    parser.add_argument("--bits", type=int, choices=[8, 4], help="quantize the weights")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    options = parser.parse_args()
    model, tokenizer = load(options.model)
    prompt, text = tokenizer.encode(CHAT.format(options.prompt)).ids, DecodeStream()
    room = model.config["max_position_embeddings"] - len(prompt)
    if not 0 < options.tokens <= room:
        parser.error(f"--tokens must be from 1 to {room}, which is the room after this prompt.")
    for token in generate(model, model.compile(options.bits), prompt, options.tokens):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
