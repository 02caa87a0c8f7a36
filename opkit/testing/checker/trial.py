"""What all checks of one overload, on one device and library, share: runs and tolerances."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opkit.core import dtypes
from opkit.core.devices import as_device
from opkit.core.dtypes import Array, DType
from opkit.core.errors import OpkitError, UnsupportedError
from opkit.core.locks import cached_property
from opkit.kernels.libraries import kernel_library
from opkit.testing.checker import running
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.coverage import Kernel, Watcher
from opkit.testing.checker.running import Outcome, Result
from opkit.testing.checker.scripts import Script, tensor_code
from opkit.testing.checker.subjects import Subject

if TYPE_CHECKING:
    from opkit.testing.checker.references import Reference

# Wider than assert_close's: two right kernels may sum in different orders.
_RTOL = {dtypes.bfloat16: 4e-2, dtypes.float16: 5e-3, dtypes.float32: 1e-4, dtypes.float64: 1e-7}
_FLOAT32_STEP, _SMALLEST = 2.0**-23, {dtypes.float16: 2.0**-23}
_MANY = 256  # results, which are not all positive by chance


class Options(NamedTuple):
    dtypes: tuple[DType, ...] | None
    rtol: float | None
    atol: float | None
    seed: int
    device: str


class Finding(Exception):
    """A fault. `lines` writes the code that shows it, which is worth doing only for the last."""

    def __init__(
        self, cause: str, detail: str, script: Script, lines: Callable[[], list[str]]
    ) -> None:
        self.cause = cause
        self.detail = detail
        self.script = script
        self.lines = lines

    def explained(self) -> str:
        """The detail. The code of a large case is not shown, so its shapes are."""
        case = self.script.case
        shapes = ", ".join(f"{name} is {a.dtype}{list(a.shape)}" for name, a in case.arrays())
        return self.detail + (f"\nIn this call, {shapes}." if case.size > 32 else "")


class Fault(Exception):
    """A kernel failed in a way that excuses no call. It ends whichever check made the call."""

    def __init__(self, trial: "Trial", case: Case, outcome: Outcome, error: OpkitError) -> None:
        self.trial = trial
        self.case = case
        self.outcome = outcome
        self.error = error


class Mismatch(NamedTuple):
    """How one result differs from what was expected."""

    result: Result
    expected: Array
    wrong: Array | None  # the elements that differ; None if the shape or the dtype does
    text: str


@dataclass
class Trial:
    subject: Subject
    options: Options
    watcher: Watcher
    library: str = "portable"
    baseline: "Trial | None" = None  # of the kernel that this one must agree with
    reference: "Reference | None" = None
    from_example: bool = False
    data: frozenset[str] = frozenset()  # the tensors to compute with, as against indices and masks
    is_elementwise: bool = False
    is_random: bool = False
    returns_new_memory: bool = False  # as `empty` does
    ran: set[Kernel] = field(default_factory=set)  # in calls that had elements and were accepted
    typed: set[frozenset[DType]] = field(default_factory=set)  # the dtypes of those calls
    refusal: Exception | None = None  # the first, of a call that the baseline takes
    has_native_backward: bool = False
    calls: int = 0
    checked: dict[str, None] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    _last_functional: tuple[object, Outcome] | None = None
    _outcomes: WeakKeyDictionary[Case, Outcome] = field(default_factory=WeakKeyDictionary)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    @property
    def kind(self) -> str:
        """What its kernel is called."""
        if (key := as_device(self.options.device).key) != "CPU":
            return key
        is_derived = any(kernel.kind == "portable" for kernel in self.watcher.kernels)
        return self.library if is_derived else key

    @property
    def targets(self) -> list[Kernel]:
        """The compiled kernels that its device and library can run."""
        key = as_device(self.options.device).key
        kinds = ("C++", "optimized") if self.library == "optimized" else ("C++",)
        wanted = kinds if key == "CPU" else (key,)
        native = (kernel for kernel in self.watcher.kernels if kernel.is_native)
        return [kernel for kernel in native if kernel.kind in wanted or kernel in self.ran]

    def beside(self, device: str, library: str) -> "Trial":
        """A trial of another kernel, with this one as its baseline."""
        options = self.options._replace(device=device)
        other = Trial(self.subject, options, self.watcher, library, self, self.reference)
        other.from_example, other.data = self.from_example, self.data
        other.is_elementwise, other.is_random = self.is_elementwise, self.is_random
        other.returns_new_memory = self.returns_new_memory
        return other

    def run(self, case: Case) -> Outcome:
        """The outcome of a case, which is run only once."""
        if (outcome := self._outcomes.get(case)) is None:
            outcome = self._outcomes[case] = self.rerun(case)
        return outcome

    def rerun(self, case: Case, fill: int = running.FILL) -> Outcome:
        self.calls += 1
        whole = Case(case.args, case.layouts)  # or the outcome would keep its own key alive
        if self.subject.outs and (functional := self.functional(case)):
            if (outs := self._outs(functional)) is None:
                why = f"its functional overload raises {running.described(functional.error)}"
                return Outcome(whole, error=UnsupportedError(why))
            whole = Case({**case.args, **outs}, case.layouts)
        with self.watched() as kernels:
            outcome = running.run(self.subject, whole, self.options.device, fill)
        if error := running.fault_in(outcome.error):
            raise Fault(self, case, outcome, error)
        if outcome.error is None and 0 not in whole.lengths():
            outcome.kernels = kernels
            self.ran |= kernels
            self.typed.add(case.dtypes())
        return outcome

    @contextmanager
    def watched(self) -> Iterator[set[Kernel]]:
        """Inside the block, calls use this trial's library. It gives the kernels that they run."""
        # Tracing is slow, and opkit's own NumPy kernels, once seen, hide nothing more.
        is_plain = self.library == "portable" and self.options.device == "cpu"
        is_known = is_plain and self.watcher.is_built_in and bool(self.typed)
        watch = nullcontext(set[Kernel]()) if is_known else self.watcher.watch()
        with kernel_library(self.library), watch as kernels:
            yield kernels

    def accepts(self, case: Case) -> bool:
        return self.run(case).error is None

    def is_valid(self, case: Case) -> bool:
        """Whether the baseline takes the call, in this dtype or another. Its checks speak for all
        kernels, but each may have dtypes of its own."""
        if self.baseline is None or self.baseline.accepts(case):
            return True
        cast = (case.on_floats(dtypes.cast, dtype) for dtype in (dtypes.float32, dtypes.float64))
        return any(map(self.baseline.accepts, cast))

    def is_native(self, case: Case) -> bool:
        """Whether the call gets as far as a compiled kernel."""
        return any(kernel.is_native for kernel in self.run(case).kernels)

    def functional(self, case: Case) -> Outcome | None:
        """What the functional overload makes of the same inputs, laid out plainly."""
        if (other := self.subject.functional) is None:
            return None
        if self._last_functional is None or self._last_functional[0] is not case.args:
            args = {a.name: case.args.get(a.name, a.default) for a in other.schema.arguments}
            if self.baseline and (known := self.baseline.functional(case)) and not known.error:
                return known
            self._last_functional = case.args, self._functional_trial.rerun(Case(args))
        return self._last_functional[1]

    @cached_property
    def _functional_trial(self) -> "Trial":
        """What the functional overload runs says nothing about this one's kernels."""
        other = self.subject.functional or self.subject
        return Trial(other, self.options, Watcher(other.function), self.library)

    def _outs(self, functional: Outcome) -> dict[str, Any] | None:
        """Tensors like the functional overload's results, or None if there is no telling."""
        names, returned = self.subject.outs, functional.returned
        if functional.error:  # it may be written over this overload, and share its crash
            if not self.is_elementwise or running.manner(functional.error) == "refusal":
                return None
            return dict.fromkeys(names, max((a for _, a in functional.case.arrays()), key=np.ndim))
        values = {r.path[1:]: r.values for r in functional.results if not r.path[0]}
        if len(names) == 1:
            return {names[0]: list(values.values()) if isinstance(returned, list) else values[()]}
        unused = np.empty(0, functional.arrays[0].dtype if values else dtypes.float32)
        return {name: values.get((place,), unused) for place, name in enumerate(names)}

    def varies(self, case: Case, exactly: bool = False) -> bool:
        """Whether the same call gives other values another time. Atomic sums do only `exactly`."""
        first = self.run(case).arrays
        return any(
            [a.tobytes() for a in first] != [a.tobytes() for a in again.arrays]
            and (exactly or self.is_random or bool(again.error or self.mismatch(again, first)))
            for again in (self.rerun(case) for _ in range(2))
        )

    def script(self, outcome: Outcome) -> Script:
        return Script(self.subject, outcome.case, self.options.device, self.library)

    def tolerances(self, case: Case, expected: Array) -> tuple[float, float]:
        """Those of the coarsest dtype in the call. Longer sums and larger values round more."""
        if not is_float(expected):
            return 0, 0
        arrays = [expected, *(array for _, array in case.arrays())]
        rtol = max(_RTOL.get(array.dtype, 0) for array in arrays)
        atol = rtol / 10
        if not self.is_elementwise:
            sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
            typical = float(np.median(sizes)) if sizes.size else 0
            atol *= max(1, case.size**0.5, typical)
            # A plain loop in float32 loses a little at each step.
            terms = max(case.size // max(expected.size, 1), *case.lengths(), 1)
            drift = terms * _FLOAT32_STEP * (rtol > _RTOL[dtypes.float64])
            rtol, atol = (
                max(rtol, float(f"{drift / 4:.1g}")),
                max(atol, drift * max(2, typical / 4)),
            )
            if expected.size > _MANY and (expected > 0).all():  # as a long softmax: all are small
                atol = min(atol, max(rtol * typical, _SMALLEST.get(expected.dtype, 0)))
        rtol = rtol if self.options.rtol is None else self.options.rtol
        return rtol, float(f"{atol:.1g}") if self.options.atol is None else self.options.atol

    def mismatch(self, outcome: Outcome, expected: Sequence[Array]) -> Mismatch | None:
        """The first result that is not as expected."""
        for result, wanted in zip(outcome.results, expected, strict=False):
            found = result.values
            for fact in ("shape", "dtype"):
                if (have := getattr(found, fact)) != (want := getattr(wanted, fact)):
                    return Mismatch(result, wanted, None, f"has {fact} {have}, not {want}")
            if self.is_random or found.tobytes() == wanted.tobytes():
                continue
            wrong = np.asarray(found != wanted)
            if is_float(found):
                pair = found.astype(np.float64), wanted.astype(np.float64)
                close = np.isclose(*pair, *self.tolerances(outcome.case, wanted), equal_nan=True)
                wrong = np.asarray(~close)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                where = f" at {list(at)}" if at else ""
                return Mismatch(
                    result, wanted, wrong, f"is {found[at]!s}{where}, not {wanted[at]!s}"
                )
        return None

    def differs(
        self, cause: str, why: str, outcome: Outcome, mismatch: Mismatch, advice: str = ""
    ) -> Finding:
        """The finding for a mismatch. `why` says where the expected values come from."""
        script = self.script(outcome)
        found = script.at(mismatch.result.path)
        rtol, atol = self.tolerances(outcome.case, mismatch.expected)

        def lines() -> list[str]:
            actual = found if mismatch.result.tensor is not None else f"np.array({found})"
            return [
                *script.run(),
                f"expected = {tensor_code(mismatch.expected)}",
                f"assert_close({actual}, expected, rtol={rtol!r}, atol={atol!r})",
            ]

        return Finding(cause, f"{found} {mismatch.text} {why}.\n{advice}".strip(), script, lines)

    def raised(self, cause: str, why: str, outcome: Outcome) -> Finding:
        """The finding for an error that should not have been raised."""
        script = self.script(outcome)
        return Finding(
            cause, f"It raises {running.described(outcome.error)}\n{why}", script, script.run
        )
