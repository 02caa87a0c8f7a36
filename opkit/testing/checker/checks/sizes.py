"""Checks that a kernel is still right past one vector, one thread's share, one block and one grid.

`check_sizes` sweeps each axis in turn through growing lengths, and then all axes at once. Results
are compared with the baseline or the reference, or else tested by metamorphic relations.

`check_tail` looks at the elements after the last full vector. Lengths of 256 and 512 leave no tail
at any usual vector width, so what holds there must hold at 263 too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.testing.checker import execute, generate
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.checks.extremes import check_spikes
from opkit.testing.checker.checks.memory import TAIL, TAIL_ADVICE, check_memory, check_written
from opkit.testing.checker.checks.metamorphic import (
    Relation,
    Resize,
    Verdict,
    check_relation,
    equivariant,
    find_relations,
    invariant,
    is_ill_conditioned,
)
from opkit.testing.checker.checks.values import check_agreement, expected_by_reference
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Finding, Harness
from opkit.testing.checker.shrink import run_checks

_SECONDS = 1.0  # the longest that the next call may be expected to take
_ALWAYS = 1024  # lengths up to this one are tried however long they take
_LONGEST_SPIKED = 8192
_MOST_RESULTS = 1000  # an operator such as unbind has one for each index
_POOL = 4099  # distinct values in an elementwise call; more would only hit a function's poles
_PAST_A_VECTOR = (
    9,
    17,
    33,
    65,
    129,
)  # one more than a vector: the smallest failure tells the width


Relations = dict[int, list[Relation]]  # by an axis's place in `Case.lengths`


class Sweep(NamedTuple):
    """`tries` lengths near each of `steps` are tried, in tensors of up to `most` elements."""

    steps: Sequence[int]
    tries: int
    most: int


FULL = Sweep((8, 32, 64, 256, *(4**n for n in range(5, 11))), 4, 1_400_000)
SHORT = Sweep((32, 1024, 16384), 2, 70_000)
NUMPY = Sweep((1024, 4096), 1, 70_000)
_ONE_LONG = Sweep((4096,), 1, 70_000)
_HALVES = dtypes.float16, dtypes.bfloat16


def check_sizes(harness: Harness, case: Case, sweep: Sweep) -> None:
    """`case` is a call that reaches the kernel under test."""
    case = _thinned(harness, case)
    if harness.is_elementwise and harness.reaches(
        case, flat := generate.shaped(harness, case, (3,))
    ):
        _sweep_each_axis(harness, flat, sweep)
        if sweep is not FULL:
            return
        sweep = SHORT
    relations = _sweep_each_axis(harness, case, sweep)
    # Only a baseline tells whether axes of equal length have to stay equal.
    for shape, axis in _tied_axes(case) if harness.baseline else ():
        _sweep(harness, case, partial(_untied, harness, case, shape, axis), SHORT, {})
    if len(case.lengths()) > 1 and sweep is not NUMPY:
        steps = (16, 32, 64, 128, 256) if sweep is FULL else (32,)
        _sweep(
            harness, case, partial(all_axes, harness, case), sweep._replace(steps=steps), relations
        )


def check_long_16_bit_sums(harness: Harness, case: Case) -> None:
    """A sum that is kept in 16 bits stops growing, which only a long axis shows."""
    wanted = harness.options.dtypes or _HALVES
    for dtype in (each for each in _HALVES if each in wanted and each not in case.dtypes()):
        typed = _thinned(harness, case).on_floats(dtypes.cast, dtype)
        inputs = [array for name, array in typed.arrays() if name not in harness.info.outs]
        if len(inputs) == 1 and is_float(inputs[0]) and harness.accepts(typed):
            _sweep_each_axis(harness, typed, _ONE_LONG)


def _sweep_each_axis(harness: Harness, case: Case, sweep: Sweep) -> Relations:
    relations = {}
    for place, length in enumerate(case.lengths()):
        resize = partial(_along, harness, case, sweep, length)
        relations[place] = find_relations(harness, case, resize) if harness.is_native(case) else []
        _sweep(harness, case, resize, sweep, {place: relations[place]})
    return relations


def _thinned(harness: Harness, case: Case) -> Case:
    """The call with short axes, since a large example would leave none of them room to grow."""
    for length in case.lengths():
        for short in (n for n in (3, 5, 6, 7, 8, 16, 32) if n not in case.lengths()):
            if length <= max(short, 8):
                break
            if harness.reaches(case, thinner := generate.resized(harness, case, length, short)):
                case = thinner
                break
    return case


def _along(harness: Harness, case: Case, sweep: Sweep, old: int, new: int) -> Case | None:
    if new != old and new in case.lengths():
        return None
    if generate.size_with(case, {old: new}) > max(sweep.most, case.size * 64):
        return None
    if harness.is_elementwise and new > _POOL:
        pool = generate.resized(harness, case, old, _POOL)
        return pool.on_all(lambda a: np.resize(a, [new if n == _POOL else n for n in a.shape]))
    return generate.resized(harness, case, old, new)


def _tied_axes(case: Case) -> list[tuple[tuple[int, ...], int]]:
    shapes = list(dict.fromkeys(array.shape for _, array in case.arrays()))
    return [(s, axis) for s in shapes for axis, n in enumerate(s) if s.count(n) > 1]


def _untied(
    harness: Harness, case: Case, shape: tuple[int, ...], axis: int, new: int
) -> Case | None:
    longer = (*shape[:axis], new, *shape[axis + 1 :])
    if math.prod(longer) > SHORT.most:
        return None
    return case.changed(
        lambda name, a: generate.reshaped(harness, name, a, longer) if a.shape == shape else a
    )


def all_axes(harness: Harness, case: Case, least: int) -> Case | None:
    """Give each axis a different length from `least` up, with its alignment (16 at most)."""
    step = math.gcd(least, 16) if least % 2 == 0 else 2
    lengths = {old: least + step * place for place, old in enumerate(case.lengths())}
    while len(lengths) > 1 and generate.size_with(case, lengths) > 2 * SHORT.most:
        lengths.popitem()  # the outermost axes are left short
    is_small = generate.size_with(case, lengths) <= 2 * SHORT.most
    return generate.with_lengths(harness, case, lengths) if is_small else None


def _sweep(
    harness: Harness, start: Case, resize: Resize, sweep: Sweep, relations: Relations
) -> None:
    if sweep.steps[0] >= _ALWAYS and _would_outgrow(harness, resize, sweep.steps[0]):
        _note_stop(harness, start, "the results would grow too large")
        return
    before, largest = math.inf, start
    for step in sweep.steps:
        # A PyTorch operator's sweep takes long steps, over which a square grows 256 times.
        may_jump = harness.info.is_pytorch and step >= _ALWAYS
        if may_jump and _would_outgrow(harness, resize, step) and resize(step):
            _note_stop(harness, largest, "the results would grow too large")
            return
        reached = None
        for length, case in _cases_near(harness, start, resize, step, sweep):
            _check(
                harness,
                case,
                length,
                relations if len(case.lengths()) == len(start.lengths()) else {},
            )
            reached = case
        if reached is None:
            continue
        largest = reached
        if step >= _ALWAYS:
            harness.checked["long axes"] = None
        results = harness.run(reached).arrays
        if step == sweep.steps[-1]:
            return
        if len(results) > _MOST_RESULTS or sum(array.size for array in results) > FULL.most:
            _note_stop(harness, reached, "the results would grow too large")
            return
        if step >= _ALWAYS or reached.size > 4 * _ALWAYS:
            seconds = _seconds(harness, reached, Harness.run)
            growth, before = min(max(4, seconds / before), 16), seconds
            # The first run may have waited for a compiler.
            if seconds * growth > _SECONDS < _seconds(harness, reached, Harness.rerun) * growth:
                _note_stop(harness, reached, "a larger call would take over a second")
                return


def _would_outgrow(harness: Harness, resize: Resize, length: int) -> bool:
    """Whether two short calls foretell far too large a result at `length`, as with `kron`."""
    cases = [case for case in map(resize, (12, 24)) if case and harness.is_valid(case)]
    sizes = [sum(array.size for array in harness.run(case).arrays) for case in cases]
    if len(sizes) < 2 or not all(sizes):
        return False
    return bool(sizes[1] * (length / 24) ** math.log2(sizes[1] / sizes[0]) > 2 * FULL.most)


def _note_stop(harness: Harness, largest: Case, why: str) -> None:
    """Tell the report how far an axis grew, since it stopped before the usual length."""
    topic = f"larger sizes in the {harness.kind} kernel"
    harness.unchecked.setdefault(topic, f"an axis stopped growing at {_shapes(largest)}: {why}")


def _cases_near(
    harness: Harness, start: Case, resize: Resize, step: int, sweep: Sweep
) -> Iterator[tuple[int, Case]]:
    """Lengths with and without a tail, or else those that suit a kernel for certain multiples."""
    usual = [step + 7, step + step // 4, *([step, step + 4] if step <= _ALWAYS else [])]
    others = [step, *(-(-step // n) * n for n in start.lengths() if n)]
    refused = None
    for lengths in (usual[: sweep.tries], others):
        found = False
        for length in dict.fromkeys(lengths):
            if (case := resize(length)) is None or not harness.is_valid(case):
                continue
            if harness.reaches(start, case):
                found = True
                yield length, case
            elif error := harness.run(case).error:
                run_checks(harness, [case], check_agreement)
                refused = refused or (case, error)
        if found:
            return
    if refused and harness.is_native(start):
        why = execute.described(refused[1])
        harness.unchecked.setdefault("some large shapes", f"at {_shapes(refused[0])}, {why}")


def _shapes(case: Case) -> str:
    return " and ".join(dict.fromkeys(str(array.shape) for _, array in case.arrays()))


def _seconds(harness: Harness, case: Case, run: Callable[[Harness, Case], Outcome]) -> float:
    """How long the kernel and its oracle take together."""
    if harness.baseline:
        return run(harness, case).seconds + run(harness.baseline, case).seconds
    return run(harness, case).seconds + (harness.reference.seconds if harness.reference else 0)


def _check(harness: Harness, case: Case, length: int, relations: Relations) -> None:
    wants_peak = not harness.is_elementwise and _ALWAYS <= length < 2**17 and length % 2
    for each in (case, _with_a_peak(harness, case)) if wants_peak else (case,):
        run_checks(harness, [each], check_agreement, check_memory)
        if not (harness.baseline or harness.reference) or harness.is_random:
            run_checks(harness, [each], check_written)
        for place, held in relations.items() if harness.accepts(each) else ():
            for relation in held if each.lengths()[place] > 16 else ():
                check_relation(harness, each, each.lengths()[place], relation)
    if wants_peak and length < _LONGEST_SPIKED:
        check_spikes(harness, case, length)


def _with_a_peak(harness: Harness, case: Case) -> Case:
    """Positive values with late extremes, so that a long sum or maximum shows lost elements."""

    def change(name: str, array: Array) -> Array:
        if name not in harness.data or not is_float(array) or array.size < _ALWAYS:
            return array
        array = np.abs(array)
        low, high = harness.rng.integers(array.size * 7 // 8, array.size, 2)
        array.flat[low], array.flat[high] = array.min() / 2, array.max() * 1.25
        return array

    return case.changed(change)


def growable_axes(harness: Harness, case: Case) -> Iterator[tuple[Case, int, int]]:
    """For each axis: the call with its other axes short, its length, and one with no tail."""
    if harness.is_elementwise:
        case = generate.shaped(harness, case, (2,))
    for length in case.lengths()[:3]:
        thin = case
        for other in set(case.lengths()) - {length, 1}:
            thinner = generate.resized(harness, thin, other, 1)
            thin = thinner if harness.accepts(thinner) else thin
        for whole in (256, 32) if length > 1 else ():
            if generate.size_with(thin, {length: 2 * whole}) <= generate.MOST_ELEMENTS:
                yield thin, length, whole
                break


def check_tail(harness: Harness, thin: Case, length: int, whole: int) -> None:
    def at(new: int) -> Case:
        return generate.resized(harness, thin, length, new)

    even, ragged = {n: at(n) for n in (whole, 2 * whole)}, at(whole + 7)
    if not harness.accepts(even[whole]) or harness.varies(even[whole]):
        return
    if not _is_written(harness, even[whole]):
        return  # that has another cause, which a later check names

    def search(check: Callable[[Case, int], None]) -> None:
        try:
            check(ragged, whole + 7)
        except Finding as finding:
            for short in (n for n in _PAST_A_VECTOR if n < whole + 7):
                try:
                    check(at(short), short)
                except Finding as smaller:
                    if smaller.cause == finding.cause:
                        raise smaller from None
            raise

    if harness.accepts(ragged):
        search(lambda case, _: check_written(harness, case))
        harness.checked["tails"] = None
    for relation in (_matches_reference, equivariant, invariant) if harness.accepts(ragged) else ():

        def check(case: Case, n: int, relation: Relation = relation) -> None:
            verdict = relation(harness, case, n) if harness.accepts(case) else None
            if verdict and verdict[0] and not is_ill_conditioned(harness, case, verdict[0]):
                advice = f"At a length of {whole} all is well, but not at {n}. {TAIL_ADVICE}"
                raise harness.differs(TAIL, verdict[1], harness.run(case), verdict[0], advice)

        verdicts = (
            relation(harness, c, n) if harness.accepts(c) else None for n, c in even.items()
        )
        if all(verdict and verdict[0] is None for verdict in verdicts):
            search(check)
            break


def _is_written(harness: Harness, case: Case) -> bool:
    try:
        check_memory(harness, case)
        check_written(harness, case)
    except Finding:
        return False
    return True


def _matches_reference(harness: Harness, case: Case, length: int) -> Verdict:
    expected = expected_by_reference(harness, case)
    why = "as the reference has it"
    return None if expected is None else (harness.mismatch(harness.run(case), expected), why)
