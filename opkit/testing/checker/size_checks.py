"""What holds in a small call holds past one vector, one thread's share, one block and one grid.

Each axis in turn climbs a ladder of lengths, and then all do at once. A result is held to the
baseline or the reference. With neither, it must keep the symmetries that it has at small lengths.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opkit.core.dtypes import Array
from opkit.testing.checker import running, variants
from opkit.testing.checker.agreement_checks import check_agreement
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.memory_checks import check_memory, check_written
from opkit.testing.checker.running import Outcome
from opkit.testing.checker.shrinking import hold
from opkit.testing.checker.tail_checks import Law, rotates, stays
from opkit.testing.checker.trial import Mismatch, Trial

CAUSE = "wrong at large sizes"
_SECONDS = 1.0  # that a call is expected to take, at most; its work may grow with any power
_ALWAYS = 1024  # up to this length, time is not asked about
_MOST_RESULTS = 1000  # an operator such as unbind has one for each index
_POOL = 4099  # different values in an elementwise call, as more would only find its poles

Resize = Callable[[int], Case | None]
Laws = dict[int, list[Law]]  # by an axis's place in `Case.lengths`


class Ladder(NamedTuple):
    """Powers of two, how many lengths near each are tried, and the most elements in a tensor."""

    rungs: Sequence[int]
    tries: int
    most: int


FULL = Ladder((8, 32, 64, 256, *(4**n for n in range(5, 11))), 4, 1_400_000)
SHORT = Ladder((32, 1024, 16384), 2, 70_000)
NUMPY = Ladder((1024, 4096), 1, 70_000)


def check_sizes(trial: Trial, case: Case, ladder: Ladder) -> None:
    """`case` is a call that reaches the kernel under test."""
    case = _thinned(trial, case)
    if trial.is_elementwise and _reaches(trial, case, flat := variants.shaped(trial, case, (3,))):
        _climb_each_axis(trial, flat, ladder)
        if ladder is not FULL:
            return
        ladder = SHORT
    laws = _climb_each_axis(trial, case, ladder)
    # Only a baseline tells whether axes of equal length have to stay equal.
    for shape, axis in _tied_axes(case) if trial.baseline else ():
        _climb(trial, case, partial(_untied, trial, case, shape, axis), SHORT, {})
    if len(case.lengths()) > 1 and ladder is not NUMPY:
        rungs = (16, 32, 64, 128, 256) if ladder is FULL else (32,)
        _climb(trial, case, partial(all_axes, trial, case), ladder._replace(rungs=rungs), laws)


def _climb_each_axis(trial: Trial, case: Case, ladder: Ladder) -> Laws:
    laws = {}
    for place, length in enumerate(case.lengths()):
        resize = partial(_along, trial, case, ladder, length)
        laws[place] = _laws(trial, case, resize) if trial.is_native(case) else []
        _climb(trial, case, resize, ladder, {place: laws[place]})
    return laws


def _reaches(trial: Trial, start: Case, case: Case) -> bool:
    """Whether the call is accepted, and not left to a plainer kernel than `start` gets."""
    if not (trial.is_valid(case) and trial.accepts(case)):
        return False
    return trial.is_native(case) or not trial.is_native(start)


def _thinned(trial: Trial, case: Case) -> Case:
    """A large example would leave one axis no room to grow."""
    for length in case.lengths():
        for short in (n for n in (3, 5, 6, 7, 8, 16, 32) if n not in case.lengths()):
            if length <= max(short, 8):
                break
            if _reaches(trial, case, thinner := variants.resized(trial, case, length, short)):
                case = thinner
                break
    return case


def _along(trial: Trial, case: Case, ladder: Ladder, old: int, new: int) -> Case | None:
    if new != old and new in case.lengths():
        return None
    if variants.size_with(case, {old: new}) > max(ladder.most, case.size * 64):
        return None
    if trial.is_elementwise and new > _POOL:
        pool = variants.resized(trial, case, old, _POOL)
        return pool.on_all(lambda a: np.resize(a, [new if n == _POOL else n for n in a.shape]))
    return variants.resized(trial, case, old, new)


def _tied_axes(case: Case) -> list[tuple[tuple[int, ...], int]]:
    shapes = list(dict.fromkeys(array.shape for _, array in case.arrays()))
    return [(s, axis) for s in shapes for axis, n in enumerate(s) if s.count(n) > 1]


def _untied(trial: Trial, case: Case, shape: tuple[int, ...], axis: int, new: int) -> Case | None:
    longer = (*shape[:axis], new, *shape[axis + 1 :])
    if math.prod(longer) > SHORT.most:
        return None
    return case.changed(
        lambda name, a: variants.reshaped(trial, name, a, longer) if a.shape == shape else a
    )


def all_axes(trial: Trial, case: Case, least: int) -> Case | None:
    """Lengths from `least` up that differ, yet are multiples of what it is, as far as 16."""
    step = math.gcd(least, 16) if least % 2 == 0 else 2
    lengths = {old: least + step * place for place, old in enumerate(case.lengths())}
    while len(lengths) > 1 and variants.size_with(case, lengths) > 2 * SHORT.most:
        lengths.popitem()  # the outermost axes are left short
    is_small = variants.size_with(case, lengths) <= 2 * SHORT.most
    return variants.with_lengths(trial, case, lengths) if is_small else None


def _climb(trial: Trial, start: Case, resize: Resize, ladder: Ladder, laws: Laws) -> None:
    before = math.inf
    for rung in ladder.rungs:
        reached = None
        for length, case in _tries(trial, start, resize, rung, ladder):
            _check(trial, case, length, laws if len(case.lengths()) == len(start.lengths()) else {})
            reached = case
        if reached is None:
            continue
        if rung >= _ALWAYS:
            trial.checked["long axes"] = None
        results = trial.run(reached).arrays
        if rung == ladder.rungs[-1]:
            return
        if len(results) > _MOST_RESULTS or sum(array.size for array in results) > FULL.most:
            _note_stop(trial, reached, "the results would grow too large")
            return
        if rung >= _ALWAYS or reached.size > 4 * _ALWAYS:
            seconds = _seconds(trial, reached, Trial.run)
            growth, before = min(max(4, seconds / before), 16), seconds
            # The first run may have waited for a compiler.
            if seconds * growth > _SECONDS < _seconds(trial, reached, Trial.rerun) * growth:
                _note_stop(trial, reached, "a larger call would take over a second")
                return


def _note_stop(trial: Trial, largest: Case, why: str) -> None:
    """Tell the report how far an axis grew, since it stopped before the usual length."""
    topic = f"larger sizes in the {trial.kind} kernel"
    trial.unchecked.setdefault(topic, f"an axis stopped growing at {_shapes(largest)}: {why}")


def _tries(
    trial: Trial, start: Case, resize: Resize, rung: int, ladder: Ladder
) -> Iterator[tuple[int, Case]]:
    """Lengths with and without a tail, or else those that suit a kernel for certain multiples."""
    usual = [rung + 7, rung + rung // 4, *([rung, rung + 4] if rung <= _ALWAYS else [])]
    others = [rung, *(-(-rung // n) * n for n in start.lengths() if n)]
    refused = None
    for lengths in (usual[: ladder.tries], others):
        found = False
        for length in dict.fromkeys(lengths):
            if (case := resize(length)) is None or not trial.is_valid(case):
                continue
            if _reaches(trial, start, case):
                found = True
                yield length, case
            elif error := trial.run(case).error:
                hold(trial, [case], check_agreement)
                refused = refused or (case, error)
        if found:
            return
    if refused and trial.is_native(start):
        why = running.described(refused[1])
        trial.unchecked.setdefault("some large shapes", f"at {_shapes(refused[0])}, {why}")


def _shapes(case: Case) -> str:
    return " and ".join(dict.fromkeys(str(array.shape) for _, array in case.arrays()))


def _seconds(trial: Trial, case: Case, run: Callable[[Trial, Case], Outcome]) -> float:
    """That the kernel and its oracle take."""
    if trial.baseline:
        return run(trial, case).seconds + run(trial.baseline, case).seconds
    return run(trial, case).seconds + (trial.reference.seconds if trial.reference else 0)


def _check(trial: Trial, case: Case, length: int, laws: Laws) -> None:
    is_telling = not trial.is_elementwise and _ALWAYS <= length < 2**17 and length % 2
    for each in (case, _with_a_peak(trial, case)) if is_telling else (case,):
        hold(trial, [each], check_agreement, check_memory)
        if not (trial.baseline or trial.reference) or trial.is_random:
            hold(trial, [each], check_written)
        for place, held in laws.items() if trial.accepts(each) else ():
            for law in held if each.lengths()[place] > 16 else ():
                _check_law(trial, each, each.lengths()[place], law)


def _with_a_peak(trial: Trial, case: Case) -> Case:
    """Terms of one sign, and extremes that stand out late: a long mean or maximum shows no loss."""

    def change(name: str, array: Array) -> Array:
        if name not in trial.data or not is_float(array) or array.size < _ALWAYS:
            return array
        array = np.abs(array)
        low, high = trial.rng.integers(array.size * 7 // 8, array.size, 2)
        array.flat[low], array.flat[high] = array.min() / 2, array.max() * 1.25
        return array

    return case.changed(change)


def _laws(trial: Trial, start: Case, resize: Resize) -> list[Law]:
    """Those that hold along this axis at two lengths that fit into any warp or tile."""
    has_oracle = trial.baseline and trial.baseline.accepts(start)
    if has_oracle or (trial.reference and trial.reference(start)) or trial.is_random:
        return []
    options = [v for value in start.args.values() for v in np.ravel([value] * _is_count(value))]
    if any(abs(option) > 8 for option in options):
        return []  # it may be the width of a window or a band, which a short axis does not show
    if not (trial.is_elementwise or all(is_float(array) for _, array in start.arrays())):
        return []  # among a few integers, a law may hold by chance
    made = ((n, resize(n)) for n in (11, 13, 12, 16, 8))
    small = [(n, case) for n, case in made if case and _reaches(trial, start, case)][:2]

    def holds(law: Law, cases: list[tuple[int, Case]]) -> bool:
        verdicts = (law(trial, case, n) for n, case in cases)
        return len(cases) == 2 and all(verdict and verdict[0] is None for verdict in verdicts)

    # Large values show an operator that joins the slices only past a limit, as clipping does.
    scaled = [(n, case.on_floats(np.multiply, 16)) for n, case in small]
    if holds(_separates, small) and holds(_separates, scaled):
        return [_separates, rotates]
    if holds(rotates, small):
        return [_rotates_or_has_blocks]
    shapes = {array.shape for _, case in small for array in trial.run(case).arrays[:1]}
    return [partial(_stays_in, shapes.pop())] if len(shapes) == 1 and holds(stays, small) else []


def _is_count(value: object) -> bool:
    return type(value) is int or (type(value) is list and all(type(n) is int for n in value))


def _check_law(trial: Trial, case: Case, length: int, law: Law) -> None:
    verdict = law(trial, case, length)
    if verdict and verdict[0] and not trial.varies(case):
        advice = (
            f"That holds for short axes, but not at a length of {length}. Look at what each block "
            "or thread does after the first.\nIf that is meant, pass a reference that says so."
        )
        raise trial.differs(CAUSE, verdict[1], trial.run(case), verdict[0], advice)


def _taken(array: Array, length: int, places: Array) -> Array:
    for axis in (axis for axis, n in enumerate(array.shape) if n == length):
        array = array.take(places, axis)
    return array


def _separates(trial: Trial, case: Case, length: int) -> tuple[Mismatch | None, str] | None:
    """Along a batch axis, a few slices give the same results when they are passed alone."""
    outcome = trial.run(case)
    if not outcome.results or outcome.arrays[0].shape.count(length) != 1:
        return None
    expected, axis = outcome.arrays[0].copy(), outcome.arrays[0].shape.index(length)
    spread = np.unique(np.linspace(0, length - 1, 16).astype(int))
    for places in (spread[::2], spread[1::2]):
        few = variants.with_sizes(case.on_all(_taken, length, places), {length: len(places)})
        alone = trial.run(few)
        if alone.error or alone.arrays[0].shape != _taken(expected, length, places).shape:
            return None
        np.moveaxis(expected, axis, 0)[places] = np.moveaxis(alone.arrays[0], axis, 0)
    return trial.mismatch(outcome, [expected]), "as with the same values in a smaller call"


def _rotates_or_has_blocks(
    trial: Trial, case: Case, length: int
) -> tuple[Mismatch | None, str] | None:
    """An operator may work block by block on purpose. Then the two ends do not see each other."""

    def follows(result: int, source: int) -> bool:
        factors = np.where(np.arange(length) == source, 1.25, 1)

        def moved(array: Array) -> Array:
            shape = [length if n == length else 1 for n in array.shape]
            if shape.count(length) != 1:
                return array
            return np.asarray(array * factors.reshape(shape)).astype(array.dtype)

        both = (trial.run(each).arrays for each in (case, case.on_all(moved)))
        return len({_taken(a[0], length, np.array([result])).tobytes() for a in both if a}) > 1

    verdict, last = rotates(trial, case, length), length - 1
    if (
        verdict
        and verdict[0]
        and follows(last, last)
        and not (follows(0, last) or follows(last, 0))
    ):
        return None
    return verdict


def _stays_in(
    shape: tuple[int, ...], trial: Trial, case: Case, length: int
) -> tuple[Mismatch | None, str] | None:
    """A result that grows with the input, as one sum for each block does, need not stay."""
    return stays(trial, case, length) if trial.run(case).arrays[0].shape == shape else None
