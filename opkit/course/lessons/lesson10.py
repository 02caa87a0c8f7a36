"""A backend of one's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opkit as ok
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.lessons.layers import as_layer


def _library() -> ok.Library:
    return ok.Library("exercise", "lesson 10")


def _check_npu_fallback(attempt: Attempt) -> None:
    cases: list[tuple[str, Callable[[ok.Tensor, ok.Tensor], ok.Tensor]]] = [
        ("a + b", lambda a, b: a + b),
        ("a * 2", lambda a, b: a * 2),
        ("ok.ones(2, device='npu')", lambda a, b: ok.ones(2, device=a.device)),
        ("a.sub_(b)", lambda a, b: a.sub_(b)),
        ("ok.exp(a, out=b)", lambda a, b: ok.exp(a, out=b)),
        ("a[1].mul_(3)", lambda a, b: a[1].mul_(3)),
    ]
    with _library() as lib:
        lib.device("npu")
        lib.fallback(as_layer(attempt), "PrivateUse1")
        for case, call in cases:
            attempt.case = case
            on_cpu = [ok.tensor(attempt.rng.normal(size=(2, 3)), "float32") for _ in range(2)]
            on_npu = [x.to("npu") for x in on_cpu]
            wanted, found = call(*on_cpu), call(*on_npu)
            attempt.expect(found, wanted.to("npu"))
            for name, here, there in zip("ab", on_cpu, on_npu, strict=True):
                note = "Copy back the argument that the schema marks as written, wherever it is."
                attempt.expect(there.to("cpu"), here, f"{name}, afterwards,", note=note)
    _check_returns_the_argument(attempt)


def _check_returns_the_argument(attempt: Attempt) -> None:
    """Called directly, since the layers above a backend could hide a copy."""
    with _library() as lib:
        lib.device("npu")
        attempt.case, x = "a call of aten::exp_", ok.ones(2).to("npu")
        found = attempt.answer(ok.ops.aten.exp_.default, ok.KeySet.of("PrivateUse1"), [x])
        attempt.require(found is x, "it should return the written argument itself, not a copy.")


@exercise(
    "A fallback that keeps the writes",
    _check_npu_fallback,
    hints=[
        "Keep the list of CPU copies. Afterwards, walk it beside the schema and the stack.",
        "Where argument.type.is_written, do original.copy_(copy), and return the original.",
    ],
)
def npu_fallback(op: ok.Operator, keys: ok.KeySet, stack: list[Any]) -> Any:
    def to_host(value: Any) -> Any:
        if isinstance(value, ok.Tensor):
            return value.to("cpu")
        return "cpu" if value == "npu" else value

    on_cpu = [to_host(value) for value in stack]
    result = op.redispatch(ok.KeySet.of("CPU"), on_cpu)
    for argument, original, copy in zip(op.schema.arguments, stack, on_cpu, strict=True):
        if argument.type.is_written:
            return original.copy_(copy)
    return result.to("npu")


def _check_mm_on_npu(attempt: Attempt) -> None:
    calls = []

    def matrix(buffer: Array, rows: int, columns: int) -> Array:
        attempt.require(not isinstance(buffer, ok.Tensor), "chip_mm takes x.storage.buffer, not x.")
        attempt.require(len(buffer) >= 4 * rows * columns, "chip_mm ran past the end of a buffer.")
        return np.frombuffer(buffer, np.float32, rows * columns).reshape(rows, columns)

    def chip_mm(left: Array, right: Array, target: Array, m: int, k: int, n: int) -> None:
        calls.append((m, k, n))
        matrix(target, m, n)[:] = matrix(left, m, k) @ matrix(right, k, n)

    def random(*shape: int) -> ok.Tensor:
        return ok.tensor(attempt.rng.normal(size=shape), "float32", "npu")

    with _library() as lib:
        lib.device("npu")
        lib.fallback(ok.cpu_fallback, "PrivateUse1")
        transposed = "A transposed view does not lie in order, whichever argument it is."
        for a, b, note in [
            (random(2, 3), random(3, 4), ""),
            (random(3, 2).t(), random(3, 4), transposed),
            (random(2, 3), random(4, 3).t(), transposed),
            (random(4, 3)[2:], random(5, 2)[2:], "These views are contiguous, but have an offset."),
        ]:
            calls.clear()
            attempt.expect(attempt.call(a, b, chip_mm), a @ b, note=note)
            attempt.require(calls, "it should leave the arithmetic to chip_mm.")
        a, b = random(2, 3), random(4, 2)
        why = "the first matrix has 3 columns, but the second has 4 rows."
        attempt.expect_error(ValueError, lambda: attempt.call(a, b, chip_mm), why)


@exercise(
    "Port the matrix product",
    _check_mm_on_npu,
    hints=[
        "Follow npu_tanh: compare the shapes, put both inputs in order, allocate, call the chip.",
        "The result has the shape (m, n), and each buffer is a tensor's .storage.buffer.",
    ],
)
def mm_on_npu(a: ok.Tensor, b: ok.Tensor, chip_mm: Callable[..., None]) -> ok.Tensor:
    def new(*shape: int) -> ok.Tensor:
        return ok.tensor(np.zeros(shape, np.float32), device="npu")

    m, k, rows, n = map(int, a.shape + b.shape)
    if k != rows:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    a, b, result = new(m, k).copy_(a), new(k, n).copy_(b), new(m, n)
    chip_mm(a.storage.buffer, b.storage.buffer, result.storage.buffer, m, k, n)
    return result
