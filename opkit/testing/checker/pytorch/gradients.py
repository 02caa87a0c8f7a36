"""PyTorch's autograd in the place of opkit's."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction

from opkit.core.dtypes import Array
from opkit.core.errors import UnsupportedError
from opkit.dispatch.nested import Path, part_at
from opkit.testing.checker import execute, generate
from opkit.testing.checker.cases import Case, is_float, on_arrays
from opkit.testing.checker.checks.gradients import CAUSE
from opkit.testing.checker.harness import Finding, Harness, Recording
from opkit.testing.checker.pytorch import memory
from opkit.testing.checker.pytorch.op_info import TorchOpInfo
from opkit.testing.checker.shrink import run_checks

_NO_BACKWARD = re.compile(
    "no autograd formula|not implemented|not differentiable|must implement either the backward"
)
_TAKES_ANY_LAYOUT = """\
stepped = [torch.stack([each, -each], -1)[..., 0] for each in dense]
expected = torch.autograd.grad([{outputs}], before, dense, retain_graph=True)
gradient = torch.autograd.grad([{outputs}], before, stepped)
torch.testing.assert_close(gradient, expected)"""
_KEEPS_ITS_INPUTS = """\
expected = [each.clone() for each in (before, *dense)]
torch.autograd.grad([{outputs}], before, dense)
torch.testing.assert_close([before, *dense], expected, rtol=0, atol=0)"""


def record(
    harness: Harness,
    case: Case,
    path: Path,
    is_stepped: bool = False,
    changed: list[str] | None = None,
) -> Recording:
    """With `is_stepped`, the gradients that the backward gets are not contiguous.

    `changed` gets words for each tensor that the backward should only read, but writes to.
    """
    info = harness.info
    assert isinstance(info, TorchOpInfo)
    values, _ = info.converted(execute.build(info, case, "cpu")[0])
    leaf = part_at(values, path).requires_grad_()
    if path[0] in info.written:  # a leaf may not be written to
        values = on_arrays(
            lambda each: each.clone() if each is leaf else each, values, torch.Tensor
        )
    roots = {**values, "": info.call(values)}
    results = {}
    for place, result in enumerate(harness.run(case).results):
        tensor = part_at(roots, result.path)
        if isinstance(tensor, torch.Tensor) and memory.comparable(tensor)[0].requires_grad:
            results[place] = memory.comparable(tensor)[0]

    harness.has_own_backward |= _has_own_backward(results.values())

    def backward(weights: Mapping[int, Array]) -> Array | None:
        seeds = [memory.to_torch(weights[place], each) for place, each in results.items()]
        if is_stepped:
            seeds = [torch.stack([each, -each], -1)[..., 0] for each in seeds]
        watched = {"the gradient of the result": seeds, f"the input {path[0]}": [leaf]}
        before = {name: [*map(memory.bits, tensors)] for name, tensors in watched.items()}
        try:
            (found,) = torch.autograd.grad([*results.values()], leaf, seeds, allow_unused=True)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error)):
                raise UnsupportedError("it has no backward.") from None
            raise
        if changed is not None:
            changed.extend(n for n in watched if [*map(memory.bits, watched[n])] != before[n])
        if found is None:  # which means 0, if the example asks for this gradient
            is_wanted = path[0] in info.needs_gradient and info.has_backward
            return np.zeros(leaf.shape) if is_wanted else None
        return np.asarray(found.to_dense().cpu().double().numpy(force=True))

    return Recording(list(results), backward)


def _has_own_backward(results: Iterable[torch.Tensor]) -> bool:
    """Whether an `autograd.Function` made one of them, in Python or in C++. A custom_op has one."""
    pending = [each.grad_fn for each in results if each.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            return True
        new = {each for each, _ in node.next_functions if each} - seen
        seen |= new
        pending += new
    return False


def strided_gradients(harness: Harness, case: Case) -> None:
    """A backward gets gradients of any layout: the one from `.sum()` has strides of 0."""
    if "gradients" in harness.checked:
        run_checks(harness, [case], _check_strided)


def _check_strided(harness: Harness, case: Case) -> None:
    outcome = harness.run(case)
    rng = np.random.default_rng(0)
    weights = {
        place: generate.random_values(rng, array.shape, array.dtype).astype(np.float64)
        for place, array in enumerate(outcome.arrays)
    }
    for operand in outcome.operands if not outcome.error else ():
        if not is_float(operand.before.memory):
            continue
        changed: list[str] = []
        try:
            places, backward = record(harness, case, operand.path, changed=changed)
            expected = backward(weights) if places else None
        except Exception:  # the check of its values has dealt with that
            continue
        if expected is None:
            continue
        seeds = {place: weights[place] for place in places}
        if changed:
            detail = f"The backward pass writes to {changed[0]}, which other code may read too."
            raise _finding(harness, case, operand.path, seeds, detail, _KEEPS_ITS_INPUTS)
        rtol, atol = harness.tolerances(case, expected)
        try:
            found = record(harness, case, operand.path, is_stepped=True).backward(weights)
        except Exception as error:
            problem = f"raises {execute.described(error)}"
        else:
            if found is None or np.allclose(found, expected, rtol, atol, equal_nan=True):
                continue
            problem = "gives other values."
        detail = (
            f"If the gradient of the result is not contiguous, the backward pass {problem}\n"
            "Autograd passes gradients of any layout. Call .contiguous() on them."
        )
        raise _finding(harness, case, operand.path, seeds, detail, _TAKES_ANY_LAYOUT)


def _finding(
    harness: Harness, case: Case, path: Path, weights: dict[int, Array], detail: str, test: str
) -> Finding:
    outcome = harness.run(case)
    script, results = harness.script(outcome), [outcome.results[place] for place in weights]
    leaf, outputs = script.at(path), ", ".join(script.at(result.path) for result in results)
    pairs = zip(weights.values(), results, strict=True)
    seeds = [array.astype(result.values.dtype) for array, result in pairs]
    start = [f"before = {leaf}.requires_grad_()"]
    start += [f"{leaf} = before.clone()"] * (path[0] in harness.info.written)
    return Finding(
        CAUSE,
        detail,
        script,
        lambda: [
            *script.setup(),
            *start,
            f"result = {script.call()}",
            f"dense = [{', '.join(map(script.tensor, seeds))}]",
            *test.format(outputs=outputs).splitlines(),
        ],
    )
