"""Which checks run on which variants of a call.

`STAGES` is the suite for the baseline kernel. They are ordered so that the first failure names the
cause: a kernel that skips its tail would fail most later stages too.

`compare` is the suite for optimized and CUDA kernels. Such a kernel often declines some calls. So
for each dtype, it first searches for a call that reaches the kernel, and makes variants of that.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import DType
from opkit.testing.checker import execute, generate
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.checks import sizes
from opkit.testing.checker.checks.extremes import check_masked, check_scaled, check_shifted
from opkit.testing.checker.checks.gradients import (
    check_finite_gradient,
    check_gradient,
    has_same_gradients,
)
from opkit.testing.checker.checks.memory import (
    PAST_OUT,
    TAIL,
    UNWRITTEN,
    check_memory,
    check_results_last,
    check_written,
)
from opkit.testing.checker.checks.metadata import check_meta, check_promotion
from opkit.testing.checker.checks.sizes import check_tail, growable_axes
from opkit.testing.checker.checks.values import (
    check_agreement,
    check_crash,
    check_layout,
    check_nan,
    check_overflow,
    check_overloads,
    check_range,
    check_reference,
)
from opkit.testing.checker.coverage import KernelInfo
from opkit.testing.checker.harness import Finding, Harness, Mismatch
from opkit.testing.checker.shrink import run_checks

EVERY_DTYPE = tuple(dict.fromkeys((dtypes.float32, dtypes.int64, dtypes.int32, *dtypes.REAL[::-1])))
BASIC = (check_memory, check_written, check_reference, check_overloads, check_meta)
RANK_0_SHAPE = "wrong shape on rank 0"
_MOST_SOUGHT = 2**18  # elements, in the search for a call that a kernel takes


def _note(harness: Harness, topic: str, case: Case) -> None:
    if error := harness.run(case).error:
        harness.unchecked[topic] = execute.refusal(error)
    else:
        harness.checked[topic] = None


def tails(harness: Harness, case: Case) -> None:
    for thin, length, whole in growable_axes(harness, case):
        ragged = generate.resized(harness, thin, length, whole + 7)
        run_checks(harness, [ragged], check_memory)
        if written := harness.info.written:  # a last vector may run on only if the storage does
            run_checks(harness, [ragged.laid_out(dict.fromkeys(written, "padded"))], check_memory)
        check_tail(harness, thin, length, whole)


def ordinary(harness: Harness, case: Case) -> None:
    run_checks(harness, [case], *BASIC, check_results_last)
    run_checks(
        harness, generate.other_arguments(harness, case), check_memory, check_reference, check_meta
    )
    harness.checked["writes and aliases"] = None


def layouts(harness: Harness, case: Case) -> None:
    if "storage_offset" in harness.info.types:
        harness.unchecked["strides"] = "the operator addresses the storage itself"
        return
    for laid_out in generate.layouts(harness, case):
        try:
            run_checks(harness, [laid_out], check_layout)
        except Finding as finding:
            shifted = harness.run(case.laid_out(dict.fromkeys(laid_out.layouts, "offset")))
            is_wrong = shifted.error or harness.mismatch(shifted, harness.run(case).arrays)
            if finding.cause == "strides ignored" and is_wrong:
                finding.detail += "\nThe storage offset is ignored too."
            raise


def empty(harness: Harness, case: Case) -> None:
    for emptied in generate.emptied(harness, case):
        run_checks(harness, [emptied], _check_empty, _check_shape, *BASIC)
        _note(harness, "empty tensors", emptied)
    if harness.is_elementwise:
        run_checks(
            harness, [generate.shaped(harness, case, (0,))], _check_empty, _check_shape, *BASIC
        )


def _check_empty(harness: Harness, case: Case) -> None:
    if 0 in case.lengths():
        neighbour = generate.resized(harness, case, 0, 1)
        has_answer = _needs_no_maximum(harness, case, neighbour)
        check_crash(harness, case, neighbour, "crash on empty input", has_answer)


def _needs_no_maximum(harness: Harness, case: Case, neighbour: Case) -> bool:
    """Whether it fails on the maximum of no elements, though its results would be empty too."""
    error = harness.run(case).error
    if not (isinstance(error, execute.JudgedError) and error.reduces_nothing):
        return False
    one, two = harness.run(neighbour), harness.run(generate.resized(harness, case, 0, 2))
    pairs = list(zip(one.arrays, two.arrays, strict=False))
    return bool(pairs) and all(a.shape != b.shape for a, b in pairs)


def rank_0(harness: Harness, case: Case) -> None:
    if generate.has_one_shape(harness, case):
        single = generate.shaped(harness, case, ())
        inputs = [name for name, _ in case.arrays() if name not in harness.info.outs]
        # Several tensors that must fit together, as in a product, may need their axes.
        is_free = len(inputs) == 1 or harness.accepts(generate.shaped(harness, case, (2, 3)))
        if is_free or harness.reference:
            neighbour = generate.shaped(harness, case, (1,))
            check_crash(harness, single, neighbour, "crash on rank 0")
        run_checks(harness, [single], _check_shape, *BASIC)
        _note(harness, "rank 0", single)


def _check_shape(harness: Harness, case: Case) -> None:
    """An elementwise result has its inputs' shape. np.ascontiguousarray, for one, adds an axis."""
    outcome, shapes = harness.run(case), {array.shape for _, array in case.arrays()}
    if harness.is_elementwise and outcome.results and len(shapes) == 1:
        (shape,), found = shapes, outcome.arrays[0]
        if found.shape != shape:
            text = f"has shape {found.shape}, not {shape}"
            mismatch = Mismatch(outcome.results[0], np.resize(found, shape), None, text)
            cause = "wrong shape on empty input" if shape else RANK_0_SHAPE
            harness.fail(harness.differs(cause, "like its input", outcome, mismatch))


