"""Autocast."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.lessons.layers import as_layer


def _library() -> ok.Library:
    return ok.Library("exercise", "lesson 08")


def _check_output_variance(attempt: Attempt) -> None:
    for dtype in ("bfloat16", "float16"):
        data = attempt.rng.integers(40, 46, (8, 2)), np.array([[2], [3]])  # exact in 16 bits
        x, w = (ok.tensor(each, "float32") for each in data)
        with ok.autocast(dtype=dtype), ok.trace() as calls:
            found = attempt.call(x, w)
        attempt.case += f" under autocast to {dtype}"
        note = (
            "After the product, work in float32. Switching autocast off does not cast a tensor "
            "up, and casting it up does not switch autocast off."
        )
        wanted = ok.tensor((data[0] @ data[1]).var(), "float32")
        attempt.expect(found, wanted, note=note, rtol=2e-3)
        attempt.require(
            any(call.key == "AutocastCPU" and call.result == f"{dtype}[8, 1]" for call in calls),
            f"x @ w should stay under autocast, and give {dtype}.",
        )


@exercise(
    "Keep the fragile part in float32",
    _check_output_variance,
    hints=[
        "Compute x @ w first. What is its dtype, and what would enabled=False do about that?",
        "You need both: cast the product to float32, and take its variance with autocast off.",
    ],
)
def output_variance(x: ok.Tensor, w: ok.Tensor) -> ok.Tensor:
    column = (x @ w).to("float32")
    with ok.autocast(enabled=False):
        squares = (column.t() @ column).sum() / column.shape[0]
        return squares - column.mean() * column.mean()


def _check_in_float32(attempt: Attempt) -> None:
    seen: list[str] = []

    def kernel(k: float, x: ok.Tensor, other: ok.Tensor) -> ok.Tensor:
        seen[:] = str(x.dtype), str(other.dtype)
        return x * k

    with _library() as lib, ok.enable_grad():
        op = lib.define("fragile(float k, Tensor x, Tensor other) -> Tensor")
        lib.impl("fragile", kernel, "CPU")
        lib.impl("fragile", as_layer(attempt), "AutocastCPU", boxed=True)
        ok.register_gradient(lib, "fragile", {"x": lambda grad, k: grad * k, "other": lambda: None})
        for given, wanted in [
            (["bfloat16", "float16"], ["float32", "float32"]),
            (["float64", "bfloat16"], ["float64", "float32"]),
            (["float16", "int64"], ["float32", "int64"]),
        ]:
            attempt.case = f"a call under autocast with {given[0]} and {given[1]}"
            x, other = (ok.tensor(attempt.rng.integers(1, 9, 2)).to(dtype) for dtype in given)
            with ok.autocast():
                result = op(3.0, x.requires_grad_(), other)
            note = "Cast each 16-bit float, and nothing else."
            attempt.expect(seen, wanted, "what the CPU kernel got", note=note)
            attempt.require(
                result.grad_fn and result.grad_fn.name() == "FragileBackward",
                "the call was not recorded. Cast with an operator, and do not skip Autograd.",
            )
            result.sum().backward()
            attempt.expect(x.grad, ok.tensor([3.0, 3.0], given[0]), "x.grad")


@exercise(
    "An autocast policy",
    _check_in_float32,
    hints=[
        "Make a new stack, in which each tensor of dtype float16 or bfloat16 is x.to('float32').",
        "Then return op.redispatch(keys.below('AutocastCPU'), new_stack).",
    ],
)
def in_float32(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
    def widened(value: Any) -> object:
        is_narrow = isinstance(value, ok.Tensor) and str(value.dtype) in ("float16", "bfloat16")
        return value.to("float32") if is_narrow else value

    return op.redispatch(keys.below("AutocastCPU"), [widened(value) for value in stack])


def _check_scaled_gradient(attempt: Attempt) -> None:
    x = ok.tensor(attempt.rng.uniform(1, 2, (4, 2)) * [1, 100], "float32")
    for size, note in [
        (1e-9, "Scale the loss before the backward pass, and divide the gradient afterwards."),
        (1e-2, "If any one element overflows, halve the scale and try again."),
        (1e-19, "A gradient of 0 is finite too, so start from the largest scale."),
        (30.0, "The scale may have to come all the way down."),
    ]:

        def loss_of(w: ok.Tensor, size: float = size) -> ok.Tensor:
            with ok.autocast(dtype="float16"):
                product = x @ w
            return product.to("float32").sum() * size

        w = ok.ones(2, 1, requires_grad=True)
        with ok.enable_grad():
            wanted, found = scaled_gradient(loss_of, w), attempt.call(loss_of, w)
        attempt.case += f", for a loss that is multiplied by {size:g}"
        if not isinstance(found, ok.Tensor):
            attempt.expect(found, wanted)
        # In units of `size`, or the tolerance would take 0 for a tiny gradient.
        attempt.expect(found / size, wanted / size, f"the result / {size:g}", note=note, rtol=1e-2)


@exercise(
    "Find the scale",
    _check_scaled_gradient,
    hints=[
        "Loop over the scales from the largest down, and stop at the first finite gradient.",
        "(scaled,) = ok.grad(loss_of(w) * scale, w). Return scaled / scale if all of it is finite.",
    ],
)
def scaled_gradient(loss_of: Callable[[ok.Tensor], ok.Tensor], w: ok.Tensor) -> ok.Tensor:
    for power in range(40, -1, -1):
        (scaled,) = ok.grad(loss_of(w) * 2.0**power, w)
        assert scaled is not None  # the loss depends on w
        if np.isfinite(scaled.numpy()).all():
            return scaled / 2.0**power
    raise ValueError("the gradient is not finite at any scale")
