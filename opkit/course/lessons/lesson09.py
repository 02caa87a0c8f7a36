"""Modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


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


def _check_new_bytes(attempt: Attempt) -> None:
    x = ok.tensor(attempt.rng.normal(size=(int(attempt.rng.integers(2, 6)), 3)), "float32")
    large, leaf = ok.empty((10**6, 10**6), "float64", "meta"), x.clone().requires_grad_()

    def backward() -> None:
        with ok.enable_grad():
            ok.grad(leaf.exp().sum(), leaf)

    cases: list[tuple[str, Callable[[], object], str]] = [
        ("x.exp().sum()", lambda: x.exp().sum(), "Every result counts, not just the last."),
        ("x.t().exp()", lambda: x.t().exp(), "A view shares its argument's memory."),
        ("x.exp().mul_(2)", lambda: x.exp().mul_(2), "An in-place operator allocates nothing."),
        ("x.sort()", lambda: x.sort(), "sort returns two tensors: values, and int64 indices."),
        ("exp of a huge tensor on meta", lambda: large.exp(), "Descriptors are all that you need."),
        ("a backward pass", backward, "A mode sees the backward pass too."),
    ]
    for case, function, note in cases:
        attempt.case = f"a function that computes {case}"
        attempt.expect(attempt.answer(function), new_bytes(function), note=note)


@exercise(
    "Count the new memory",
    _check_new_bytes,
    hints=[
        "In a mode's dispatch, pair each result with its entry in op.schema.returns.",
        "Put a lone result in a tuple first. Count those whose type has no alias mark.",
    ],
)
def new_bytes(function: Callable[[], object]) -> int:
    sizes = []

    class Meter(ok.DispatchMode):
        def dispatch(self, op: ok.Operator, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            results = result if isinstance(result, tuple) else (result,)
            for returned, tensor in zip(op.schema.returns, results, strict=True):
                if returned.type.alias is None:
                    sizes.append(tensor.descriptor.nbytes)
            return result

    with Meter():
        function()
    return sum(sizes)
