"""exp and isinf beside NumPy and PyTorch: float32, into an existing `out`.

    python benchmarks/unary.py [--threads N] [--rounds N] [--sizes N ...]

NumPy's kernels use one thread whatever is asked; `--threads 1` puts all three on a par.
"""

import argparse
import importlib.util
import os

import numpy as np
from timing import best_times, markdown_table

import opkit as ok
from opkit.backends.cpu import cache, threads

SIZES = (1 << 24, 16_000_057)


def operand(name, size):
    data = np.random.default_rng(0).uniform(-10, 10, size).astype(np.float32)
    if name == "isinf":
        data[::1001], data[1::1003], data[2::1005] = np.inf, -np.inf, np.nan
    return data


def rivals(name, data, out, torch):
    """All read the same memory and write the same memory, so none has better pages."""
    x, y, op = ok.from_numpy(data), ok.from_numpy(out), getattr(ok.ops.aten, name).out
    calls = {"opkit": lambda: op(x, out=y), "NumPy": lambda: getattr(np, name)(data, out=out)}
    if torch:
        a, b = torch.from_numpy(data), torch.from_numpy(out)
        calls["PyTorch"] = lambda: getattr(torch.ops.aten, name).out(a, out=b)
    return calls


def measure(name, size, rounds, torch):
    data = operand(name, size)
    truth = getattr(np, name)(data.astype(np.float64))
    out = np.empty(size, np.float32 if name == "exp" else bool)
    calls = rivals(name, data, out, torch)
    for rival, call in calls.items():
        out[...] = np.logical_not(truth)  # wrong everywhere, so an element left out is caught
        call()
        if not np.allclose(out, truth, rtol=4e-7, atol=0):
            raise SystemExit(f"{rival} got {name} wrong on {size:,} elements.")
    return best_times(calls, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=threads.thread_count())
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    options = parser.parse_args()
    if min(options.threads, options.rounds, *options.sizes) < 1:
        parser.error("threads, rounds and sizes must be 1 or more")
    if isinstance(compiler := cache.working_compiler(), str):
        raise SystemExit(f"There is no optimized library to measure: {compiler}")
    os.environ["OPKIT_NUM_THREADS"] = str(options.threads)
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if torch:
        torch.set_num_threads(options.threads)

    peers = ["NumPy", "PyTorch"] if torch else ["NumPy"]
    rows = []
    for name in ("exp", "isinf"):
        for size in options.sizes:
            with ok.kernel_library("optimized"):
                best = measure(name, size, options.rounds, torch)
            times = [f"{seconds * 1e3:.2f}" for seconds in best.values()]
            ratios = [f"{best[peer] / best['opkit']:.2f}" for peer in peers]
            rows.append([f"`{name}`", f"{size:,}", *times, *ratios])

    header = ["Operator", "Elements", *(f"{who} (ms)" for who in ("opkit", *peers))]
    print(markdown_table([*header, *(f"{peer} / opkit" for peer in peers)], rows))
    peer = f"PyTorch {torch.__version__}" if torch else "PyTorch not installed"
    print(
        f"\nThreads: {options.threads} (NumPy: 1). {compiler.name}, NumPy {np.__version__}, {peer}."
    )


if __name__ == "__main__":
    main()