def other_shapes(harness: Harness, case: Case) -> None:
    run_checks(harness, generate.other_shapes(harness, case), *BASIC)
    for broadcast in generate.broadcasts(harness, case):
        run_checks(harness, [broadcast], *BASIC)
        _note(harness, "broadcasting", broadcast)


def _floating(harness: Harness, case: Case, *choices: np.dtype) -> Case | None:
    """The call in the first of these dtypes that is wanted and taken. Floats keep their values."""
    for dtype in (each for each in choices if each in (harness.options.dtypes or choices)):
        other = generate.retyped(harness, case, dtype)
        if any(is_float(array) for _, array in case.arrays()):
            other = case.on_floats(dtypes.cast, dtype)
        if harness.data and harness.is_valid(other) and harness.accepts(other):
            return other
    return None


def assumed_dtype(harness: Harness, case: Case) -> None:
    """A raw pointer has no dtype. A kernel that assumes one writes too few bytes or too many."""
    for dtype in (harness.options.dtypes or EVERY_DTYPE) if harness.data else ():
        try:
            other = generate.retyped(harness, case, dtype)
            run_checks(harness, [other], check_memory, check_written)
        except Finding as finding:
            if finding.cause in (TAIL, UNWRITTEN, PAST_OUT):
                finding.cause, seen = "dtype ignored", finding.detail.splitlines()[0]
                finding.detail = (
                    f"{seen}\nThat is with {dtype}, not with the example's dtype. To leave a dtype "
                    f"out, refuse it with {harness.info.refuses_with}, or pass dtypes=."
                )
            raise


def special_values(harness: Harness, case: Case) -> None:
    if (floats := _floating(harness, case, dtypes.float32, *dtypes.FLOATS[::-1])) is None:
        return
    run_checks(
        harness, generate.with_nan(harness, floats), check_memory, check_reference, check_nan
    )
    for special in generate.special_values(harness, floats):
        run_checks(
            harness, [special], check_memory, check_reference, check_overloads, _check_special
        )
    if harness.reference:
        run_checks(harness, generate.large_values(harness, floats), check_overflow)
    run_checks(harness, [floats], check_masked, check_shifted)
    if harness.is_elementwise:
        harness.checked["infinities"] = None


def _check_special(harness: Harness, case: Case) -> None:
    error = harness.run(case).error
    if harness.is_elementwise and error and execute.error_kind(error) == "crash":
        ones = case.on_floats(np.ones_like)
        check_crash(harness, case, ones, "crash on special values")


def gradients(harness: Harness, case: Case) -> None:
    if harness.info.outs:
        return
    finest_first = dtypes.float64, dtypes.float32, dtypes.float16, dtypes.bfloat16
    if (precise := _floating(harness, case, *finest_first)) is None:
        return
    if harness.is_random:
        harness.unchecked["gradients"] = "its results are random"
        return
    precise = _without_gradient_options(harness, precise)
    larger = precise.on_floats(np.multiply, 3)
    others = [*generate.other_arguments(harness, precise), *generate.broadcasts(harness, precise)]
    others = [*filter(harness.is_valid, others)]
    others = [other for other in others if not _same_forward(harness, precise, other)]
    valid = filter(harness.is_valid, (precise, larger, *others))
    run_checks(
        harness, (c for c in valid if harness.accepts(c) and not harness.varies(c)), check_gradient
    )
    if harness.has_own_backward and not harness.varies(precise):
        _own_backward(harness, case, precise)


