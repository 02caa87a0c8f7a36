"""The tour."""

from collections.abc import Callable, Sequence
from typing import Any

import opkit as ok
from opkit import graph
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


class _Shown:
    """A function that a message shows by its code, since the learner cannot see it otherwise."""

    def __init__(self, code: str, function: Callable[[ok.Tensor], object]) -> None:
        self.code, self.function = code, function

    def __call__(self, x: ok.Tensor) -> object:
        return self.function(x)

    def __repr__(self) -> str:
        return f"lambda x: {self.code}"


def _check_result_bytes(attempt: Attempt) -> None:
    def row_sums(x: ok.Tensor) -> Any:
        is_meta = isinstance(x, ok.Tensor) and x.device == "meta"
        found = "a real tensor" if isinstance(x, ok.Tensor) else f"a {type(x).__name__}"
        attempt.require(is_meta, f"it passed {found}. Make a tensor on 'meta'.")
        return x.sum([-1])

    functions = [
        _Shown("x.sum([-1])", row_sums),
        _Shown("x.exp()", lambda x: x.exp()),
        _Shown("x.isinf()", lambda x: x.isinf()),
    ]
    note = "The result's dtype and shape need not be the input's."
    for function in functions:
        for dtype in ("float32", "int8", "float64"):
            shape = tuple(attempt.rng.integers(2, 9, attempt.rng.integers(1, 4)).tolist())
            attempt.compare(function, shape, dtype, note=note)
    attempt.compare(functions[0], (10**6, 10**6, 10**6), "float16")


@exercise(
    "Size a result without computing it",
    _check_result_bytes,
    hints=[
        "ok.empty(shape, dtype, 'meta') is a tensor with no data, and operators accept it.",
        "Call the function on that tensor. The result's descriptor has nbytes.",
    ],
)
def result_bytes(function: Callable[..., Any], shape: Sequence[int], dtype: str) -> Any:
    return function(ok.empty(shape, dtype, "meta")).descriptor.nbytes


def _check_cpu_kernels(attempt: Attempt) -> None:
    functions = [
        _Shown("(x.exp() + x.exp()).relu()", lambda x: (x.exp() + x.exp()).relu()),
        _Shown("x @ x.t()", lambda x: x @ x.t()),
        _Shown("x.t().reshape(-1).sum()", lambda x: x.t().reshape(-1).sum()),
    ]
    note = "One call passes through several keys. Count it on 'CPU' alone, each time it gets there."
    for function in functions:
        shape = attempt.rng.integers(2, 5, 2)
        attempt.compare(function, ok.tensor(attempt.rng.normal(size=shape)), note=note)


@exercise(
    "Find out what really ran",
    _check_cpu_kernels,
    hints=[
        "Call the function inside `with ok.trace() as calls:`. Afterwards, calls is a list.",
        "Each item has .op and .key. Keep the .op of those whose .key is 'CPU'.",
    ],
)
def cpu_kernels(function: Callable[..., object], x: ok.Tensor) -> list[str]:
    with ok.trace() as calls:
        function(x)
    return [call.op for call in calls if call.key == "CPU"]


def _random_graph(attempt: Attempt) -> graph.Graph:
    """Its largest value in bytes is neither its first, nor its last, nor its longest."""
    aten, g = ok.ops.aten, graph.Graph()
    rows, columns = attempt.rng.integers(3, 9, 2).tolist()
    x = g.pull("x", "int8", (rows, columns))
    long = g.call(aten.cat, [x] * int(attempt.rng.integers(2, 4)))
    wide = g.call(aten._to_copy, x, dtype=str(attempt.rng.choice(["float32", "float64"])))
    g.push("mask", g.call(aten.isinf, long))
    g.push("total", g.call(aten.sum, wide))
    return g


def _check_peak_value(attempt: Attempt) -> None:
    for _ in range(6):
        g = _random_graph(attempt)
        found = attempt.call(g)
        attempt.expect(found, peak_value(g), note="Count bytes, not elements, of every value.")


@exercise(
    "The largest value in a graph",
    _check_peak_value,
    hints=[
        "The graph comes without shapes. graph.infer(g).values maps each name to a shape.",
        "Make a descriptor from each shape's .dtype and .dims, and take the largest .nbytes.",
    ],
)
def peak_value(g: graph.Graph) -> Any:
    shapes: Any = graph.infer(g).values.values()
    return max(ok.TensorDescriptor(shape.dtype, shape.dims).nbytes for shape in shapes)
