"""Compiled models beside ONNX Runtime, in one run, with the same threads and the results checked.

    python benchmarks/models.py [NAME ...] [--threads N] [--rounds N] [--write]

With no name it measures everything, in under four minutes. It needs the `oracle` and `bench`
extras, and fetches MiniLM and Piper from Hugging Face. With --write, the table goes into
docs/performance.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from manual import met, setting, write
from timing import SETTLE, markdown_table

import opkit as ok
from opkit import graph
from opkit.backends.cpu import cache
from opkit.course.networks import network, network_files

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
NETWORKS = list(network_files())

# What a new process does, on each side: its imports, and then all up to the first result.
_FIRST_CALLS = (
    (
        "import opkit as ok; from opkit import graph; import onnx",
        "ok.cpu.set_num_threads(threads); graph.compile(graph.from_onnx(path))(feed)",
    ),
    (
        "import onnxruntime as ort",
        "options = ort.SessionOptions(); options.intra_op_num_threads = threads\n"
        "options.log_severity_level = 4; ort.InferenceSession(path, options).run(None, feed)",
    ),
)
_NEW_PROCESS = """
import sys, time, numpy
path, feed, threads = sys.argv[1], dict(numpy.load(sys.argv[2])), int(sys.argv[3])
start = time.perf_counter()
{}
imported = time.perf_counter()
{}
end = time.perf_counter()
print(end - imported, end - start)
"""


class Row(NamedTuple):
    """Times are in seconds. `target` is the most that opkit's may be, over ONNX Runtime's."""

    work: str
    target: float | None
    ours: float
    theirs: float
    arena: float | None = None  # its size, over the peak of live values


def sentence(length):
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def image_network(name):
    """The model, with random weights, and its input. A softmax would hide a wrong score, so the
    scores are an output too."""
    model = network(name)
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.output.add(name=model.graph.node[-1].input[0])
    weights = {tensor.name for tensor in model.graph.initializer}
    (image,) = (each.name for each in model.graph.input if each.name not in weights)
    return model, {image: np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def both_sides(model):
    """Two functions of the inputs. ONNX Runtime has all its optimisations on."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = ok.cpu.get_num_threads(), 4
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    return graph.compile(graph.from_onnx(model)), partial(session.run, None)


def check(work, sides, feed, tolerance=1e-4):
    """No element may differ by more than `tolerance` times the largest of its output."""
    for ours, theirs in zip(*(side(feed) for side in sides), strict=True):
        if ours.shape != theirs.shape:
            raise AssertionError(f"{work} gives shape {ours.shape}, not {theirs.shape}")
        error = np.abs(ours.numpy() - theirs).max() / np.abs(theirs).max()
        if not error <= tolerance:
            raise AssertionError(f"{work} differs from ONNX Runtime by {error:.1e}")


def seconds(side, feed):
    start = time.perf_counter()
    side(feed)
    return time.perf_counter() - start


def least(turns, rounds):
    """Each function's least result. They take turns, so a busy spell hits all alike."""
    found = [[] for _ in turns]
    for _ in range(rounds):
        for results, turn in zip(found, turns, strict=True):
            time.sleep(SETTLE)
            results.append(turn())
    return [min(results) for results in found]


def steady(work, target, model, feed, rounds, tolerance=1e-4):
    """A turn is the median of seven calls, after the first has compiled the model."""
    sides = both_sides(model)
    check(work, sides, feed, tolerance)
    turns = [lambda side=side: median(seconds(side, feed) for _ in range(7)) for side in sides]
    plan = sides[0].program(feed).plan
    return Row(work, target, *least(turns, rounds), plan.nbytes / max(plan.peak, 1))


def minilm(rounds):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    return [steady("MiniLM, 128 tokens", 0.95, path, sentence(128), rounds)]


def int8(rounds):
    """A last bit that differs can move an activation to the next of 256 levels, in every layer."""
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    return [steady("MiniLM int8, 128 tokens", 1.2, path, sentence(128), rounds, tolerance=0.1)]


