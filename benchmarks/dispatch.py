"""What a call costs: one Python kernel through opkit and through torch.library.Library.

Run with `python benchmarks/dispatch.py`. The calls take turns, and each is given its fastest
round, so that a busy machine slows them alike.
"""

import platform
import timeit

import torch

import opkit as ok

ROUNDS, CALLS = 200, 1_000
ONE = "(Tensor x) -> Tensor"
MANY = "(Tensor x, Tensor y, int[] dims, float k=2., *, bool flag=False) -> Tensor"


def kernel(x):
    return x


def kernel_of_many(x, y, dims, k=2.0, *, flag=False):
    return x


# For each operator: its schema, its kernel, the kernel's key and the arguments of a call.
OPERATORS = {
    "cpu_key": (ONE, kernel, "CPU", "{0}"),
    "catch_all": (ONE, kernel, "CompositeImplicitAutograd", "{0}"),
    "five_arguments": (MANY, kernel_of_many, "CPU", "{0}, {0}, [0, 1], flag=True"),
}


def fastest(statements, names):
    """Microseconds for one call of each statement."""
    timers = {statement: timeit.Timer(statement, globals=names) for statement in statements}
    best = dict.fromkeys(statements, float("inf"))
    for _ in range(ROUNDS):
        for statement, timer in timers.items():
            best[statement] = min(best[statement], timer.timeit(CALLS) / CALLS * 1e6)
    return best


def main():
    ours, theirs = ok.Library("bench"), torch.library.Library("bench", "DEF")
    names = {"ok": ok, "torch": torch, "kernel": kernel, "x": ok.empty(4), "t": torch.empty(4)}
    pairs = {}
    for name, (schema, function, key, arguments) in OPERATORS.items():
        for library in (ours, theirs):
            library.define(name + schema)
            library.impl(name, function, key)
        for label in (name, f"{name}.default"):
            call = f"ops.bench.{label}({arguments})"
            pairs[label] = f"ok.{call.format('x')}", f"torch.{call.format('t')}"

    ours.define("traced" + ONE)
    ours.impl("traced", kernel, "CPU")
    with ok.trace():
        ok.ops.bench.traced(names["x"])
    traced, untraced = "ok.ops.bench.traced(x)", "ok.ops.bench.cpu_key(x)"

    best = fastest(
        [*(call for pair in pairs.values() for call in pair), traced, "kernel(x)"], names
    )
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, {platform.machine()}")
    print(f"{'microseconds a call':28}{'opkit':>8}{'PyTorch':>9}{'ratio':>7}")
    for label, (a, b) in pairs.items():
        print(f"{label:28}{best[a]:8.2f}{best[b]:9.2f}{best[a] / best[b]:7.2f}")
    print(f"{'the kernel alone':28}{best['kernel(x)']:8.2f}")
    print(f"tracing off, against never traced: {best[traced] / best[untraced]:.2f}")


if __name__ == "__main__":
    main()
