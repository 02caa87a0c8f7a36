"""Gradients against finite differences, wherever those can be trusted."""

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.dtypes import Array
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.lookup import ops
from opkit.testing.checker import running
from opkit.testing.checker.cases import Case, is_float, on_arrays
from opkit.testing.checker.running import Operand
from opkit.testing.checker.scripts import tensor_code
from opkit.testing.checker.trial import Finding, Trial
from opkit.transforms.autograd.attributes import requires_grad, requires_grad_
from opkit.transforms.autograd.engine import grad
from opkit.transforms.autograd.grad_mode import GradMode
from opkit.transforms.autograd.nodes import AutogradError

CAUSE = "wrong gradient"
_MOST_ELEMENTS = 128  # that are looked at one by one


def check_gradient(trial: Trial, case: Case) -> None:
    outcome = trial.run(case)
    if outcome.error:
        return
    for number, operand in enumerate(outcome.operands):
        if is_float(operand.before.memory) and operand.before.memory.size:
            _Derivative(trial, case, number).check()


class _Derivative:
    """Of a weighted sum of the results, by one input. Equal weights would hide mixed-up axes."""

    def __init__(self, trial: Trial, case: Case, number: int) -> None:
        self.trial, self.case, self.number = trial, case, number
        self.outcome = trial.run(case)
        self.operand: Operand = self.outcome.operands[number]
        self.values = case.arrays()[number][1]
        self.weights: dict[int, Array] = {}  # by the number of a result
        coarsest = min(a.itemsize for a in (self.values, *self.outcome.arrays) if is_float(a))
        self.step, self.rtol = (1e-6, 1e-4) if coarsest == 8 else (2.0**-10, 2e-2)

    def check(self) -> None:
        topic = f"the gradient for {self.operand.path[0]}"
        try:
            found = self._by_autograd()
        except Exception as error:
            is_absent = isinstance(error, AutogradError) and "no gradient formula" in str(error)
            if is_absent or isinstance(error, UnsupportedError) or not self.weights:
                self.trial.unchecked[topic] = running.described(error)
                return
            raise self._finding(
                f"The backward pass raises {running.described(error)}", None
            ) from None
        if found is None:
            if any(map(is_float, self.outcome.arrays)):
                self.trial.unchecked[topic] = "none is recorded"
            return
        self.trial.checked["gradients"] = None
        # Outside the operator's domain, a gradient may be anything.
        is_inside = all(np.isfinite(array).all() for array in self.outcome.arrays)
        suspects = np.asarray(np.isfinite(found) | is_inside)
        found = np.where(suspects, found, 0)
        # One random direction tests every element at once. Only a failure is looked into.
        direction = np.asarray(self.trial.rng.uniform(0.5, 1.5, found.shape) * suspects)
        slope = np.mean(self._slopes(direction, [self.step, -self.step]))
        if abs(slope - (found * direction).sum()) <= self.rtol * (abs(slope) + 1) / 100:
            return
        for at in map(tuple, np.argwhere(suspects)[:_MOST_ELEMENTS].tolist()):
            self._check_element(float(found[at]), at)

    def _check_element(self, found: float, at: tuple[int, ...]) -> None:
        direction = np.zeros(self.values.shape)
        direction[at] = 1
        slopes = self._slopes(direction, [self.step * times for times in (1, -1, 8, -8)])
        # At a kink, a jump or a tie, and where rounding rules, the four slopes differ.
        slope, doubt = float(np.mean(slopes[:2])), float(np.ptp(slopes))
        allowed = 4 * doubt + self.rtol * (abs(slope) + 0.1)
        if abs(found) > abs(slope) and self._may_overwrite():
            return  # of two writes to one place, either may win, so both get the gradient
        if np.isfinite(slopes).all() and not abs(found - slope) <= allowed:
            name = self.trial.script(self.outcome).at(self.operand.path)
            index = list(at) if at else ""
            raise self._finding(
                f"For {name}{index}, autograd gives {found:.5g}, but finite "
                f"differences give {slope:.5g}.",
                f"assert abs(gradient{index}.item() - {slope:.7g}) <= {allowed:.2g}",
            )

    def _may_overwrite(self) -> bool:
        """Whether it could be scattering one floating tensor into another by repeated indices."""
        arrays = [array for _, array in self.case.arrays()]
        repeats = any(a.dtype in dtypes.INTEGERS and len(np.unique(a)) < a.size for a in arrays)
        return repeats and sum(map(is_float, arrays)) > 1

    def _by_autograd(self) -> Array | None:
        subject, device = self.trial.subject, self.trial.options.device
        values, operands = running.build(subject, self.case, device)
        leaf = requires_grad_(operands[self.number].tensor)
        with GradMode(True):
            if operands[self.number].path[0] in subject.written:  # a leaf may not be written to
                copy = ops.aten.clone(leaf)
                values = on_arrays(
                    lambda tensor: copy if tensor is leaf else tensor, values, Tensor
                )
                operands[self.number] = operands[self.number]._replace(tensor=copy)
            results = running.results_of(subject.call(values), subject, operands)
            tensors = {}
            for place, (_, array, tensor) in enumerate(results):
                if tensor is not None and requires_grad(tensor):
                    sizes = 2 + (np.arange(array.size) * 3 + place) % 7 / 4
                    self.weights[place] = np.asarray(
                        sizes.reshape(array.shape) * np.isfinite(array)
                    )
                    tensors[place] = tensor
            seeds = [creation.tensor(self.weights[p], t.dtype, device) for p, t in tensors.items()]
            found = (
                grad(list(tensors.values()), leaf, seeds, allow_unused=True)[0] if seeds else None
            )
        return None if found is None else untracked(found).numpy().astype(dtypes.float64)

    def _slopes(self, direction: Array, steps: list[float]) -> list[float]:
        return [self._rise(direction * step) / step for step in steps]

    def _rise(self, move: Array) -> float:
        moved = np.asarray(self.values + move).astype(self.values.dtype)
        arrays = self.trial.run(
            self.case.changed(lambda _, a: moved if a is self.values else a)
        ).arrays
        if [array.shape for array in arrays] != [array.shape for array in self.outcome.arrays]:
            return np.nan
        total = 0.0
        for place, weights in self.weights.items():
            change = arrays[place].astype(dtypes.float64) - self.outcome.arrays[place]
            total += float(np.sum(weights * change, where=weights != 0))
        return total

    def _finding(self, detail: str, assertion: str | None) -> Finding:
        script, path = self.trial.script(self.outcome), self.operand.path

        def lines() -> list[str]:
            leaf, results = script.at(path), [self.outcome.results[p] for p in self.weights]
            outputs = ", ".join(script.at(result.path) for result in results)
            pairs = zip(self.weights.values(), results, strict=True)
            weights = [tensor_code(w.astype(r.values.dtype), script.device) for w, r in pairs]
            start = [f"{leaf}.requires_grad_()"]
            if path[0] in self.trial.subject.written:
                start, leaf = [f"before = {start[0]}", f"{leaf} = before.clone()"], "before"
            return [
                *script.setup(),
                *start,
                f"result = {script.call()}",
                f"(gradient,) = ok.grad([{outputs}], {leaf}, [{', '.join(weights)}])",
                *filter(None, [assertion]),
            ]

        return Finding(CAUSE, detail, script, lines)
