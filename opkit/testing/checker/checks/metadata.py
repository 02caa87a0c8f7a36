"""Checks of a result's metadata: its dtype follows PyTorch's promotion, and Meta predicts it."""

from collections.abc import Iterator

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import Array, DType
from opkit.core.errors import DeviceError, UndecidedError, UnsupportedError
from opkit.core.promotion import category, promote
from opkit.core.tensor import Tensor
from opkit.dispatch.table import EXPLICIT, IMPLICIT, NON_FUNCTIONAL
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Finding, Harness, Mismatch

PROMOTION = "wrong promotion"
META = "Meta kernel disagrees"
_META_TOPIC = "the Meta kernel"


def _misses_promotion(harness: Harness, why: str, outcome: Outcome, mismatch: Mismatch) -> None:
    how = harness.info.refuses_with if harness.info.is_pytorch else "ok.DTypeError"
    advice = f"To leave a dtype out of the check, refuse it with {how}, or pass dtypes=."
    harness.fail(harness.differs(PROMOTION, why, outcome, mismatch, advice))


def _data(harness: Harness, case: Case) -> list[Array]:
    return [
        a for name, a in case.arrays() if name in harness.data and name not in harness.info.outs
    ]


def _promoted(harness: Harness, case: Case) -> DType:
    return promote(TensorDescriptor(a.dtype, a.shape) for a in _data(harness, case)).dtype


def _converted(harness: Harness, case: Case, dtype: DType) -> Case:
    return case.changed(lambda name, a: dtypes.cast(a, dtype) if name in harness.data else a)


def numpy_results(harness: Harness, case: Case, found: list[Array]) -> list[Array] | None:
    """The results of a NumPy reference, in the dtypes that PyTorch's rules give.

    NumPy promotes differently: np.exp of int8 is float16. So the reference gets inputs that are
    promoted already, and its dtype counts only where NumPy and PyTorch agree.
    """
    assert harness.reference is not None
    common = _promoted(harness, case) if _data(harness, case) else dtypes.float32
    results = harness.reference(_converted(harness, case, common))
    if not results or not found:
        return None
    if common not in dtypes.FLOATS and is_float(found[0]):
        lifted = harness.reference(_converted(harness, case, dtypes.float32))
        if results[0].dtype.kind == "f" or not (lifted and np.array_equal(lifted[0], results[0])):
            results, common = lifted or [], dtypes.float32
    if harness.info.has_shape_arguments and not case.lengths() and results:
        # Along an axis of a 0-dim array, NumPy gives a vector where PyTorch keeps the rank.
        results[0] = results[0].reshape(()) if found[0].ndim < results[0].size == 1 else results[0]
    pairs = list(zip(results, found, strict=False))
    if common == dtypes.bool_ and any(theirs.dtype != mine.dtype for theirs, mine in pairs):
        return None  # NumPy's arithmetic on bool is its own
    return [_expected_dtype(theirs, mine, common) for theirs, mine in pairs] or None


def _expected_dtype(theirs: Array, mine: Array, common: DType) -> Array:
    if theirs.dtype.kind == "f":
        wanted = common if common in dtypes.FLOATS else dtypes.float32
        is_exact = not is_float(mine) and np.array_equal(theirs, mine) and common != wanted
        keeps_dtype = theirs.dtype == dtypes.widened(wanted) and common in dtypes.FLOATS
        if is_exact or (is_float(mine) and not (keeps_dtype and wanted.itemsize >= 4)):
            wanted = mine.dtype
        return dtypes.cast(theirs, wanted)
    if theirs.dtype in (common, dtypes.bool_):
        return theirs
    return theirs.astype(mine.dtype if category(mine.dtype) == 1 else dtypes.int64)


def check_promotion(harness: Harness, case: Case) -> None:
    """Check the result's dtype with no reference, unless a `dtype` argument or `out` sets it."""
    outcome, info = harness.run(case), harness.info
    asks = any(map(_is_dtype, case.args.values()))
    if outcome.error or info.written or asks or not outcome.results or not _data(harness, case):
        return
    if (
        harness.reference
        and harness.reference.kind != "numpy"
        and harness.reference(case) is not None
    ):
        return
    if outcome.results[0].tensor is None:
        return
    if len({array.dtype for array in _data(harness, case)}) > 1:
        _check_mixed(harness, case)
    elif expected := _by_float32(harness, case):
        wanted, why = expected
        text = f"has dtype {outcome.arrays[0].dtype}, not {wanted.dtype},"
        mismatch = Mismatch(outcome.results[0], wanted, None, text)
        _misses_promotion(harness, why, outcome, mismatch)
    harness.checked["promotion"] = None


def _is_dtype(value: object) -> bool:
    return isinstance(value, np.dtype) or type(value).__name__ == "dtype"  # or PyTorch's


def _check_mixed(harness: Harness, case: Case) -> None:
    """Inputs of two dtypes give what they would if both were promoted beforehand."""
    outcome, common = harness.run(case), _promoted(harness, case)
    same = harness.run(_converted(harness, case, common))
    if same.error or not (mismatch := harness.mismatch(outcome, same.arrays)):
        return
    # Converting to a 16-bit float rounds, and a kernel is free to work more exactly than that.
    is_comparable = harness.is_elementwise and dtypes.widened(common) == common
    if (mismatch.wrong is None or is_comparable) and _all_inputs_matter(harness, same.case):
        why = f"as for inputs converted to {common}, which is what they promote to"
        _misses_promotion(harness, why, outcome, mismatch)


