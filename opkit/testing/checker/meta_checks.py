"""The Meta kernel predicts what the real one returns."""

from collections.abc import Iterator
from typing import Any

from opkit.core.errors import DeviceError, UndecidedError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.table import EXPLICIT, IMPLICIT, NON_FUNCTIONAL
from opkit.testing.checker import running
from opkit.testing.checker.cases import Case
from opkit.testing.checker.promotion_checks import check_promotion
from opkit.testing.checker.running import Outcome
from opkit.testing.checker.trial import Finding, Trial

CAUSE = "Meta kernel disagrees"
_TOPIC = "the Meta kernel"


def check_meta(trial: Trial, case: Case) -> None:
    real, op = trial.run(case), trial.subject.op
    if real.error and ": its kernel gave shape" in str(real.error):  # a pattern's own check
        raise trial.raised(CAUSE, "The Meta kernel is derived from the shape rule.", real)
    if op is None or real.error or case.args.get("device") is not None:
        return
    source = op.table()["Meta"].source
    if source is None:
        trial.unchecked[_TOPIC] = "there is none"
        return
    values, operands = running.build(trial.subject, real.case, "meta")
    if not operands and "device" not in values:
        return
    # A kernel for every device may need the data. That is a limit, and no disagreement.
    is_shared = source in (IMPLICIT, EXPLICIT, NON_FUNCTIONAL)
    try:
        results = running.results_of(trial.subject.call(values), trial.subject, operands)
    except Exception as error:
        if is_shared or isinstance(error, DeviceError | UndecidedError | UnsupportedError):
            trial.unchecked[_TOPIC] = running.described(error)
            return
        detail = (
            f"The real kernel takes this call, but on meta it raises {running.described(error)}"
        )
        raise _finding(trial, real, detail, None) from None
    if len(results) != len(real.results):
        detail = f"It returns {len(results)} values on meta, but {len(real.results)} with data."
        raise _finding(trial, real, detail, "len(result)")
    for mine, theirs in zip(results, real.results, strict=True):
        if mine.tensor is None or theirs.tensor is None:
            continue
        for fact, said, found in _facts(mine.tensor, theirs.tensor, case, is_shared):
            if said != found:
                check_promotion(trial, case)  # it may be the real kernel that is wrong
                name = trial.script(real).at(mine.path)
                detail = f"On meta, {name} has {fact} {said}; the real kernel gives {found}."
                raise _finding(trial, real, detail, f"{name}.{fact}")
        if mine.tensor.device != "meta" and not is_shared:
            detail = f"The Meta kernel returns a tensor on {mine.tensor.device!r}, not on 'meta'."
            raise _finding(trial, real, detail, None, f"{trial.script(real).at(mine.path)}.device")
    trial.checked[_TOPIC] = None


def _facts(
    meta: Tensor, real: Tensor, case: Case, is_shared: bool
) -> Iterator[tuple[str, Any, Any]]:
    yield "dtype", meta.dtype, real.dtype
    known = [m if isinstance(m, int) else r for m, r in zip(meta.shape, real.shape, strict=False)]
    yield "shape", (*known, *meta.shape[real.ndim :]), real.shape  # a symbol stands for any length
    if not (case.layouts or is_shared or meta.descriptor.is_symbolic or 0 in real.shape):
        steps = zip(real.shape, meta.strides, real.strides, strict=True)
        if any(length != 1 and mine != theirs for length, mine, theirs in steps):
            yield "strides", meta.strides, real.strides


def _finding(
    trial: Trial, real: Outcome, detail: str, fact: str | None, device: str = ""
) -> Finding:
    script = trial.script(real)

    def lines() -> list[str]:
        on_meta = [*script.setup("meta"), f"result = {script.call('meta')}"]
        if fact is None:
            return [*on_meta, f"assert {device} == 'meta'"] if device else on_meta
        return [*script.run(), f"expected = {fact}", *on_meta, f"assert {fact} == expected"]

    return Finding(CAUSE, detail, script, lines)