def lengths(rounds):
    """Each round loads the model anew, calls it on 128 tokens, and times 20 other lengths once."""
    work, path = (
        "MiniLM, 20 lengths that it has not met",
        hf_hub_download(MINILM, "onnx/model.onnx"),
    )
    feeds = [sentence(n) for n in np.random.default_rng(0).permutation(range(8, 128))[:20]]
    totals = []
    for _ in range(min(rounds, 3)):
        sides = both_sides(path)
        check(work, sides, sentence(128))
        turns = [lambda side=side: sum(seconds(side, feed) for feed in feeds) for side in sides]
        totals.append(least(turns, 1))
    for feed in feeds:
        check(work, sides, feed)
    return [Row(work, 1.1, *np.min(totals, 0))]


def piper(rounds):
    """Two of its scales weigh random noise. At 0 both sides still draw it, and give one result."""
    feed = {
        "input": np.random.default_rng(0).integers(1, 100, (1, 40)),
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    return [steady("Piper, 40 phonemes", 1.5, hf_hub_download(*PIPER), feed, rounds, 1e-3)]


def one_network(name, rounds):
    return [steady(name, 0.95 if name == "resnet50" else 1.3, *image_network(name), rounds)]


def first_result(name, path, feed, rounds):
    """From the model's file, in a new process. A first round caches the kernels and bytecode."""

    def run(code):
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _NEW_PROCESS.format(*code)]
        given = path, f"{folder}/feed.npz", str(ok.cpu.get_num_threads())
        return [
            float(word) for word in subprocess.check_output([*command, *given], env=env).split()
        ]

    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/feed.npz", **feed)
        times = [[run(code) for code in _FIRST_CALLS] for _ in range(1 + min(rounds, 3))]
    loaded, imported = np.min(times[1:], 0).T
    return [
        Row(f"{name}, from its file to the first result", 1.0, *loaded),
        Row("the same with the imports", None, *imported),
    ]


def first(rounds):
    rows = first_result("MiniLM", hf_hub_download(MINILM, "onnx/model.onnx"), sentence(128), rounds)
    model, feed = image_network("resnet50")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "resnet50.onnx")
        return rows + first_result("resnet50", path, feed, rounds)


CASES = {
    "minilm": minilm,
    "lengths": lengths,
    "int8": int8,
    "piper": piper,
    **{name: partial(one_network, name) for name in NETWORKS},
    "first": first,
}


def cells(row):
    ratio = row.ours / row.theirs
    return [
        row.work,
        *(f"{each * 1e3:.1f}" for each in (row.ours, row.theirs)),
        f"{ratio:.2f}",
        *(("", "") if row.target is None else (str(row.target), met(ratio <= row.target))),
        "" if row.arena is None else f"{row.arena:.2f}",
    ]


def table(rows):
    images = [row for row in rows if row.work in NETWORKS]
    if len(images) == len(NETWORKS):
        means = map(geometric_mean, zip(*((row.ours, row.theirs) for row in images), strict=True))
        after = rows.index(images[-1]) + 1
        rows = [*rows[:after], Row("the nine networks, geometric mean", 1.0, *means), *rows[after:]]
    header = ["Work", "opkit, ms", "ONNX Runtime, ms", "Ratio", "Target", "Met", "Arena / peak"]
    return markdown_table(header, map(cells, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}, or networks")
    parser.add_argument("--threads", type=int, default=ok.cpu.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="update the manual")
    options = parser.parse_args()
    names = [
        name for each in options.names for name in (NETWORKS if each == "networks" else [each])
    ]
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(CASES)}, networks")
    if min(options.threads, options.rounds) < 1:
        parser.error("threads and rounds must be 1 or more")
    if options.write and names:
        parser.error("--write replaces the whole table, so it takes no names")
    if isinstance(compiler := cache.working_compiler(), str):
        raise SystemExit(f"There is no optimized library to measure: {compiler}")
    ok.cpu.set_num_threads(options.threads)

    rows = []
    for name in dict.fromkeys(names or CASES):
        print(name, file=sys.stderr)
        rows += CASES[name](options.rounds)
    peer = f"ONNX Runtime {onnxruntime.__version__}"
    print(section := f"{table(rows)}\n\n{setting(options.threads, compiler, peer)}")
    if options.write:
        write({"models": section})


if __name__ == "__main__":
    main()
