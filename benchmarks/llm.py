"""SmolLM2-135M beside eager PyTorch, in one run, with the same threads and the tokens checked.

    python benchmarks/llm.py [NAME ...] [--threads N] [--tokens N] [--rounds N]

It measures examples/smollm2.py, and the model of `transformers` through `graph.from_torch` with a
growing cache and with a static one. It needs the `oracle` extra, and takes about two minutes.
"""

import argparse
import itertools
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
from manual import met
from timing import SETTLE, markdown_table
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opkit as ok
from opkit import graph

EXAMPLE = Path(__file__).parent.parent / "examples/smollm2.py"
QUESTION = "Why is the sky blue?"
TARGETS = {None: 2, 8: 4}  # times PyTorch's speed, by the bits of a weight
STATIC_LENGTH = 256

smollm2 = argparse.Namespace(**runpy.run_path(str(EXAMPLE)))


@torch.inference_mode()
def eager(model, prompt):
    cache, tokens = DynamicCache(config=model.config), prompt
    while True:
        logits = model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits
        tokens = [logits[0, -1].argmax().item()]
        yield tokens[0]


def example(bits, most):
    model, _ = smollm2.load()
    return partial(smollm2.generate, model, model.compile(bits), most=most)


class WithGrowingCache(torch.nn.Module):
    """The keys and values of each layer go in, and come out longer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True), config=self.model.config)
        logits = self.model(ids, cache=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def empty_cache(config, length):
    shape = 1, config.num_key_value_heads, length, config.head_dim
    return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]


def export_growing(model):
    tokens, past = (torch.export.Dim(name, max=4096) for name in ("tokens", "past"))
    cache = empty_cache(model.config, 5)
    examples, shapes = (torch.tensor([[1, 2, 3]]), cache), [{1: tokens}, [{2: past}] * len(cache)]
    return torch.export.export(WithGrowingCache(model), examples, dynamic_shapes=shapes)


def with_growing_cache(g, config):
    compiled, names = graph.compile(g), [pull.name for pull in g.pulls]

    def generate(tokens):
        cache = empty_cache(config, 0)
        while True:
            logits, *cache = compiled(dict(zip(names, [[tokens], *cache], strict=True)))
            tokens = [logits[0, -1].argmax().item()]
            yield tokens[0]

    return generate


def export_static(model):
    model.generation_config.update(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=STATIC_LENGTH)
    tokens = torch.export.Dim("tokens", max=STATIC_LENGTH - 1)
    examples = {"input_ids": torch.tensor([[1, 2, 3]]), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    return torch.export.export(cached, (), examples, dynamic_shapes=shapes)


def with_static_cache(g, config):
    compiled = graph.compile(g)

    def generate(tokens):
        past = 0
        while True:
            positions = list(range(past, past := past + len(tokens)))
            (logits,) = compiled({"input_ids": [tokens], "cache_position": positions})
            tokens = [logits[0, -1].argmax().item()]
            yield tokens[0]

    return generate


def contenders(names, model, most):
    """Each one's label, its bits, and a function from a prompt to its tokens."""
    for bits in (None, 8, 4) if "example" in names else ():
        yield "the example", bits, example(bits, most)
    for name, export, decoder in (
        ("growing", export_growing, with_growing_cache),
        ("static", export_static, with_static_cache),
    ):
        g = graph.from_torch(export(model)) if name in names else None
        for bits in (None, 8) if g else ():
            weighted = graph.passes.quantize_weights(g, bits) if bits else g
            yield f"`from_torch`, {name} cache", bits, decoder(weighted, model.config)


def timed(generate, prompt, count):
    """The tokens, the seconds for the prompt, and the median seconds for a later token."""
    time.sleep(SETTLE)
    tokens, ends = [], [time.perf_counter()]
    for token in itertools.islice(generate(prompt), count):
        tokens.append(token)
        ends.append(time.perf_counter())
    first, *later = (b - a for a, b in itertools.pairwise(ends))
    return tokens, first, median(later)


def compared(label, bits, generate, peer, prompt, options):
    """A row of the table. The two sides take turns, after a round in which opkit compiles."""
    timed(generate, prompt, 3)
    rounds = [
        [timed(side, prompt, options.tokens) for side in (generate, peer)]
        for _ in range(options.rounds)
    ]
    ours, theirs = ([*map(min, zip(*side, strict=True))] for side in zip(*rounds, strict=True))
    same = len([*itertools.takewhile(bool, map(int.__eq__, ours[0], theirs[0]))])
    if bits is None and same < options.tokens:
        sys.exit(f"{label}: in float32, token {same} is not PyTorch's.")
    speed, target = theirs[2] / ours[2], TARGETS.get(bits)
    return [
        f"{label}, {f'{bits} bits' if bits else 'float32'}",
        *(f"{side[k] * 1e3:.1f}" for k in (1, 2) for side in (ours, theirs)),
        f"{speed:.2f}",
        "" if target is None else f"{target}: {met(speed >= target)}",
        f"{same} of {options.tokens}",
    ]


def peak_memory(source, tokens):
    """The most bytes that the example's own process holds, as the system counts them."""
    command = [sys.executable, str(EXAMPLE), QUESTION, "--model", source, "--tokens", str(tokens)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, _high_water_mark(process))
            time.sleep(0.005)
    if process.returncode:
        sys.exit("the example failed.")
    return peak


def _high_water_mark(process):
    """Where the system keeps no such mark, it is the present size."""
    try:
        if sys.platform != "linux":
            return process.memory_info().rss
        lines = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8").splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
    except (OSError, psutil.NoSuchProcess):
        return 0


def main():
    known = ["example", "growing", "static", "memory"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--threads", type=int, default=ok.cpu.get_num_threads())
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"NAME must be among {known}, found {sorted(unknown)}.")
    names = options.names or known
    ok.cpu.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)

    model = AutoModelForCausalLM.from_pretrained(smollm2.REPOSITORY, dtype=torch.float32)
    model.eval().requires_grad_(False)
    prompt = smollm2.load()[1].encode(smollm2.CHAT.format(QUESTION)).ids
    rows = [
        compared(*contender, partial(eager, model), prompt, options)
        for contender in contenders(names, model, options.tokens)
    ]
    times = (
        f"{work}, {side} (ms)" for work in ("Prompt", "Token") for side in ("opkit", "PyTorch")
    )
    print(f"With {options.threads} threads, after a prompt of {len(prompt)} tokens:\n")
    print(markdown_table(["Model", *times, "Speed", "Target", "Tokens alike"], rows))
    if "memory" in names:
        weights = 4 * model.num_parameters()
        folder = str(Path(smollm2.fetch(smollm2.REPOSITORY, "config.json")).parent)
        print(f"\nPeak memory beside {weights / 1e6:.0f} MB of float32 weights; the target is 1.3:")
        for label, source in (
            ("through huggingface_hub", smollm2.REPOSITORY),
            ("from a folder", folder),
        ):
            peak = peak_memory(source, options.tokens)
            print(f"- the example, {label}: {peak / 1e6:.0f} MB, or {peak / weights:.2f} times")


if __name__ == "__main__":
    main()
