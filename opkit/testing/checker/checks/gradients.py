"""Checks of gradients against finite differences, wherever those can be trusted."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.core.errors import UnsupportedError
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.execute import Operand
from opkit.testing.checker.harness import Finding, Harness
from opkit.transforms.autograd.formulas import NO_FORMULA
from opkit.transforms.autograd.nodes import AutogradError

CAUSE = "wrong gradient"
_MOST_ELEMENTS = 128  # that are looked at one by one
_SAMPLED = 24  # of a tensor that has more
_STEEP = 1e4  # from this slope on, a gradient may overflow on the way


class _Scale(NamedTuple):
    """Settings for finite differences in one dtype. `ulp` is the spacing of its numbers at 1."""

    step: float
    rtol: float
    ulp: float

    @property
    def is_coarse(self) -> bool:
        """Whether the dtype has 16 bits, so that both curvature and rounding disturb a slope."""
        return self.ulp > 2.0**-23


_SCALES = {
    dtypes.float64: _Scale(1e-6, 1e-4, 2.0**-52),
    dtypes.float32: _Scale(2.0**-10, 2e-2, 2.0**-23),
    dtypes.float16: _Scale(2.0**-5, 4e-2, 2.0**-10),
    dtypes.bfloat16: _Scale(2.0**-4, 8e-2, 2.0**-7),
}


def check_gradient(harness: Harness, case: Case) -> None:
    for derivative in _derivatives(harness, case):
        derivative.check()


def check_finite_gradient(harness: Harness, case: Case) -> None:
    """For zeros and large values, where a kink or rounding excuses any number, but not NaN."""
    for derivative in _derivatives(harness, case):
        derivative.check_finite()


def has_same_gradients(harness: Harness, case: Case, trusted: Case) -> bool:
    """Whether autograd gives much the same for both calls, which spares finite differences."""
    for ours, theirs in zip(*(_derivatives(harness, c) for c in (case, trusted)), strict=False):
        ours.negated = theirs.negated
        try:
            found, expected = ours.by_autograd(), theirs.by_autograd()
        except Finding:
            return False
        if found is None or expected is None:
            continue
        if not np.allclose(found, expected, ours.scale.rtol, ours.scale.rtol / 10, equal_nan=True):
            return False
    return True


def _derivatives(harness: Harness, case: Case) -> Iterator["_Derivative"]:
    outcome = harness.run(case)
    for number, operand in enumerate(outcome.operands) if not outcome.error else ():
        if is_float(operand.before.memory) and operand.before.memory.size:
            yield _Derivative(harness, case, number)


def _is_symmetric(array: Array) -> bool:
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2]
    return is_square and np.allclose(array, array.swapaxes(-1, -2))


class _Derivative:
    """The derivative by one input of a sum of the results, weighted to show mixed-up axes."""

    def __init__(self, harness: Harness, case: Case, number: int) -> None:
        self.harness, self.case = harness, case
        self.outcome = harness.run(case)
        self.operand: Operand = self.outcome.operands[number]
        self.values = case.arrays()[number][1]
        self.weights: dict[int, Array] = {}  # by the number of a result
        self.is_symmetric = False  # the gradient, in its last two axes
        floats = [a.dtype for a in (self.values, *self.outcome.arrays) if is_float(a)]
        self.scale = max((_SCALES[dtype] for dtype in floats), key=lambda scale: scale.step)
        # The weights that are negative. In 16 bits half are, or a softmax gets too little gradient.
        self.negated = slice(1, None, 2 if self.scale.is_coarse else 4)

    def by_autograd(self) -> Array | None:
        """None if there is no gradient, and the report then says why."""
        topic = f"the gradient for {self.operand.path[0]}"
        try:
            found = self._run_backward()
        except Exception as error:
            if fault := execute.fault_in(error):
                detail = f"The backward pass raises {execute.described(fault)}"
                raise self._finding(detail, None, execute.cause_of(fault)) from None
            is_absent = isinstance(error, AutogradError) and NO_FORMULA in str(error)
            if is_absent or isinstance(error, UnsupportedError) or not self.weights:
                self.harness.unchecked[topic] = execute.described(error)
                return None
            raise self._finding(
                f"The backward pass raises {execute.described(error)}", None
            ) from None
        if found is None and any(map(is_float, self.outcome.arrays)):
            self.harness.unchecked[topic] = "none is recorded"
        return found

    def check_finite(self) -> None:
        if not all(np.isfinite(array).all() for array in self.outcome.arrays):
            return
        found = self.by_autograd()
        for at in map(tuple, [] if found is None else np.argwhere(np.isnan(found))[:4].tolist()):
            slope, allowed = self._slope(at, self.scale)
            if abs(slope) < _STEEP and allowed < (abs(slope) + 1) / 2:
                raise self._disagreement(np.nan, at, slope, allowed)

    def check(self) -> None:
        if (found := self.by_autograd()) is None:
            return
        self.harness.checked["gradients"] = None
        # Outside the operator's domain, a gradient may be anything.
        is_inside = all(np.isfinite(array).all() for array in self.outcome.arrays)
        suspects = np.asarray(np.isfinite(found) | is_inside)
        found = np.where(suspects, found, 0)
        # One random direction tests every element at once. Only a failure is looked into.
        direction = np.asarray(self.harness.rng.uniform(0.5, 1.5, found.shape) * suspects)
        step, rtol, _ = self.scale
        slope = (self._rise(direction * step)[0] - self._rise(-direction * step)[0]) / (2 * step)
        gap = abs(slope - (found * direction).sum())
        if not self.scale.is_coarse and gap <= rtol * (abs(slope) + 1) / 100:
            return
        self.is_symmetric = _is_symmetric(found)
        places = np.argwhere(suspects)
        if len(places) > _MOST_ELEMENTS:
            places = places[np.linspace(0, len(places) - 1, _SAMPLED).astype(int)]
        for at in map(tuple, places.tolist()):
            self._check_element(float(found[at]), at)

    def _check_element(self, found: float, at: tuple[int, ...]) -> None:
        slope, allowed = self._slope(at, self.scale)
        is_confirmed = abs(found - slope) <= self.scale.rtol * (abs(slope) + 0.1)
        if self.scale is _SCALES[dtypes.float64] and not is_confirmed:
            close, _ = self._slope(at, self.scale._replace(step=1e-9))
            if abs(found - close) < min(abs(found) / 100, abs(found - slope) / 10):
                return  # the usual step reached a cusp beside the input
            # A kernel may sum in float whatever its dtype, and then so small a step is lost.
            rough, room = self._slope(at, _SCALES[dtypes.float32])
            if room < allowed or abs(rough - slope) > room + allowed:
                slope, allowed = rough, room
        if abs(found) > abs(slope) and self._may_overwrite():
            return  # of two writes to one place, either may win, so both get the gradient
        if np.isfinite([slope, allowed]).all() and not abs(found - slope) <= allowed:
            if self.scale.is_coarse and self._shortest_steps_give(found, at, slope):
                return
            if self.is_symmetric and self._shares_with_mirror(found, at, slope, allowed):
                return
            raise self._disagreement(found, at, slope, allowed)

    def _disagreement(
        self, found: float, at: tuple[int, ...], slope: float, allowed: float
    ) -> Finding:
        name = self.harness.script(self.outcome).at(self.operand.path)
        index = list(at) if at else ""
        return self._finding(
            f"For {name}{index}, autograd gives {found:.5g}, but finite "
            f"differences give {slope:.5g}.",
            f"assert abs(gradient{index}.item() - {slope:.7g}) <= {allowed:.2g}",
        )

    def _shortest_steps_give(self, found: float, at: tuple[int, ...], slope: float) -> bool:
        """Whether steps of one ulp confirm `found`. Longer ones can cross a remainder's jumps."""
        step = self.scale.ulp * 2.0 ** np.frexp(float(self.values[at]))[1] / 2
        move = np.zeros(self.values.shape)
        move[at] = step
        sides = self._rise(move)[0] / step, self._rise(-move)[0] / -step
        return any(abs(side - found) < abs(slope - found) / 10 for side in sides)

    def _shares_with_mirror(
        self, found: float, at: tuple[int, ...], slope: float, allowed: float
    ) -> bool:
        """Cholesky reads one triangle of a symmetric matrix, and gives both half the gradient."""
        other, room = self._slope((*at[:-2], at[-1], at[-2]), self.scale)
        return 0 in (slope, other) and abs(2 * found - slope - other) <= allowed + room

    def _may_overwrite(self) -> bool:
        """Whether it could be scattering one floating tensor into another by repeated indices."""
        arrays = [array for _, array in self.case.arrays()]
        repeats = any(a.dtype in dtypes.INTEGERS and len(np.unique(a)) < a.size for a in arrays)
        return repeats and sum(map(is_float, arrays)) > 1

    def _run_backward(self) -> Array | None:
        places, backward = self.harness.record(self.case, self.operand.path)
        for place in places:
            array = self.outcome.arrays[place]
            sizes = 2 + (np.arange(array.size) * 3 + place) % 7 / 4
            sizes[self.negated] *= -1
            self.weights[place] = np.asarray(sizes.reshape(array.shape) * np.isfinite(array))
        return backward(self.weights) if places else None

    def _slope(self, at: tuple[int, ...], scale: _Scale) -> tuple[float, float]:
        """The slope by finite differences, and how far the true one may be from it."""
        far = 2 if scale.is_coarse else 8
        steps, slopes, noise = [], [], 0.0
        for times in (1, -1, far, -far):
            move = np.zeros(self.values.shape)
            move[at] = scale.step * times
            step = float(self._moved(move)[at]) - float(self.values[at])  # as it was rounded
            rise, magnitude = self._rise(move)
            steps.append(step)
            slopes.append(rise / step if step else np.nan)
            noise = max(noise, magnitude * scale.ulp / 2 / scale.step)
        slope = float(np.mean(slopes[:2]))
        # At a kink, a jump or a tie, and where rounding rules, the four slopes differ.
        doubt = float(np.ptp(slopes))
        if scale.is_coarse:  # curvature is no reason for doubt
            curve = np.dot(steps, slopes) / np.dot(steps, steps) * np.array(steps)
            doubt = float(np.ptp(slopes - curve) / 2 + abs(slopes[0] - slopes[1]) / 8)
        return slope, 4 * doubt + noise + scale.rtol * (abs(slope) + 0.1)

    def _moved(self, move: Array) -> Array:
        return np.asarray(self.values + move).astype(self.values.dtype)

    def _rise(self, move: Array) -> tuple[float, float]:
        """The change of the weighted sum, and the size of the terms whose rounding affects it."""
        moved = self._moved(move)
        arrays = self.harness.run(
            self.case.changed(lambda _, a: moved if a is self.values else a)
        ).arrays
        if [array.shape for array in arrays] != [array.shape for array in self.outcome.arrays]:
            return np.nan, np.nan
        total, magnitude = 0.0, 0.0
        for place, weights in self.weights.items():
            before = self.outcome.arrays[place].astype(dtypes.float64)
            change, counts = arrays[place].astype(dtypes.float64) - before, weights != 0
            total += float(np.sum(weights * change, where=counts))
            terms = np.abs(np.where(counts, weights * before, 0))
            changed = terms[counts & (change != 0)]
            # A large term may have lost its change altogether, which in 16 bits is the rule.
            hidden = terms.max(initial=0) if self.scale.is_coarse or not changed.size else 0
            magnitude += max(float(np.linalg.norm(changed)), float(hidden))
        return total, magnitude

    def _finding(self, detail: str, assertion: str | None, cause: str = CAUSE) -> Finding:
        script, path = self.harness.script(self.outcome), self.operand.path

        def lines() -> list[str]:
            leaf, results = script.at(path), [self.outcome.results[p] for p in self.weights]
            outputs = ", ".join(script.at(result.path) for result in results)
            pairs = zip(self.weights.values(), results, strict=True)
            weights = [script.tensor(w.astype(r.values.dtype)) for w, r in pairs]
            start = [f"{leaf}.requires_grad_()"]
            if path[0] in self.harness.info.written:
                start, leaf = [f"before = {start[0]}", f"{leaf} = before.clone()"], "before"
            return [
                *script.setup(),
                *start,
                f"result = {script.call()}",
                "(gradient,) = "
                + script.grad.format(f"[{outputs}], {leaf}, [{', '.join(weights)}]"),
                *filter(None, [assertion]),
            ]

        if layouts := [f"{name} is {layout}" for name, layout in self.case.layouts.items()]:
            detail += f"\nHere {', '.join(layouts)}."
        return Finding(cause, detail, script, lines)