def _own_backward(harness: Harness, case: Case, precise: Case) -> None:
    """A backward that was written by hand may have any fault that a forward kernel may."""
    run_checks(harness, filter(harness.is_valid, _resized(harness, precise)), check_gradient)
    layouts = ("transposed", "stepped") if "storage_offset" not in harness.info.types else ()
    others = [precise.laid_out(dict.fromkeys(harness.data, layout)) for layout in layouts]
    for dtype in (each for each in dtypes.FLOATS if each not in precise.dtypes()):
        if dtype in case.dtypes() or not harness.targets:  # compiled code costs a build for each
            others += filter(None, [_floating(harness, precise, dtype)])
    differing = (other for other in others if not has_same_gradients(harness, other, precise))
    run_checks(harness, differing, check_gradient)
    single = _floating(harness, precise, dtypes.float32) or precise
    extremes = [single.on_floats(np.zeros_like), *generate.large_values(harness, single)]
    run_checks(harness, filter(harness.is_valid, extremes), check_finite_gradient)


def _resized(harness: Harness, case: Case) -> Iterator[Case]:
    """Each axis at length 1, and past a block. Resized indices would be no permutation."""
    indices = [np.sort(a, None) for _, a in case.arrays() if a.dtype in dtypes.INTEGERS]
    if any(a.size > 1 and np.array_equal(a, np.arange(a.size)) for a in indices):
        return
    has_blocks = harness.has_native_backward or harness.info.is_pytorch
    for old, new in itertools.product(case.lengths(), (1, 1031) if has_blocks else (1,)):
        if old != new and generate.size_with(case, {old: new}) <= generate.MOST_ELEMENTS:
            yield generate.resized(harness, case, old, new)


def _same_forward(harness: Harness, case: Case, other: Case) -> bool:
    bits = [[array.tobytes() for array in harness.run(each).arrays] for each in (case, other)]
    return bits[0] == bits[1]


def _without_gradient_options(harness: Harness, case: Case) -> Case:
    """An option that leaves the result alone, as `padding_idx` does, changes only gradients."""
    for argument in harness.info.inputs:
        if argument.default_text is not None and argument.type.leaf.kind != "Tensor":
            usual = case.given(argument.name, argument.default)
            case = usual if _same_forward(harness, case, usual) else case
    return case


def other_dtypes(harness: Harness, case: Case) -> None:
    checks = (check_memory, check_reference, check_promotion, check_overloads, check_meta)
    run_checks(harness, generate.mixed_dtypes(harness, case), *checks)
    for dtype in (harness.options.dtypes or EVERY_DTYPE) if harness.data else ():
        other = generate.retyped(harness, case, dtype)
        run_checks(harness, [other], *checks, check_scaled)
        error = harness.run(other).error
        if harness.options.dtypes and error and execute.error_kind(error) == "crash":
            raise harness.raised(
                f"crash on {dtype}", "That is one of the dtypes asked for.", harness.run(other)
            )
        _note(harness, dtype.name, other)
        if dtype == dtypes.int64:  # with the default 1, `x * k` has no fraction to lose
            run_checks(
                harness, generate.other_arguments(harness, other), check_reference, check_promotion
            )


STAGES = (
    tails,
    ordinary,
    layouts,
    empty,
    rank_0,
    other_shapes,
    special_values,
    gradients,
    other_dtypes,
)


def compare(harness: Harness, case: Case, out_only: bool) -> None:
    """`out_only` is for an overload whose kernels are already checked, apart from `out`."""
    is_users = not harness.coverage.is_built_in
    firsts: list[Case] = []  # for each kernel, the first call that reached it
    missed: dict[str, list[str]] = {}  # dtypes, by the reason
    for dtype in _dtypes(harness, case):
        typed = [
            each if dtype is None else generate.retyped(harness, each, dtype)
            for each in (*firsts, case)
        ]
        starts = 0
        for start in _reaching_calls(harness, typed):
            starts += 1
            if out_only:
                _check_against_baseline(harness, _laid_out(harness, start))
                return
            is_new = harness.run(start).kernels - {
                k for c in firsts for k in harness.run(c).kernels
            }
            _check_values(harness, start)
            if is_new:
                firsts.append(start)
                _check_forms(harness, start)
            sweep = sizes.FULL if is_new and is_users else sizes.SHORT
            sizes.check_sizes(harness, start, sweep)
        if harness.baseline and not starts and harness.baseline.accepts(typed[0]):
            error = harness.run(typed[0]).error
            missed.setdefault(execute.refusal(error) if error else "declined", []).append(
                str(dtype)
            )
    for why, names in missed.items() if firsts else ():
        harness.unchecked[f"the {harness.kind} kernel in {', '.join(names)}"] = why
    if is_users:  # opkit's own formulas are the same on every device
        gradients(harness, firsts[0] if firsts and firsts[0].size < 256 else case)


