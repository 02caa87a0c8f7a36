"""Autograd."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import opkit as ok
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise

_Record = list[tuple[str, list[tuple[str, float]]]]


def _library() -> ok.Library:
    return ok.Library("exercise", "lesson 07")


def _check_sum_to(attempt: Attempt) -> None:
    for full, shape, note in [
        ((2, 3), (2, 1), "An axis that was stretched from length 1 is summed, and kept."),
        ((3, 3), (3,), "Broadcasting adds axes at the front."),
        ((2, 3), (2, 3), "Nothing was broadcast here."),
        ((2, 3, 4), (3, 1), "An input can gain axes and be stretched, both at once."),
        ((3, 3, 3, 3), (1, 3, 1), "Shapes line up at their last axis."),
        ((2, 3), (), ""),
        ((0, 2), (1, 2), "A length of 1 also broadcasts to 0."),
    ]:
        attempt.compare(attempt.rng.normal(size=full), shape, note=note)


@exercise(
    "Undo a broadcast",
    _check_sum_to,
    hints=[
        "Broadcasting does two things: it adds axes at the front, and stretches those of length 1.",
        "Sum the added axes away. Then sum, with keepdims=True, each axis where `shape` has a 1.",
    ],
)
def sum_to(grad: Array, shape: tuple[int, ...]) -> Any:
    grad = grad.sum(axis=tuple(range(grad.ndim - len(shape))))
    stretched = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return grad.sum(axis=stretched, keepdims=True)


def _check_play_back(attempt: Attempt) -> None:
    a, b, c = (float(n) for n in attempt.rng.choice(range(2, 10), 3, replace=False))
    chain: _Record = [("y", [("x", a)]), ("z", [("y", b)])]
    cases: list[tuple[_Record, str]] = [
        (chain, "Along a chain, the slopes multiply."),
        ([("y", [("x", a), ("w", c), ("x", b)])], "Gradients that reach one name are added."),
        (
            [*chain, ("loss", [("y", c), ("z", a)])],
            "y has two users, and must wait for both before it passes its gradient on.",
        ),
        (
            [("unused", [("x", c)]), *chain],
            "A result that does not lead to the last one has a gradient of 0.",
        ),
        ([("y", [("w", a)])], "The gradient is 0 if the result does not depend on the leaf."),
    ]
    for record, note in cases:
        attempt.compare(record, "x", note=note)
    attempt.compare(cases[1][0], "w")

    reads = 0

    class Edges(list[tuple[str, float]]):
        def __iter__(self) -> Iterator[tuple[str, float]]:
            nonlocal reads
            reads += 1
            attempt.require(reads < 5000, "it follows every path. Visit each node only once.")
            return super().__iter__()

    halves: _Record = [(f"v{n + 1}", Edges([(f"v{n}", 0.5)] * 2)) for n in range(16)]
    attempt.case = "a record of 16 nodes, each of which uses the one before it twice"
    attempt.expect(attempt.answer(halves, "v0"), 1.0)


@exercise(
    "Play a record backwards",
    _check_play_back,
    hints=[
        "Keep a dict from each name to the gradient that it has received. The last result has 1.",
        "Go through reversed(record). To each input, add the node's gradient times the slope.",
    ],
)
def play_back(record: _Record, leaf: str) -> float:
    grads = {record[-1][0]: 1.0}
    for name, edges in reversed(record):
        for source, slope in edges:
            grads[source] = grads.get(source, 0.0) + grads.get(name, 0.0) * slope
    return grads.get(leaf, 0.0)


def _check_hypot_gradient(attempt: Attempt) -> None:
    with _library() as lib:
        op = lib.define("hypot(Tensor x, Tensor y) -> Tensor")
        lib.impl("hypot", lambda x, y: ok.tensor(np.hypot(x.numpy(), y.numpy())), "CPU")
        attempt.call(lib)
        for shapes in [((3,), (3,)), ((2, 1), (3,))]:
            attempt.case = f"hypot of shapes {shapes[0]} and {shapes[1]}"
            inputs = [ok.tensor(attempt.rng.normal(size=s), requires_grad=True) for s in shapes]
            weights = ok.tensor(attempt.rng.normal(size=np.broadcast_shapes(*shapes)))
            x, y = inputs
            with ok.enable_grad():
                found = ok.grad(op(x, y), inputs, weights)
                wanted = ok.grad(ok.sqrt(x * x + y * y), inputs, weights)
            note = "It is `grad` times the slope, and `grad` is not always 1."
            for name, have, want in zip("xy", found, wanted, strict=True):
                attempt.expect(have, want, f"the gradient for {name}", note=note)


@exercise(
    "A gradient of your own",
    _check_hypot_gradient,
    hints=[
        "ok.register_gradient(lib, 'hypot', {...}) needs a formula for 'x' and one for 'y'.",
        "The slope along x is x / result. A formula can ask for grad, x, y and result by name.",
    ],
)
def hypot_gradient(lib: ok.Library) -> None:
    formulas = {
        "x": lambda grad, x, result: grad * x / result,
        "y": lambda grad, y, result: grad * y / result,
    }
    ok.register_gradient(lib, "hypot", formulas)
