"""The CUDA library on a real GPU, against the device's copy bandwidth and against CuPy.

    python benchmarks/gpu.py

Pointwise kernels and reductions should reach 90% of the copy bandwidth and be no slower than
CuPy's; softmax should be twice as fast as the CuPy expression. The exit status is 1 if a target is
missed, and 2 if there is no GPU. `--device sim` rehearses on the simulator against NumPy: it checks
the results, but its times say nothing about a GPU, so it gives no verdicts.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from timing import markdown_table

import opkit as ok
from opkit.backends.cuda.devices import driver

aten = ok.ops.aten


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable  # gets CuPy or NumPy first
    shapes: str = "m"  # of the inputs: "m" is the matrix, "r" one of its rows and "s" a square
    dtype: str = "float32"
    least_share: float = 0.9  # of the copy bandwidth
    least_speedup: float = 1.0  # over CuPy


def softmax(xp, x):
    weights = xp.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def layer_norm(xp, x, weight):
    return (x - x.mean(1, keepdims=True)) / xp.sqrt(x.var(1, keepdims=True) + 1e-5) * weight


NO_TARGET = {"least_share": 0, "least_speedup": 0}
CASES = [
    Case("exp", aten.exp, lambda xp, x: xp.exp(x)),
    Case("relu", aten.relu, lambda xp, x: xp.maximum(x, 0)),
    Case("add", aten.add, lambda xp, x, y: x + y, "mm"),
    Case("add, float16", aten.add, lambda xp, x, y: x + y, "mm", "float16"),
    Case("add a row", aten.add, lambda xp, x, y: x + y, "mr"),
    Case("sum", aten.sum, lambda xp, x: x.sum()),
    Case("sum of each row", lambda x: aten.sum(x, [1]), lambda xp, x: x.sum(1)),
    Case("sum of each column", lambda x: aten.sum(x, [0]), lambda xp, x: x.sum(0)),
    Case("amax", aten.amax, lambda xp, x: x.max()),
    Case("softmax", lambda x: aten._softmax(x, 1, False), softmax, least_share=0, least_speedup=2),
    Case("transpose", lambda x: x.t().contiguous(), lambda xp, x: x.T.copy("C"), **NO_TARGET),
    Case(
        "layer norm",
        lambda x, weight: aten.native_layer_norm(x, weight.shape, weight, None, 1e-5)[0],
        layer_norm,
        "mr",
        **NO_TARGET,
    ),
    Case("matmul", aten.mm, lambda xp, x, y: x @ y, "ss", **NO_TARGET),
]


class Gpu:
    """Times the device, by CUDA events. The launches queue up behind some copies, so that neither
    side's Python is in the time."""

    shape, rounds, launches = (32768, 4096), 5, 10  # 512 MiB of float32, far more than any cache

    def __init__(self):
        self.title = driver("cuda").name
        import cupy

        self.xp, self.share, self.unshare = cupy, ok.from_dlpack, cupy.from_dlpack
        self.ballast = cupy.ones(self.shape, np.float32), cupy.ones(self.shape, np.float32)

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes)

    def seconds(self, call):
        cuda = self.xp.cuda
        start, end = cuda.Event(), cuda.Event()
        for _ in range(5 * self.launches):
            self.copy(*self.ballast)
        start.record()
        for _ in range(self.launches):
            call()
        end.record()
        end.synchronize()
        return cuda.get_elapsed_time(start, end) / 1000 / self.launches


class Rehearsal:
    title, xp, shape, rounds = "the simulator, against NumPy", np, (96, 64), 1
    share = staticmethod(lambda array: ok.tensor(array, device="sim"))
    unshare = staticmethod(ok.Tensor.numpy)
    copy = staticmethod(np.copyto)

    def seconds(self, call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def best(bench, *calls):
    """They take turns, so that a change of clock speed hits all alike."""
    rounds = [[bench.seconds(call) for call in calls] for _ in range(bench.rounds)]
    return np.min(rounds, axis=0).tolist()


def measure(bench, case):
    """The bytes that the call must move, our time and theirs. A wrong result is an error."""
    xp, columns = bench.xp, bench.shape[1]
    shapes = {"m": bench.shape, "r": (columns,), "s": (columns, columns)}
    random = xp.random.default_rng(0)
    arrays = [
        random.random(shapes[kind], dtype=np.float32).astype(case.dtype) for kind in case.shapes
    ]
    tensors = [bench.share(array) for array in arrays]
    found, expected = bench.unshare(case.ours(*tensors)), case.theirs(xp, *arrays)
    if found.shape != expected.shape or not xp.allclose(found, expected, rtol=1e-3, atol=1e-5):
        raise SystemExit(f"{case.name}: opkit's result differs from {xp.__name__}'s")
    moved = sum(array.nbytes for array in (*arrays, expected))
    return moved, *best(bench, lambda: case.ours(*tensors), lambda: case.theirs(xp, *arrays))


def copy_bandwidth(bench):
    """In bytes a second, counting both the read and the write."""
    source = bench.xp.ones(bench.shape, np.float32)
    target = bench.xp.empty_like(source)
    return 2 * source.nbytes / best(bench, lambda: bench.copy(target, source))[0]


def verdict(case, share, speedup):
    if not (case.least_share or case.least_speedup):
        return "none"
    return "met" if share >= case.least_share and speedup >= case.least_speedup else "MISSED"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    is_gpu = parser.parse_args(arguments).device == "cuda"
    try:
        bench = Gpu() if is_gpu else Rehearsal()
    except ok.DeviceError as error:
        print(error, file=sys.stderr)
        return 2
    bandwidth, rows = copy_bandwidth(bench), []
    for case in CASES:
        moved, ours, theirs = measure(bench, case)
        share, speedup = moved / ours / bandwidth, theirs / ours
        figures = f"{ours * 1e3:.3f}", f"{share:.1%}", f"{theirs * 1e3:.3f}", f"{speedup:.3f}"
        rows.append([case.name, *figures, verdict(case, share, speedup) if is_gpu else "-"])
    print(f"{bench.title}; matrix {bench.shape}; a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    header = ["", "opkit, ms", "of a copy", f"{bench.xp.__name__}, ms", "speed-up", "target"]
    print(markdown_table(header, rows))
    return int(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
