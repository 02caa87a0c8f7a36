"""PyTorch's autograd in the place of opkit's."""

import re
from collections.abc import Mapping

import numpy as np
import torch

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
_STEPPED = "torch.stack([each, -each], -1)[..., 0]"


def record(harness: Harness, case: Case, path: Path, is_stepped: bool = False) -> Recording:
    """With `is_stepped`, the gradients that the backward gets are not contiguous."""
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

    def backward(weights: Mapping[int, Array]) -> Array | None:
        seeds = [memory.to_torch(weights[place], each) for place, each in results.items()]
        if is_stepped:
            seeds = [torch.stack([each, -each], -1)[..., 0] for each in seeds]
        try:
            (found,) = torch.autograd.grad([*results.values()], leaf, seeds, allow_unused=True)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error)):
                raise UnsupportedError("it has no backward.") from None
            raise
        if found is None:  # which means 0, if the example asks for this gradient
            is_wanted = path[0] in info.needs_gradient and info.has_backward
            return np.zeros(leaf.shape) if is_wanted else None
        return np.asarray(found.to_dense().cpu().double().numpy(force=True))

    return Recording(list(results), backward)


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
        try:
            places, backward = record(harness, case, operand.path)
            expected = backward(weights) if places else None
        except Exception:  # the check of its values has dealt with that
            continue
        if expected is None:
            continue
        rtol, atol = harness.tolerances(case, expected)
        try:
            found = record(harness, case, operand.path, is_stepped=True).backward(weights)
        except Exception as error:
            problem = f"raises {execute.described(error)}"
        else:
            if found is None or np.allclose(found, expected, rtol, atol, equal_nan=True):
                continue
            problem = "gives other values."
        seeds = {place: weights[place] for place in places}
        raise _finding(harness, case, operand.path, seeds, problem)


def _finding(
    harness: Harness, case: Case, path: Path, weights: dict[int, Array], problem: str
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
        f"If the gradient of the result is not contiguous, the backward pass {problem}\n"
        "Autograd passes gradients of any layout. Call .contiguous() on them.",
        script,
        lambda: [
            *script.setup(),
            *start,
            f"result = {script.call()}",
            f"dense = [{', '.join(map(script.tensor, seeds))}]",
            f"stepped = [{_STEPPED} for each in dense]",
            f"expected = torch.autograd.grad([{outputs}], before, dense, retain_graph=True)",
            f"gradient = torch.autograd.grad([{outputs}], before, stepped)",
            "torch.testing.assert_close(gradient, expected)",
        ],
    )
