"""The harness that every check uses: it runs cases, compares results and words the failures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.devices import as_device
from opkit.core.dtypes import Array, DType
from opkit.core.errors import OpkitError, UnsupportedError
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.lookup import ops
from opkit.dispatch.nested import Path
from opkit.kernels.libraries import kernel_library
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case, is_float, on_arrays
from opkit.testing.checker.coverage import Coverage, KernelInfo
from opkit.testing.checker.execute import Outcome, Result
from opkit.testing.checker.op_info import OpInfo
from opkit.testing.checker.reference import Reference
from opkit.testing.checker.reproduce import Script
from opkit.transforms.autograd.attributes import requires_grad, requires_grad_
from opkit.transforms.autograd.engine import grad
from opkit.transforms.autograd.grad_mode import GradMode

# Wider than assert_close's: two right kernels may sum in different orders.
_RTOL = {dtypes.bfloat16: 4e-2, dtypes.float16: 5e-3, dtypes.float32: 1e-4, dtypes.float64: 1e-7}
_FLOAT32_STEP, _SMALLEST = 2.0**-23, {dtypes.float16: 2.0**-23}
_MANY = 256  # so many results are not all positive by chance


class Options(NamedTuple):
    dtypes: tuple[DType, ...] | None
    rtol: float | None
    atol: float | None
    seed: int
    device: str


class Finding(Exception):
    """A failed check. `lines` writes the reproduction, which only the shrunk case needs."""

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


class FatalError(Exception):
    """An error that is a fault on any call, such as a race. It ends the check that met it."""

    def __init__(self, harness: "Harness", case: Case, outcome: Outcome, error: OpkitError) -> None:
        self.harness = harness
        self.case = case
        self.outcome = outcome
        self.error = error


class Mismatch(NamedTuple):
    """How one result differs from what was expected."""

    result: Result
    expected: Array
    wrong: Array | None  # the elements that differ; None if the shape or the dtype does
    text: str


class Recording(NamedTuple):
    """A call that autograd has followed from one input."""

    places: list[int]  # of the results that have a gradient
    backward: Callable[[Mapping[int, Array]], Array | None]  # from theirs to the input's


@dataclass
class Harness:
    """Runs one overload on one device and library, and remembers what was learned of it."""

    info: OpInfo
    options: Options
    coverage: Coverage
    library: str = "portable"
    baseline: "Harness | None" = None  # of the kernel that this one must agree with
    reference: Reference | None = None
    from_example: bool = False
    data: frozenset[str] = frozenset()  # the tensors to compute with, as against indices and masks
    is_elementwise: bool = False
    is_random: bool = False
    returns_new_memory: bool = False  # as `empty` does
    ran: set[KernelInfo] = field(default_factory=set)  # in accepted calls that had elements
    accepted_dtypes: set[frozenset[DType]] = field(default_factory=set)  # of those calls
    refusal: Exception | None = None  # its first error on a call that the baseline accepts
    has_own_backward: bool = False  # its author wrote one, and autograd does not derive it
    has_native_backward: bool = False
    calls: int = 0
    checked: dict[str, None] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    excuses: dict[str, str] = field(default_factory=dict)  # why a cause is no fault here
    notes: dict[str, str] = field(default_factory=dict)  # for the report, by their topic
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
        is_derived = any(kernel.kind == "portable" for kernel in self.coverage.kernels)
        return self.library if is_derived else key

    @property
    def targets(self) -> list[KernelInfo]:
        """The compiled kernels that its device and library can run."""
        key = as_device(self.options.device).key
        kinds = ("C++", "optimized") if self.library == "optimized" else ("C++",)
        wanted = kinds if key == "CPU" else (key,)
        native = (kernel for kernel in self.coverage.kernels if kernel.is_native)
        return [kernel for kernel in native if kernel.kind in wanted or kernel in self.ran]

    def for_kernel(self, device: str, library: str) -> "Harness":
        """A harness of another kernel, with this one as its baseline."""
        options = self.options._replace(device=device)
        other = Harness(self.info, options, self.coverage, library, self, self.reference)
        other.from_example, other.data = self.from_example, self.data
        other.is_elementwise, other.is_random = self.is_elementwise, self.is_random
        other.returns_new_memory = self.returns_new_memory
        return other

    def run(self, case: Case) -> Outcome:
        """The outcome of a case, which is run only once."""
        if (outcome := self._outcomes.get(case)) is None:
            outcome = self._outcomes[case] = self.rerun(case)
        return outcome

    def rerun(self, case: Case, fill: int = execute.FILL) -> Outcome:
        self.calls += 1
        whole = Case(case.args, case.layouts)  # or the outcome would keep its own key alive
        if self.info.outs and (functional := self.functional(case)):
            if (outs := self._outs(functional)) is None:
                why = f"its functional overload raises {execute.described(functional.error)}"
                return Outcome(whole, error=UnsupportedError(why))
            whole = Case({**case.args, **outs}, case.layouts)
        with self.watched() as kernels:
            outcome = execute.run(self.info, whole, self.options.device, fill)
        if error := execute.fault_in(outcome.error):
            raise FatalError(self, case, outcome, error)
        if outcome.error is None and 0 not in whole.lengths():
            outcome.kernels = kernels
            self.ran |= kernels
            self.accepted_dtypes.add(case.dtypes())
        return outcome

    @contextmanager
    def watched(self) -> Iterator[set[KernelInfo]]:
        """Calls in the block use this harness's library. Gives the kernels that they run."""
        # Tracing is slow, and a built-in NumPy kernel need be seen only once.
        is_plain = self.library == "portable" and self.options.device == "cpu"
        is_known = is_plain and self.coverage.is_built_in and bool(self.accepted_dtypes)
        watch = nullcontext(set[KernelInfo]()) if is_known else self.coverage.watch()
        with kernel_library(self.library), watch as kernels:
            yield kernels

    def accepts(self, case: Case) -> bool:
        return self.run(case).error is None

    def is_valid(self, case: Case) -> bool:
        """Whether the baseline accepts the call in some dtype; kernels' dtypes may differ."""
        if self.baseline is None or self.baseline.accepts(case):
            return True
        cast = (case.on_floats(dtypes.cast, dtype) for dtype in (dtypes.float32, dtypes.float64))
        return any(map(self.baseline.accepts, cast))

    def is_native(self, case: Case) -> bool:
        """Whether the call gets as far as a compiled kernel."""
        return any(kernel.is_native for kernel in self.run(case).kernels)

    def reaches(self, start: Case, case: Case) -> bool:
        """Whether `case` is accepted, and does not fall back to a plainer kernel than `start`."""
        if not (self.is_valid(case) and self.accepts(case)):
            return False
        return self.is_native(case) or not self.is_native(start)

    def functional(self, case: Case) -> Outcome | None:
        """What the functional overload makes of the same inputs, laid out plainly."""
        if (other := self.info.functional) is None:
            return None
        if self._last_functional is None or self._last_functional[0] is not case.args:
            args = {a.name: case.args.get(a.name, a.default) for a in other.schema.arguments}
            if self.baseline and (known := self.baseline.functional(case)) and not known.error:
                return known
            self._last_functional = case.args, self._functional_harness.rerun(Case(args))
        return self._last_functional[1]

    @cached_property
    def _functional_harness(self) -> "Harness":
        """It has its own coverage, since the functional overload may run other kernels."""
        other = self.info.functional or self.info
        return type(self)(other, self.options, Coverage(other.function), self.library)

    def _outs(self, functional: Outcome) -> Mapping[str, Array | list[Array]] | None:
        """Tensors like the functional overload's results, or None if it gives none."""
        names, returned = self.info.outs, functional.returned
        if functional.error:  # it may be written over this overload, and share its crash
            if not self.is_elementwise or execute.error_kind(functional.error) == "refusal":
                return None
            return dict.fromkeys(names, max((a for _, a in functional.case.arrays()), key=np.ndim))
        values = {r.path[1:]: r.values for r in functional.results if not r.path[0]}
        if len(names) == 1:
            return {names[0]: list(values.values()) if isinstance(returned, list) else values[()]}
        unused = np.empty(0, functional.arrays[0].dtype if values else dtypes.float32)
        return {name: values.get((place,), unused) for place, name in enumerate(names)}

    def varies(self, case: Case, exactly: bool = False) -> bool:
        """Whether repeating the call changes its results: beyond the tolerance, or `exactly`."""
        if self.run(case).observer.is_random:
            return True
        first = self.run(case).arrays
        return any(
            [a.tobytes() for a in first] != [a.tobytes() for a in again.arrays]
            and (exactly or self.is_random or bool(again.error or self.mismatch(again, first)))
            for again in (self.rerun(case) for _ in range(2))
        )

    def record(self, case: Case, path: Path) -> Recording:
        """Make the call with the operand at `path` requiring a gradient."""
        info, device = self.info, self.options.device
        values, operands = execute.build(info, case, device)
        number = [operand.path for operand in operands].index(path)
        leaf = requires_grad_(operands[number].tensor)
        with GradMode(True), self.watched():
            if path[0] in info.written:  # a leaf may not be written to
                copy = ops.aten.clone(leaf)
                values = on_arrays(lambda each: copy if each is leaf else each, values, Tensor)
                operands[number] = operands[number]._replace(tensor=copy)
            results = execute.results_of(info.call(values), info, operands)
            tensors = {
                place: tensor
                for place, (*_, tensor) in enumerate(results)
                if tensor is not None and requires_grad(tensor)
            }

        def backward(weights: Mapping[int, Array]) -> Array | None:
            seeds = [creation.tensor(weights[p], t.dtype, device) for p, t in tensors.items()]
            with GradMode(True), self.watched() as kernels:
                (found,) = grad(list(tensors.values()), leaf, seeds, allow_unused=True)
            self.ran |= kernels
            self.has_native_backward |= any(kernel.is_native for kernel in kernels)
            is_users = info.op is not None and not self.coverage.is_built_in
            self.has_own_backward |= self.has_native_backward or (is_users and not self.baseline)
            return None if found is None else untracked(found).numpy().astype(dtypes.float64)

        return Recording(list(tensors), backward)

    def hold_results(self, case: Case) -> Callable[[], dict[Path, bytes]]:
        """Make the call. The function then reads what the tensors that it returned hold now."""
        tensors = {each.path: each.tensor for each in self.rerun(case).results if not each.path[0]}
        held = {path: untracked(each) for path, each in tensors.items() if each is not None}
        return lambda: {path: each.numpy().tobytes() for path, each in held.items()}

    def check_fake(self, case: Case) -> None:
        """Check the fake kernel, which a PyTorch operator has in place of a Meta kernel."""

    def fail(self, finding: Finding) -> None:
        """Raise it, unless this operator is allowed what was found. Then the report notes it."""
        if (why := self.excuses.get(finding.cause)) is None:
            raise finding
        self.notes.setdefault(finding.cause, f"{finding.detail.splitlines()[0]} {why}")

    def script(self, outcome: Outcome) -> Script:
        return Script(self.info, outcome.case, self.options.device, self.library)

    def tolerances(self, case: Case, expected: Array) -> tuple[float, float]:
        """`rtol` and `atol` for the call's coarsest dtype, widened for long sums."""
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
            check = script.assert_close(mismatch.result, mismatch.expected, rtol, atol)
            return [*script.run(), *check]

        return Finding(cause, f"{found} {mismatch.text} {why}.\n{advice}".strip(), script, lines)

    def raised(self, cause: str, why: str, outcome: Outcome) -> Finding:
        """The finding for an error that should not have been raised."""
        script = self.script(outcome)
        return Finding(
            cause, f"It raises {execute.described(outcome.error)}\n{why}", script, script.run
        )
