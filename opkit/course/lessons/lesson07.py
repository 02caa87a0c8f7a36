"""Autograd, autocast, modes, and a backend of one's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opkit as ok
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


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


def _check_in_float32(attempt: Attempt) -> None:
    seen: list[str] = []
    inside: list[bool] = []

    def guarded(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
        attempt.require(not inside, "it called itself again. Redispatch to the keys below its own.")
        inside.append(True)
        result = attempt.answer(op, keys, stack)
        inside.clear()
        return result

    def kernel(k: float, x: ok.Tensor, other: ok.Tensor) -> ok.Tensor:
        seen[:] = str(x.dtype), str(other.dtype)
        return x * k

    with _library() as lib, ok.enable_grad():
        op = lib.define("fragile(float k, Tensor x, Tensor other) -> Tensor")
        lib.impl("fragile", kernel, "CPU")
        lib.impl("fragile", guarded, "AutocastCPU", boxed=True)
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


def _check_first_nan(attempt: Attempt) -> None:
    finished = []

    def logarithm(x: ok.Tensor) -> None:
        ok.log(-x).exp().sum()

    def healthy(x: ok.Tensor) -> None:
        ok.log(x - x).exp().sum()  # infinities, but no NaN

    def ratio(x: ok.Tensor) -> None:
        ok.log(x[1:] - x[1:]) * ok.tensor([1.0, 0.0])

    def length_of_zero(x: ok.Tensor) -> None:
        leaf = (x - x).requires_grad_()
        ok.sqrt(leaf * leaf).sum().backward()

    def run(function: Callable[..., None], x: ok.Tensor) -> Callable[[], None]:
        def call() -> None:
            with ok.enable_grad():
                function(x)
            finished.append(function)

        call.__qualname__ = function.__name__
        return call

    for function, note in [
        (logarithm, "Later operators only pass the NaN along. Keep the first."),
        (healthy, "An infinity is not a NaN."),
        (ratio, "One NaN among other numbers is enough, and the name includes the overload."),
        (length_of_zero, "A mode sees the backward pass too."),
    ]:
        x = ok.tensor(attempt.rng.uniform(1, 2, 3), "float32")
        wanted = first_nan(run(function, x))
        finished.clear()
        attempt.expect(attempt.call(run(function, x)), wanted, note=note)
        attempt.require(finished == [function], "it should run the function once, to its end.")


@exercise(
    "Find the first NaN",
    _check_first_nan,
    hints=[
        "Subclass ok.DispatchMode inside your function, and call function() in a `with` block.",
        "In dispatch, run op(*args, **kwargs), note op.name if np.isnan finds anything in the "
        "result's .numpy(), and return the result.",
    ],
)
def first_nan(function: Callable[[], object]) -> str | None:
    culprits = []

    class Watch(ok.DispatchMode):
        def dispatch(self, op: ok.Operator, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            if isinstance(result, ok.Tensor) and np.isnan(result.numpy()).any():
                culprits.append(op.name)
            return result

    with Watch():
        function()
    return culprits[0] if culprits else None
