"""The capstone's check of an operator that the learner invents, and that has no known answer.

A fault stops the check at once. Parts that are only missing are listed together at the end.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import opkit as ok
from opkit import graph
from opkit.core.dtypes import FLOATS
from opkit.course.checking import Attempt, show
from opkit.dispatch import registry
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.nested import located, on_tensors
from opkit.dispatch.table import IMPLICIT
from opkit.testing import CheckError, CheckReport, check_op
from opkit.testing.checker.coverage import uses_a_kernel_of
from opkit.testing.checker.op_info import Example, OpInfo, examples_of, with_opkits_tensors
from opkit.testing.checker.reference import ways_to_call

NAMESPACE = "own"
_Function = Callable[..., Any]


def check_own_operator(attempt: Attempt, taught: Mapping[str, _Function]) -> None:
    """`taught` has the lesson's own operators, by name, which do not count as inventions."""
    with ok.Library(NAMESPACE) as lib:
        op, examples, reference = _parts(attempt, lib)
        calls = [with_opkits_tensors(each) for each in examples_of(examples)]
        attempt.require(calls, "it needs an example: a list of calls, each a tuple of arguments.")
        for number, call in enumerate(calls):
            attempt.case = f"example {number} of {op.__name__}"
            _check_example(attempt, op, call, reference)
        attempt.case = op.__name__
        _check_is_new(attempt, op, calls, taught)
        try:
            report = check_op(op, reference, examples=examples)
        except CheckError as error:
            attempt.fail(f"check_op finds a fault: {error.cause}.\n{error.detail}")
        missing = list(_missing(report, op, calls, reference is not None))
        if missing:
            lines = "".join(f"\n- {part}" for part in missing)
            attempt.fail(f"check_op finds no fault so far. Still missing:{lines}")
        for number, call in enumerate(calls):
            attempt.case = f"a graph that calls {op.__name__} on example {number}"
            _check_graph(attempt, op, call)


def _parts(attempt: Attempt, lib: ok.Library) -> tuple[Overloads, object, _Function | None]:
    earlier = {name for name, overloads in registry.overloads.items() if overloads}
    parts = attempt.call(lib)
    attempt.require(
        isinstance(parts, tuple | list) and len(parts) == 3,
        f"it should return the operator, its examples and a reference, but returns {show(parts)}.",
    )
    op, examples, reference = parts
    attempt.require(
        isinstance(op, ok.Operator | Overloads),
        f"{show(op)} is not an operator. Once you have defined one, it is ok.ops.{NAMESPACE}.NAME.",
    )
    name = op.schema.name if isinstance(op, ok.Operator) else op.__name__
    attempt.require(
        name.startswith(f"{NAMESPACE}::") and name not in earlier,
        f"{name} is borrowed: this call did not define it in `lib`.",
    )
    attempt.require(
        reference is None or callable(reference),
        f"the reference should be a function, but is {show(reference)}.",
    )
    return Overloads(name), examples, reference


def _copied(call: Example) -> Example:
    """A kernel that overwrites its input must leave the example as it was."""
    args, kwargs = on_tensors(lambda x: x.detach().clone(), call)
    return args, kwargs


def _results(function: _Function, call: Example) -> list[ok.Tensor]:
    args, kwargs = _copied(call)
    return [tensor for _, tensor in located([function(*args, **kwargs)])]


def _check_example(
    attempt: Attempt, op: Overloads, call: Example, reference: _Function | None
) -> None:
    overload, _ = resolve(op, *call)
    attempt.require(
        not overload.schema.is_mutable,
        "it writes to an argument, which no node of a graph may do. Return a new tensor.",
    )
    if reference is None:
        return
    info = OpInfo(overload, overload.schema)
    ways, case = ways_to_call(reference, info), info.bind(call)
    with ok.trace() as seen:
        is_taken = any(way(case) for way in ways)
    attempt.require(
        not uses_a_kernel_of(reference, overload)
        and all(each.op.partition(".")[0] != op.__name__ for each in seen),
        "the reference uses the operator or its kernel, so they would agree even if both were "
        "wrong. Write the formula a second way.",
    )
    error = ways[0].error
    attempt.require(is_taken, f"the reference {f'raises {error!r}' if error else 'returns None'}.")