def _check_against_baseline(harness: Harness, cases: Iterable[Case]) -> None:
    run_checks(harness, filter(harness.is_valid, cases), check_agreement, check_memory)


def _dtypes(harness: Harness, case: Case) -> Sequence[DType | None]:
    """The dtypes to try, the call's own first. A call with no tensor to vary gets None."""
    own = [array.dtype for name, array in case.arrays() if name in harness.data][:1]
    chosen = harness.options.dtypes or EVERY_DTYPE
    return sorted(chosen, key=lambda dtype: dtype not in own) if own else [None]


def _reaching_calls(harness: Harness, cases: list[Case]) -> Iterator[Case]:
    """A call that reaches a kernel under test, and more while some kernel has not run at all."""
    reached: set[KernelInfo] = set()
    for candidate in filter(
        harness.is_valid, itertools.chain(cases, _candidates(harness, cases[-1]))
    ):
        _check_against_baseline(harness, [candidate])
        outcome = harness.run(candidate)
        harness.refusal = harness.refusal or outcome.error
        if new := outcome.kernels & set(harness.targets) - reached:
            reached |= new
            yield candidate
        if reached and set(harness.targets) <= harness.ran:
            return


def _candidates(harness: Harness, case: Case) -> Iterator[Case]:
    """Other ranks, options, layouts and lengths, the nearest first."""
    if not harness.is_valid(case):
        return
    shapes = [case]
    if generate.has_one_shape(harness, case):
        others = (generate.shaped(harness, case, shape) for shape in generate.SHAPES)
        shapes += filter(harness.is_valid, others)
    whole = filter(None, (sizes.all_axes(harness, each, 16) for each in shapes))
    for each in itertools.chain(shapes, whole):
        yield each
        yield from generate.other_arguments(harness, each)
        for layout in ("channels-last", "transposed"):  # for which a kernel may be written
            yield each.laid_out(dict.fromkeys(harness.data, layout))
    if harness.ran.issuperset(harness.targets) and harness.targets:
        return
    for new, each in itertools.product((64, 256, 4096, 65536), shapes):
        for grown in dict.fromkeys([*((old,) for old in each.lengths()), tuple(each.lengths())]):
            if generate.size_with(each, longer := dict.fromkeys(grown, new)) <= _MOST_SOUGHT:
                yield generate.with_lengths(harness, each, longer)


def _check_values(harness: Harness, start: Case) -> None:
    if any(array.dtype in dtypes.FLOATS for _, array in start.arrays()):
        _check_against_baseline(
            harness, [*generate.special_values(harness, start), *generate.with_nan(harness, start)]
        )
        if harness.baseline and not harness.is_random:
            run_checks(
                harness,
                filter(harness.is_valid, generate.large_values(harness, start)),
                check_range,
            )
            run_checks(harness, [start], check_masked, check_shifted, check_scaled)


def _check_forms(harness: Harness, start: Case) -> None:
    """Options, layouts and shapes. They rarely depend on the dtype, and each dtype is a compile."""
    for case in (start, *_past_a_block(harness, start)):
        _check_against_baseline(harness, generate.other_arguments(harness, case))
        _check_against_baseline(harness, generate.broadcasts(harness, case))
    _check_against_baseline(harness, _laid_out(harness, start))
    _check_against_baseline(harness, generate.emptied(harness, start))
    _check_against_baseline(harness, generate.other_shapes(harness, start))
    # An example states its rank, unless a baseline tells which others are valid.
    if generate.has_one_shape(harness, start) and (harness.baseline or not harness.from_example):
        shapes = ((), (263,), (37, 263), (3, 37, 67), (2, 3, 37, 35))
        _check_against_baseline(harness, map(partial(generate.shaped, harness, start), shapes))
    _check_against_baseline(harness, itertools.islice(generate.mixed_dtypes(harness, start), 2))


def _past_a_block(harness: Harness, start: Case) -> Iterator[Case]:
    for old in start.lengths():
        for new in (263, 320):
            if generate.size_with(start, {old: new}) <= sizes.SHORT.most:
                case = generate.resized(harness, start, old, new)
                if harness.is_valid(case) and harness.is_native(case):
                    yield case
                    break


def _laid_out(harness: Harness, start: Case) -> Iterator[Case]:
    """Other layouts, also at a size with several tiles, and with unaligned whole vectors."""
    if "storage_offset" in harness.info.types:
        return
    yield from generate.layouts(harness, start)
    if tiled := sizes.all_axes(harness, start, 35):
        yield from itertools.islice(generate.layouts(harness, tiled), 4)
    if whole := sizes.all_axes(harness, start, 16):
        yield whole.laid_out(dict.fromkeys([*dict(whole.arrays())], "unaligned"))
