"""Result dtypes follow PyTorch's rules, which are not what NumPy gives a kernel."""

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import Array, DType
from opkit.core.promotion import category, promote
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.trial import Mismatch, Trial

CAUSE = "wrong promotion"
_ADVICE = "To leave a dtype out of the check, refuse it with ok.DTypeError, or pass dtypes=."


def _data(trial: Trial, case: Case) -> list[Array]:
    return [a for name, a in case.arrays() if name in trial.data and name not in trial.subject.outs]


def _promoted(trial: Trial, case: Case) -> DType:
    return promote(TensorDescriptor(a.dtype, a.shape) for a in _data(trial, case)).dtype


def _converted(trial: Trial, case: Case, dtype: DType) -> Case:
    return case.changed(lambda name, a: dtypes.cast(a, dtype) if name in trial.data else a)


def numpy_results(trial: Trial, case: Case, found: list[Array]) -> list[Array] | None:
    """A NumPy reference is right about values, but np.exp of int8 is float16. So it is given
    inputs that are promoted already, and its dtype counts only where NumPy and PyTorch agree."""
    assert trial.reference is not None
    common = _promoted(trial, case) if _data(trial, case) else dtypes.float32
    results = trial.reference(_converted(trial, case, common))
    if not results or not found:
        return None
    if common not in dtypes.FLOATS and is_float(found[0]):
        lifted = trial.reference(_converted(trial, case, dtypes.float32))
        if results[0].dtype.kind == "f" or not (lifted and np.array_equal(lifted[0], results[0])):
            results, common = lifted or [], dtypes.float32
    if trial.subject.takes_places and not case.lengths() and results:
        # Along an axis of a 0-dim array, NumPy gives a vector where PyTorch keeps the rank.
        results[0] = results[0].reshape(()) if found[0].ndim < results[0].size == 1 else results[0]
    pairs = list(zip(results, found, strict=False))
    if common == dtypes.bool_ and any(theirs.dtype != mine.dtype for theirs, mine in pairs):
        return None  # NumPy's arithmetic on bool is its own
    return [_judged(theirs, mine, common) for theirs, mine in pairs] or None


def _judged(theirs: Array, mine: Array, common: DType) -> Array:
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


def check_promotion(trial: Trial, case: Case) -> None:
    """What can be told with no reference. A `dtype` argument or an `out` overrides all of it."""
    outcome, subject = trial.run(case), trial.subject
    asks = any(isinstance(value, np.dtype) for value in case.args.values())
    if outcome.error or subject.written or asks or not outcome.results or not _data(trial, case):
        return
    if trial.reference and trial.reference.kind != "numpy" and trial.reference(case) is not None:
        return
    if outcome.results[0].tensor is None:
        return
    if len({array.dtype for array in _data(trial, case)}) > 1:
        _check_mixed(trial, case)
    elif expected := _by_float32(trial, case):
        wanted, why = expected
        text = f"has dtype {outcome.arrays[0].dtype}, not {wanted.dtype},"
        mismatch = Mismatch(outcome.results[0], wanted, None, text)
        raise trial.differs(CAUSE, why, outcome, mismatch, _ADVICE)
    trial.checked["promotion"] = None


def _check_mixed(trial: Trial, case: Case) -> None:
    """Inputs of two dtypes give what they would if both were promoted beforehand."""
    outcome, common = trial.run(case), _promoted(trial, case)
    same = trial.run(_converted(trial, case, common))
    if same.error or not (mismatch := trial.mismatch(outcome, same.arrays)):
        return
    # Converting to a 16-bit float rounds, and a kernel is free to work more exactly than that.
    is_comparable = trial.is_elementwise and dtypes.widened(common) == common
    if (mismatch.wrong is None or is_comparable) and _all_count(trial, same.case):
        why = f"as for inputs converted to {common}, which is what they promote to"
        raise trial.differs(CAUSE, why, outcome, mismatch, _ADVICE)


def _by_float32(trial: Trial, case: Case) -> tuple[Array, str] | None:
    """The right result and the reason, if the one for float32 shows that this one is wrong."""
    common, found = _promoted(trial, case), trial.run(case).arrays[0]
    if common == dtypes.float32 and found.dtype == dtypes.float64 and not trial.reference:
        return found.astype(common), "like its input. A NumPy scalar or constant can widen it"
    single = trial.run(_converted(trial, case, dtypes.float32))
    if single.error or single.arrays[0].dtype != dtypes.float32:
        return None
    usual = single.arrays[0]
    if common in dtypes.FLOATS:
        if found.dtype != common and (found.dtype == dtypes.float64 or trial.is_elementwise):
            return dtypes.cast(usual, common), "like its input, though float32 stays float32"
    elif is_float(found):
        if found.dtype != dtypes.float32:
            return usual, f"for {common} input: integers become float32, unlike in NumPy"
    elif trial.is_elementwise and found.shape == usual.shape:
        # Not negative inputs, since an integer to a negative power is 0 in PyTorch too.
        plain = np.all([np.broadcast_to(a >= 0, usual.shape) for a in _data(trial, case)], axis=0)
        cut = np.asarray(plain & (usual != found) & (np.abs(usual - found) < 1))
        # Two values could be bounds or a fill value, which are meant to be converted.
        if len(np.unique(usual[cut])) > 2:
            return usual, f"for {common} input, so the fractions are cut off"
    return None


def _all_count(trial: Trial, case: Case) -> bool:
    """Whether the values of every input matter. `copy` takes only a dtype from its first."""
    results = trial.run(case).arrays

    def counts(name: str, shift: int) -> bool:
        moved = case.changed(lambda n, a: a + np.array(shift).astype(a.dtype) if n == name else a)
        return trial.mismatch(trial.run(moved), results) is not None

    names = [name for name in case.args if name in trial.data]
    keeps_dtype = results[0].dtype == _promoted(trial, case) == dtypes.float32
    is_arithmetic = trial.is_elementwise or (keeps_dtype and not trial.subject.takes_places)
    return is_arithmetic and all(counts(name, 3) or counts(name, -7) for name in names)
