"""The checks of an operator's further kernels, against the one that has passed all the stages.

Such a kernel often takes only some calls, and leaves the rest to a plainer one. So for each dtype
a call is looked for that is seen to reach it, and the other calls are made from that.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from opkit.core import dtypes
from opkit.core.dtypes import DType
from opkit.testing.checker import generating, running, size_checks, stages, variants
from opkit.testing.checker.agreement_checks import check_agreement, check_range
from opkit.testing.checker.cases import Case
from opkit.testing.checker.coverage import Kernel
from opkit.testing.checker.memory_checks import check_memory
from opkit.testing.checker.shrinking import hold
from opkit.testing.checker.trial import Trial

_MOST_SOUGHT = 2**18  # elements, in the search for a call that a kernel takes


def compare(trial: Trial, case: Case, briefly: bool) -> None:
    """`briefly` is for an overload whose kernels have been checked: only its `out` is new."""
    is_users = not trial.watcher.is_built_in
    firsts: list[Case] = []  # for each kernel, the first call that reached it
    missed: dict[str, list[str]] = {}  # dtypes, by the reason
    for dtype in _dtypes(trial, case):
        typed = [
            each if dtype is None else variants.retyped(trial, each, dtype)
            for each in (*firsts, case)
        ]
        starts = 0
        for start in _starts(trial, typed):
            starts += 1
            if briefly:
                _hold(trial, _laid_out(trial, start))
                return
            is_new = trial.run(start).kernels - {k for c in firsts for k in trial.run(c).kernels}
            _check_values(trial, start)
            if is_new:
                firsts.append(start)
                _check_forms(trial, start)
            ladder = size_checks.FULL if is_new and is_users else size_checks.SHORT
            size_checks.check_sizes(trial, start, ladder)
        if trial.baseline and not starts and trial.baseline.accepts(typed[0]):
            error = trial.run(typed[0]).error
            missed.setdefault(running.refusal(error) if error else "declined", []).append(
                str(dtype)
            )
    for why, names in missed.items() if firsts else ():
        trial.unchecked[f"the {trial.kind} kernel in {', '.join(names)}"] = why
    if is_users:  # opkit's own formulas are the same on every device
        stages.gradients(trial, firsts[0] if firsts and firsts[0].size < 256 else case)


def _hold(trial: Trial, cases: Iterable[Case]) -> None:
    hold(trial, filter(trial.is_valid, cases), check_agreement, check_memory)


def _dtypes(trial: Trial, case: Case) -> Sequence[DType | None]:
    """The call's own comes first. A call with no data has none."""
    own = [array.dtype for name, array in case.arrays() if name in trial.data][:1]
    chosen = trial.options.dtypes or stages.EVERY_DTYPE
    return sorted(chosen, key=lambda dtype: dtype not in own) if own else [None]


def _starts(trial: Trial, cases: list[Case]) -> Iterator[Case]:
    """A call that reaches a kernel under test, and more while some kernel has not run at all."""
    reached: set[Kernel] = set()
    for candidate in filter(trial.is_valid, itertools.chain(cases, _relatives(trial, cases[-1]))):
        _hold(trial, [candidate])
        outcome = trial.run(candidate)
        trial.refusal = trial.refusal or outcome.error
        if new := outcome.kernels & set(trial.targets) - reached:
            reached |= new
            yield candidate
        if reached and set(trial.targets) <= trial.ran:
            return


def _relatives(trial: Trial, case: Case) -> Iterator[Case]:
    """Other ranks, options, layouts and lengths, the nearest first."""
    if not trial.is_valid(case):
        return
    shapes = [case]
    if variants.has_one_shape(trial, case):
        others = (variants.shaped(trial, case, shape) for shape in generating.SHAPES)
        shapes += filter(trial.is_valid, others)
    whole = filter(None, (size_checks.all_axes(trial, each, 16) for each in shapes))
    for each in itertools.chain(shapes, whole):
        yield each
        yield from variants.other_arguments(trial, each)
        for layout in ("channels-last", "transposed"):  # for which a kernel may be written
            yield each.laid_out(dict.fromkeys(trial.data, layout))
    if trial.ran.issuperset(trial.targets) and trial.targets:
        return
    for new, each in itertools.product((64, 256, 4096, 65536), shapes):
        for grown in dict.fromkeys([*((old,) for old in each.lengths()), tuple(each.lengths())]):
            if variants.size_with(each, longer := dict.fromkeys(grown, new)) <= _MOST_SOUGHT:
                yield variants.with_lengths(trial, each, longer)


def _check_values(trial: Trial, start: Case) -> None:
    if any(array.dtype in dtypes.FLOATS for _, array in start.arrays()):
        _hold(trial, [*variants.special_values(trial, start), *variants.with_nan(trial, start)])
        if trial.baseline and not trial.is_random:
            hold(trial, filter(trial.is_valid, variants.large_values(trial, start)), check_range)


def _check_forms(trial: Trial, start: Case) -> None:
    """Options, layouts and shapes. They rarely depend on the dtype, and each dtype is a compile."""
    for case in (start, *_past_a_block(trial, start)):
        _hold(trial, variants.other_arguments(trial, case))
        _hold(trial, variants.broadcasts(trial, case))
    _hold(trial, _laid_out(trial, start))
    _hold(trial, variants.emptied(trial, start))
    _hold(trial, variants.other_shapes(trial, start))
    # An example states its rank, unless a baseline tells which others are valid.
    if variants.has_one_shape(trial, start) and (trial.baseline or not trial.from_example):
        shapes = ((), (263,), (37, 263), (3, 37, 67), (2, 3, 37, 35))
        _hold(trial, map(partial(variants.shaped, trial, start), shapes))
    _hold(trial, itertools.islice(variants.mixed_dtypes(trial, start), 2))


def _past_a_block(trial: Trial, start: Case) -> Iterator[Case]:
    for old in start.lengths():
        for new in (263, 320):
            if variants.size_with(start, {old: new}) <= size_checks.SHORT.most:
                case = variants.resized(trial, start, old, new)
                if trial.is_valid(case) and trial.is_native(case):
                    yield case
                    break


def _laid_out(trial: Trial, start: Case) -> Iterator[Case]:
    """At a size with several tiles too, and with whole vectors that start at any address."""
    if "storage_offset" in trial.subject.types:
        return
    yield from variants.layouts(trial, start)
    if tiled := size_checks.all_axes(trial, start, 35):
        yield from itertools.islice(variants.layouts(trial, tiled), 4)
    if whole := size_checks.all_axes(trial, start, 16):
        yield whole.laid_out(dict.fromkeys([*dict(whole.arrays())], "unaligned"))
