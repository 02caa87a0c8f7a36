"""Symbolic shapes in real models."""

import math
from functools import partial
from typing import Any

import opkit as ok
from opkit import graph
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.networks import encoder
from opkit.kernels import require

Ints = tuple[int, ...]


class _ChunkRule:
    """Puts the answer in a graph, where its conditions are recorded."""

    def __init__(self, attempt: Attempt, size: int) -> None:
        self.attempt, self.size = attempt, size

    def recognize(self, dialect: str) -> bool:
        return dialect == "mine"

    def infer(self, node: graph.Node) -> graph.TensorShape:
        dims: Any = graph.shape_get(node.inputs[0]).dims
        return graph.TensorShape(self.attempt.call(dims[0], self.size))


def _check_chunks(attempt: Attempt) -> None:
    attempt.compare(10, 4)
    attempt.compare(8, 4, note="When the size divides the length, the last chunk is a full one.")
    attempt.expect_error(ok.ShapeError, partial(attempt.call, 0, 4), "there is no last chunk.")
    for size in (4, 1, *attempt.rng.integers(2, 12, 3).tolist()):
        g = graph.Graph()
        g.push("y", g.add("mine", "Chunks", [g.pull("x", "float32", ("n",))]))
        report = graph.infer(g, graph.builtin_rule().bind("mine", _ChunkRule(attempt, size)))
        found = graph.shape_get(g["Chunks"]).dims or ()
        for n in range(3 * size + 2):
            holds = all(graph.at(condition.holds, n=n) for condition in report.conditions)
            attempt.require(holds or n == 0, f"its conditions rule out n = {n}, which works.")
            attempt.require(n or not holds, "it should record that n is at least 1: use require.")
            if n:
                lengths = [graph.at(length, n=n) for length in found]
                attempt.expect(lengths, chunks(n, size), f"the result {found} at n = {n}")


@exercise(
    "A rule for numbers and names alike",
    _check_chunks,
    hints=[
        "An `if` on the length cannot work for a name. Round up with arithmetic: "
        "(length + size - 1) // size.",
        "The last chunk is what the others leave. Call require(length >= 1, ...) with no `if`.",
    ],
)
def chunks(length: Any, size: int) -> tuple[Any, Any]:
    require(length >= 1, "an empty sequence has no last chunk.")
    count = (length + size - 1) // size
    return count, length - (count - 1) * size


def _check_reshaped(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[Ints, Ints, str]] = [
        ((2, 3, 4), (6, 4), ""),
        ((2, 3, 4), (4, -1), "The -1 takes whatever is left."),
        ((2, 3, 4), (0, -1), "A 0 copies the input's length, which then counts towards the -1."),
        ((2, 3, 4), (-1, 0, 2), "A 0 copies the length on its own axis."),
        ((0, 6), (-1, 3), "With no elements, the -1 is 0."),
    ]
    for rank in (2, 3, 4) * 4:
        shape = tuple(rng.integers(1, 6, rank).tolist())
        target = [*(n * int(rng.integers(2)) for n in shape[:-2]), shape[-1], shape[-2]]
        target[rng.integers(rank)] = -1
        cases.append((shape, tuple(target), ""))
    for lens, wanted, note in cases:
        attempt.compare(lens, wanted, note=note)
    for lens, wanted, why in [
        ((2, 3), (4, 2), "6 elements do not fill 8 places."),
        ((2, 3), (4, -1), "6 elements do not divide into 4 rows."),
        ((0, 6), (0, 2, -1), "beside a length of 0, the -1 could be anything."),
        ((2, 3), (-1, -1), "with -1 twice, there is more than one answer."),
        ((2, 3), (6, 1, 0), "the input has no axis 2 for the 0 to copy."),
    ]:
        try:
            attempt.expect_error(ok.ShapeError, partial(attempt.call, lens, wanted), why)
        except (IndexError, ZeroDivisionError) as error:
            attempt.fail(f"it raised {type(error).__name__}, but should use require: {why}")