def _check_is_new(
    attempt: Attempt, op: Overloads, calls: list[Example], taught: Mapping[str, _Function]
) -> None:
    """It may be built from other operators, but may not be one of them under a new name."""
    results = [_results(op, call) for call in calls]
    attempt.require(
        any(x.numpy().any() for each in results for x in each),
        "its examples give nothing but zeros, or no elements. Add one with varied numbers.",
    )
    args, kwargs = _copied(calls[0])
    with ok.trace() as seen:
        op(*args, **kwargs)
    inner = [each for each in seen if not each.op.startswith(f"{NAMESPACE}::")]
    depth = min((each.depth for each in inner), default=0)
    direct = [each.op for each in inner if each.depth == depth]
    if len(direct) == 1 and any(each.entry.source == IMPLICIT for each in seen[:depth]):
        attempt.fail(f"it is borrowed: all that it does is call {direct[0]}. Invent another.")
    # A kernel that calls one operator may also work in NumPy, so here the results decide.
    others: dict[str, _Function] = {name: each for name in direct if (each := ok.find_op(name))}
    for rtol, known in ((1e-3, taught), (0, others)):
        for name, other in known.items():
            attempt.require(
                not all(_gives(other, *each, rtol) for each in zip(calls, results, strict=True)),
                f"it is borrowed: on your examples it gives what {name} gives. Invent another.",
            )


def _gives(function: _Function, call: Example, wanted: list[ok.Tensor], rtol: float) -> bool:
    try:
        found = _results(function, call)
    except (ok.OpkitError, TypeError, AttributeError):  # it does not take these arguments
        return False
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in wanted]:
        return False
    pairs = [[x.to("float64").numpy() for x in pair] for pair in zip(found, wanted, strict=True)]
    return all(np.allclose(a, b, rtol=rtol, atol=0, equal_nan=True) for a, b in pairs)


def _missing(
    report: CheckReport, op: Overloads, calls: list[Example], has_reference: bool
) -> Iterator[str]:
    if not has_reference:
        yield "a reference: the same formula in NumPy, written another way."
    elif "the reference" not in report.checked:
        why = report.unchecked.get("values") or report.unchecked["the reference"]
        yield f"a result that can be compared with the reference: {why}."
    if "the Meta kernel" not in report.checked:
        yield "a Meta kernel, which a graph needs. kernels.general makes one from the shape rule."
    lacking = [topic for topic in report.unchecked if topic.startswith("the gradient for ")]
    if not lacking and "gradients" not in report.checked and _is_differentiable(op, calls):
        lacking = ["a gradient"]
    for topic in lacking:
        yield f"{topic}: give grad= a formula for each floating tensor argument."
    refusal = report.unchecked.get("transposed tensors") or report.unchecked.get("stepped tensors")
    if refusal:
        yield f"support for views, which .contiguous() in the kernel would give: {refusal}"
    for kernel in report.not_run:
        yield f"a call that reaches {kernel}: {report.unchecked[kernel]}."


def _is_differentiable(op: Overloads, calls: list[Example]) -> bool:
    return any(
        any(x.dtype in FLOATS for _, x in located(call))
        and any(y.dtype in FLOATS for y in _results(op, call))
        for call in calls
    )


def _check_graph(attempt: Attempt, op: Overloads, call: Example) -> None:
    g, feed = graph.Graph(), dict[str, ok.Tensor]()

    def pull(x: ok.Tensor) -> graph.Node:
        name = f"input{len(feed)}"
        feed[name] = x.detach()
        return g.pull(name, x.dtype, x.shape)

    args, kwargs = on_tensors(pull, call)
    made = g.call(op, *args, **kwargs)
    for number, value in enumerate(made if isinstance(made, tuple) else [made]):
        g.push(f"output{number}", value)
    graph.infer(g)
    for push in g.pushes:
        attempt.require(graph.shape_known(push), f"inference finds no shape for {push.name}.")
    found = [tensor for _, tensor in located(list(graph.run(g, feed)))]
    attempt.expect(found, _results(op, call), "the graph's outputs")