def _by_float32(harness: Harness, case: Case) -> tuple[Array, str] | None:
    """The right result and the reason, if the one for float32 shows that this one is wrong."""
    common, found = _promoted(harness, case), harness.run(case).arrays[0]
    if common == dtypes.float32 and found.dtype == dtypes.float64 and not harness.reference:
        return found.astype(common), "like its input. A NumPy scalar or constant can widen it"
    single = harness.run(_converted(harness, case, dtypes.float32))
    if single.error or single.arrays[0].dtype != dtypes.float32:
        return None
    usual = single.arrays[0]
    if common in dtypes.FLOATS:
        if found.dtype != common and (found.dtype == dtypes.float64 or harness.is_elementwise):
            return dtypes.cast(usual, common), "like its input, though float32 stays float32"
    elif is_float(found):
        if found.dtype != dtypes.float32:
            return usual, f"for {common} input: integers become float32, unlike in NumPy"
    elif harness.is_elementwise and found.shape == usual.shape == _broadcast(harness, case):
        # Not negative inputs, since an integer to a negative power is 0 in PyTorch too.
        plain = np.all([np.broadcast_to(a >= 0, usual.shape) for a in _data(harness, case)], axis=0)
        cut = np.asarray(plain & (usual != found) & (np.abs(usual - found) < 1))
        # Up to two such values could be bounds or a fill value, which are truncated on purpose.
        if len(np.unique(usual[cut])) > 2:
            return usual, f"for {common} input, so the fractions are cut off"
    return None


def _broadcast(harness: Harness, case: Case) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(array.shape for array in _data(harness, case)))
    except ValueError:  # `view_as` passes for elementwise, until its shapes differ
        return None


def _all_inputs_matter(harness: Harness, case: Case) -> bool:
    """Whether the values of every input matter. `copy` takes only a dtype from its first."""
    results = harness.run(case).arrays

    def counts(name: str, shift: int) -> bool:
        moved = case.changed(lambda n, a: a + np.array(shift).astype(a.dtype) if n == name else a)
        return harness.mismatch(harness.run(moved), results) is not None

    names = [name for name in case.args if name in harness.data]
    keeps_dtype = results[0].dtype == _promoted(harness, case) == dtypes.float32
    is_arithmetic = harness.is_elementwise or (keeps_dtype and not harness.info.has_shape_arguments)
    return is_arithmetic and all(counts(name, 3) or counts(name, -7) for name in names)


def check_meta(harness: Harness, case: Case) -> None:
    harness.check_fake(case)
    real, op = harness.run(case), harness.info.op
    if real.error and ": its kernel gave shape" in str(real.error):  # a pattern's own check
        raise harness.raised(META, "The Meta kernel is derived from the shape rule.", real)
    if op is None or real.error or case.args.get("device") is not None:
        return
    source = op.table()["Meta"].source
    if source is None:
        harness.unchecked[_META_TOPIC] = "there is none"
        return
    values, operands = execute.build(harness.info, real.case, "meta")
    if not operands and "device" not in values:
        return
    # A kernel that serves every device may need data. That is a limit, not a fault.
    is_shared = source in (IMPLICIT, EXPLICIT, NON_FUNCTIONAL)
    try:
        results = execute.results_of(harness.info.call(values), harness.info, operands)
    except Exception as error:
        if is_shared or isinstance(error, DeviceError | UndecidedError | UnsupportedError):
            harness.unchecked[_META_TOPIC] = execute.described(error)
            return
        detail = (
            f"The real kernel takes this call, but on meta it raises {execute.described(error)}"
        )
        raise _meta_finding(harness, real, detail, None) from None
    if len(results) != len(real.results):
        detail = f"It returns {len(results)} values on meta, but {len(real.results)} with data."
        raise _meta_finding(harness, real, detail, "len(result)")
    for mine, theirs in zip(results, real.results, strict=True):
        if mine.tensor is None or theirs.tensor is None:
            continue
        for fact, said, found in _facts(mine.tensor, theirs.tensor, case, is_shared):
            if said != found:
                check_promotion(harness, case)  # it may be the real kernel that is wrong
                name = harness.script(real).at(mine.path)
                detail = f"On meta, {name} has {fact} {said}; the real kernel gives {found}."
                raise _meta_finding(harness, real, detail, f"{name}.{fact}")
        if mine.tensor.device != "meta" and not is_shared:
            detail = f"The Meta kernel returns a tensor on {mine.tensor.device!r}, not on 'meta'."
            raise _meta_finding(
                harness, real, detail, None, f"{harness.script(real).at(mine.path)}.device"
            )
    harness.checked[_META_TOPIC] = None


def _facts(
    meta: Tensor, real: Tensor, case: Case, is_shared: bool
) -> Iterator[tuple[str, object, object]]:
    yield "dtype", meta.dtype, real.dtype
    known = [m if isinstance(m, int) else r for m, r in zip(meta.shape, real.shape, strict=False)]
    yield "shape", (*known, *meta.shape[real.ndim :]), real.shape  # a symbol stands for any length
    if not (case.layouts or is_shared or meta.descriptor.is_symbolic or 0 in real.shape):
        steps = zip(real.shape, meta.strides, real.strides, strict=True)
        if any(length != 1 and mine != theirs for length, mine, theirs in steps):
            yield "strides", meta.strides, real.strides


def _meta_finding(
    harness: Harness, real: Outcome, detail: str, fact: str | None, device: str = ""
) -> Finding:
    script = harness.script(real)

    def lines() -> list[str]:
        on_meta = [*script.setup("meta"), f"result = {script.call('meta')}"]
        if fact is None:
            return [*on_meta, f"assert {device} == 'meta'"] if device else on_meta
        return [*script.run(), f"expected = {fact}", *on_meta, f"assert {fact} == expected"]

    return Finding(META, detail, script, lines)
