"""Compiled graphs beside their peers: `python benchmarks/models.py MINILM.onnx`.

MINILM.onnx is onnx/model.onnx of Xenova/all-MiniLM-L6-v2. Without it, only ResNet-50 is timed.
"""

import sys
import time
from typing import NamedTuple

import numpy as np
from timing import markdown_table

from opkit import graph
from opkit.course.networks import network
from opkit.cpu import get_num_threads

_SETTLE = 0.25  # seconds, for the threads of the side that ran last to stop spinning


class Row(NamedTuple):
    """Times are in seconds. `error` is the largest difference, relative to the largest result."""

    name: str
    compiled: float
    run: float
    runtime: float
    arena: int
    peak: int
    error: float


def minilm(path):
    """The model and its inputs."""
    import onnx

    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return onnx.load(path), feed | {"token_type_ids": np.zeros_like(ids)}


def resnet50():
    """It also gives its scores before the softmax, which would hide a wrong one."""
    model = network("resnet50")
    model.graph.output.add(name=model.graph.node[-1].input[0])
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return model, {"gpu_0/data_0": image}


def median_times(calls, rounds, repeats=7):
    """For each call, the least of its medians. They take turns, so a busy spell hits all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE)
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], float(np.median(times)))
    return best


def measure_model(name, model, feed, rounds=3):
    """ONNX Runtime has all its optimisations on, and as many threads as opkit."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    g = graph.from_onnx(model)
    compiled = graph.compile(g)
    pairs = zip(compiled(feed), session.run(None, feed), strict=True)
    error = float(np.max([np.abs(a.numpy() - b).max() / np.abs(b).max() for a, b in pairs]))
    if not error <= 1e-4:
        raise AssertionError(f"{name} differs from ONNX Runtime by {error:.1e}")
    calls = {
        "compiled": lambda: compiled(feed),
        "run": lambda: graph.run(g, feed),
        "runtime": lambda: session.run(None, feed),
    }
    plan = compiled.program(feed).plan
    times = median_times(calls, rounds)
    return Row(name, **times, arena=plan.nbytes, peak=plan.peak, error=error)


def measure(minilm_path=None, rounds=3):
    """A Row for each model. A result that is not ONNX Runtime's raises AssertionError."""
    rows = []
    if minilm_path is not None:
        rows.append(measure_model("MiniLM, 1 x 128 tokens", *minilm(minilm_path), rounds))
    return [*rows, measure_model("ResNet-50, batch 1", *resnet50(), rounds)]


def table(rows):
    """The rows as Markdown."""
    header = ["Model", "compiled, ms", "`run`, ms", "ONNX Runtime, ms", "ratio", "arena / peak"]
    cells = [
        [
            row.name,
            *(f"{seconds * 1e3:.1f}" for seconds in (row.compiled, row.run, row.runtime)),
            f"{row.compiled / row.runtime:.2f}",
            f"{row.arena / row.peak:.2f}",
        ]
        for row in rows
    ]
    return markdown_table(header, cells)


if __name__ == "__main__":
    sys.stdout.write(table(measure(*sys.argv[1:2])) + "\n")