@exercise(
    "Reshape, with 0 and -1",
    _check_reshaped,
    hints=[
        "Replace the zeros first. Then the -1 is the count of elements // the product of the rest.",
        "Require that product not to be 0 before you divide, and the counts to agree at the end.",
    ],
)
def reshaped(shape: Ints, target: Ints) -> Ints:
    require(target.count(-1) <= 1, "only one length may be -1.")
    require(0 not in target[len(shape) :], f"a 0 in {target} is beyond the axes of {shape}.")
    lens = [shape[axis] if n == 0 else n for axis, n in enumerate(target)]
    if -1 in lens:
        rest = math.prod(n for n in lens if n != -1)
        require(rest != 0, "beside a length of 0, the -1 could be anything.")
        lens[lens.index(-1)] = math.prod(shape) // rest
    require(math.prod(lens) == math.prod(shape), f"{target} cannot hold the elements of {shape}.")
    return tuple(lens)


def _check_objections(attempt: Attempt) -> None:
    g = graph.Graph()
    x, y = g.pull("x", "float32", ("a", "b")), g.pull("y", "float32", ("c",))
    g.push("sum", g.call(ok.ops.aten.add, x, y))
    g.push("row", g.call(ok.ops.aten.select, x, 0, 2))
    small, model = graph.infer(g), graph.infer(graph.from_onnx(encoder()))
    cases = [(model, {"batch": b, "seq": n}) for b, n in [(1, 512), (2, 513), (0, 9), (0, 600)]]
    for a, b, c in attempt.rng.integers(1, 5, (16, 3)).tolist():
        cases.append((small, {"a": a, "b": b, "c": c}))
    for report, sizes in cases:
        attempt.case = f"objections(report, {sizes})"
        note = f"The report says:\n{report}"
        attempt.expect(attempt.answer(report, dict(sizes)), objections(report, sizes), note=note)


@exercise(
    "Who objects to this input?",
    _check_objections,
    hints=[
        "Each of report.conditions has .holds, an expression as text, and .node, a name.",
        "graph.at(condition.holds, **sizes) is False for a condition that the sizes break.",
    ],
)
def objections(report: graph.Report, sizes: dict[str, int]) -> list[str]:
    return [each.node for each in report.conditions if not graph.at(each.holds, **sizes)]


def largest_value(report: graph.Report, batch: int, seq: int) -> int:
    """As in the notebook, where an answer finds it."""
    shapes: Any = report.values.values()
    return int(
        max(
            math.prod(graph.at(each, batch=batch, seq=seq)) * each.dtype.itemsize for each in shapes
        )
    )


def _check_longest(attempt: Attempt) -> None:
    report = graph.infer(graph.from_onnx(encoder()))
    cases = [
        (1, 100_000, "The attention scores, float32[batch, 2, seq, seq], soon outgrow the rest."),
        (2, 160_000, "A value of exactly the budget fits."),
        (1, 5_000_000, "Memory is not the only limit: the conditions must hold too."),
        (1, 10_000, "The table of places is a value too, and is too large by itself."),
        (int(attempt.rng.integers(3, 9)), int(attempt.rng.integers(10**5, 10**6)), ""),
    ]
    for batch, budget, note in cases:
        attempt.case = f"longest(report, {batch}, {budget}), with the encoder's report"
        found = attempt.answer(report, batch, budget)
        attempt.expect(found, longest(report, batch, budget), note=note)


@exercise(
    "The longest input that fits",
    _check_longest,
    hints=[
        "A seq works if no condition is broken, as in the last exercise, and if largest_value "
        "is at most the budget. Write that as a function of seq.",
        "Start from seq = 0, and add 1 for as long as seq + 1 works.",
    ],
)
def longest(report: graph.Report, batch: int, budget: int) -> int:
    def works(seq: int) -> bool:
        holds = all(graph.at(each.holds, batch=batch, seq=seq) for each in report.conditions)
        return holds and largest_value(report, batch, seq) <= budget

    seq = 0
    while works(seq + 1):
        seq += 1
    return seq
