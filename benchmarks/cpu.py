"""Each target for CPU kernels beside its peer, in one run, with the same threads, results checked.

    python benchmarks/cpu.py [--threads N] [--rounds N] [--write]

It needs the `oracle` and `bench` extras, and takes some minutes.
With --write, the tables go into docs/performance.md and the plot into docs/roofline.png.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import operators
import roofline
import torch
from manual import DOCS, at_least, at_most, setting, write
from threadpoolctl import threadpool_limits
from timing import best_times, markdown_table

import opkit as ok
from opkit import graph
from opkit.backends.cpu import cache

# Each size as a square, and as a matrix whose lengths are prime.
SHAPES = {
    "64K": [(256, 256), (251, 263)],
    "1M": [(1024, 1024), (1021, 1031)],
    "16M": [(4096, 4096), (4093, 4099)],
}


def time_operators(rounds):
    """For each operator and shape, the time of each library."""
    times = {name: {} for name in operators.CALLS}
    for shape in (shape for pair in SHAPES.values() for shape in pair):
        print(f"{len(times)} operators at {shape}", file=sys.stderr)
        arrays = operators.operands(shape)
        for name, best in operators.measure(arrays, rounds).items():
            times[name][shape] = best
    return times


def speedup(best, peer=None):
    """Over one peer, or else over the faster."""
    peers = [seconds for rival, seconds in best.items() if rival != "opkit"]
    return (best[peer] if peer else min(peers)) / best["opkit"]


def time_fusion(shape, rounds):
    def chain(a, b):
        y = a * b + a
        return y * y.sigmoid()

    arrays = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    feed = dict(zip("ab", map(ok.from_numpy, arrays), strict=True))
    ours, theirs = graph.compile(graph.capture(chain, feed)), torch.compile(chain, dynamic=False)
    a, b = map(torch.from_numpy, arrays)
    torch.testing.assert_close(torch.from_numpy(ours(feed)[0].numpy()), chain(a, b))
    torch.testing.assert_close(theirs(a, b), chain(a, b))
    calls = {"opkit": lambda: ours(feed), "eager": lambda: chain(a, b)}
    return best_times(calls | {"compiled": lambda: theirs(a, b)}, rounds)


def time_small_call(rounds):
    x, y = ok.tensor([0.5, 1, 2, 3]), torch.tensor([0.5, 1, 2, 3])
    calls = {"opkit": lambda: ok.ops.aten.exp(x), "PyTorch": lambda: torch.ops.aten.exp(y)}
    best = best_times(calls, 4 * rounds)
    np.testing.assert_allclose(calls["opkit"]().numpy(), calls["PyTorch"]().numpy(), rtol=2e-7)
    return best


def time_imports(rounds):
    """In new processes that find their bytecode, as after an install."""
    best = {"opkit": float("inf"), "numpy": float("inf")}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        for name in [*best] * (3 * rounds):
            code = f"from time import time; t = time(); import {name}; print(time() - t)"
            seconds = float(subprocess.check_output([sys.executable, "-c", code], env=env))
            best[name] = min(best[name], seconds)
    return best


def operator_targets(times):
    def large(name, peer):
        return [speedup(times[name][shape], peer) for shape in SHAPES["16M"]]

    rows = [
        at_least("`exp`: speed against PyTorch", 1.5, *large("exp", "PyTorch")),
        at_least("`exp`: speed against NumPy", 3, *large("exp", "NumPy")),
        at_least("`isinf`: speed against NumPy", 1.3, *large("isinf", "NumPy")),
        at_least("softmax over rows: speed against PyTorch", 1.2, *large("softmax", "PyTorch")),
    ]
    for size, shapes in SHAPES.items():
        ratios = [[speedup(each[shape]) for each in times.values()] for shape in shapes]
        work = f"{len(times)} operators at {size}: speed against the faster peer"
        # At 64K the dispatcher's microseconds show, so there the aim is only to keep level.
        mean = 1.0 if size == "64K" else 1.2
        rows.append(at_least(f"{work}, geometric mean", mean, *map(geometric_mean, ratios)))
        rows.append(at_least("the same, for the worst of them", 0.8, *map(min, ratios)))
    return rows


def other_targets(rounds):
    fused = [time_fusion(shape, rounds) for shape in SHAPES["16M"]]
    compiled = ", ".join(f"{speedup(best, 'compiled'):.2f}" for best in fused)
    work = "`y = a*b + a; y * sigmoid(y)`, compiled: speed against eager PyTorch"
    rows = [
        at_least(work, 4, *(speedup(best, "eager") for best in fused)),
        ["the same against `torch.compile`", "none", compiled, ""],
        at_most(
            "`exp` on 4 elements: time against PyTorch", 2.5, 1 / speedup(time_small_call(rounds))
        ),
    ]
    slower = 1 / speedup(time_imports(rounds))
    return [*rows, at_most("`import opkit`: time against `import numpy`", 2.5, slower)]


def operator_table(times):
    header = ["Operator", *(f"{size}{odd}" for size in SHAPES for odd in ("", " odd"))]
    rows = [
        [name, *(f"{speedup(best):.2f}" for best in each.values())] for name, each in times.items()
    ]
    return markdown_table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=ok.cpu.get_num_threads())
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--write", action="store_true", help="update the manual")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("threads and rounds must be 1 or more")
    if isinstance(compiler := cache.working_compiler(), str):
        raise SystemExit(f"There is no optimized library to measure: {compiler}")
    ok.cpu.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    threadpool_limits(options.threads)

    times = time_operators(options.rounds)
    rows = [*operator_targets(times), *other_targets(options.rounds)]
    targets = markdown_table(["Work", "Target", "Measured", "Met"], rows)
    peer = f"PyTorch {torch.__version__}"
    sections = {
        "targets": f"{targets}\n\n{setting(options.threads, compiler, peer)}",
        "operators": operator_table(times),
    }
    print("\n\n".join(sections.values()))
    plot = DOCS / "roofline.png" if options.write else Path(tempfile.mkdtemp()) / "roofline.png"
    roofline.draw(plot)
    print(f"\nThe roofline is in {plot}")
    if options.write:
        write(sections)


if __name__ == "__main__":
    main()
