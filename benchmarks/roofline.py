"""Six of opkit's kernels under this machine's roofline: python benchmarks/roofline.py FILE.png

Each works on 16M float32 elements, with all threads, into an existing `out`. The compiled graph
returns a new tensor.

Bytes are the least that must move: each input read once and the result written once. A flop is one
addition, subtraction, multiplication, division or comparison, so a multiply-add is two. `exp`
counts as 20, about what its polynomial and scaling take; its work on integers is not counted.
"""

import sys

import numpy as np
from timing import best_times

import opkit as ok
from opkit import course, graph, viz

SIDE = 4096
N = SIDE * SIDE
ROWS = 256  # of the product's left side; its right side has the 16M elements
EXP = 20


def gate(a, b):
    y = a * b + a
    return y * y.sigmoid()


def kernels():
    """By name: flops, bytes, and the call."""
    rng, aten = np.random.default_rng(0), ok.ops.aten
    a, b = (ok.from_numpy(rng.standard_normal((SIDE, SIDE), np.float32)) for _ in range(2))
    out, total = ok.empty((SIDE, SIDE)), ok.empty(())
    few, product = a[:ROWS], out[:ROWS]
    fused = graph.compile(graph.capture(gate, {"a": a, "b": b}))
    return {
        "sum": (N, 4 * N, lambda: aten.sum(a, [0, 1], out=total)),
        "add": (N, 12 * N, lambda: aten.add(a, b, out=out)),
        "exp": (EXP * N, 8 * N, lambda: aten.exp(a, out=out)),
        # Two for y; exp, an addition and a division for the sigmoid; and the last product.
        "y = a*b + a; y*sigmoid(y)": ((EXP + 5) * N, 12 * N, lambda: fused({"a": a, "b": b})),
        # The row's largest, the difference from it, exp, the row's sum, and the scaling.
        "softmax over rows": ((EXP + 4) * N, 8 * N, lambda: aten._softmax(a, 1, False, out=out)),
        f"mm, {ROWS} x {SIDE} x {SIDE}": (
            2 * ROWS * N,
            4 * (N + 2 * ROWS * SIDE),
            lambda: aten.mm(few, b, out=product),
        ),
    }


def draw(path):
    """Measure both roofs and the kernels, and save the picture."""
    before, points = course.measure_roofs(), {}
    with ok.kernel_library("optimized"):
        for name, (flops, nbytes, call) in kernels().items():
            call()  # compiles
            points[name] = flops, nbytes, best_times({name: call}, rounds=5)[name]
    roofs = tuple(map(max, before, course.measure_roofs()))  # a busy spell can only lower them
    threads = ok.cpu.get_num_threads()
    viz.draw_roofline({f"{threads} thread{'s' * (threads > 1)}": roofs}, points).save(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw(sys.argv[1])
