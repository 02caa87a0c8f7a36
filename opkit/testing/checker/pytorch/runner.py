"""Checking a PyTorch operator: the usual stages, with PyTorch's autograd and fake tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from opkit.core.errors import ArgumentError, DeviceError
from opkit.core.locks import cached_property
from opkit.dispatch.nested import Path
from opkit.testing.checker import execute, generate, suites
from opkit.testing.checker.cases import Case
from opkit.testing.checker.checks import sizes
from opkit.testing.checker.checks.memory import ALIAS
from opkit.testing.checker.checks.metadata import PROMOTION
from opkit.testing.checker.checks.values import NAN
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Harness, Recording
from opkit.testing.checker.op_info import Example, OpInfo
from opkit.testing.checker.pytorch import fake, gradients, memory, schemas
from opkit.testing.checker.pytorch.op_info import TorchOpInfo, copied
from opkit.testing.checker.pytorch.reproduce import TorchScript
from opkit.testing.checker.runner import OverloadCheck, Stage
from opkit.testing.checker.shrink import run_checks

_TOPICS = ("tails", "strides", "storage offsets", "empty tensors", "rank 0", "NaN", "gradients")
_BACKENDS = ("CPU", "CUDA", "MPS", "XPU")
# Past the 32,768 elements from which PyTorch's CPU kernels use several threads.
_SWEEP = sizes.Sweep((32, 256, 1024, 4096, 16384, 65536), 2, 140_000)


def plan(op: object, examples: list[Example], device: str) -> list[tuple[OpInfo, Case | None]]:
    """Each overload with each example that fits it, or with None if none does."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, type) and issubclass(op, torch.autograd.Function):
        op = op.apply
    assert callable(op)
    targets: Sequence[Callable[..., object]] = [op]
    if isinstance(op, OpOverloadPacket):
        name = op._qualified_op_name
        found = [*schemas.overloads(name), *schemas.overloads(f"{name}_")]
        targets = sorted(found, key=lambda each: each._schema.is_mutable) or targets
    fitting: list[tuple[OpInfo, Case | None]] = []
    for number, example in enumerate(examples):
        errors = []
        for target in targets:
            try:
                info = _info(target, example, device)
                fitting.append((info, info.bind(example)))
            except ArgumentError as error:
                errors.append(error)
        if len(errors) == len(targets):
            raise errors[0].within(f"check_op: example {number} does not fit")
    rest = [each for each in targets if all(each is not info.function for info, _ in fitting)]
    return [*fitting, *((_info(target, None, device), None) for target in rest)]


def _info(target: Callable[..., object], example: Example | None, device: str) -> TorchOpInfo:
    if isinstance(target, OpOverload):
        schema = schemas.operator_schema(target)
    else:
        schema = schemas.function_schema(target, example and copied(example))
    elsewhere = [t.device for _, t in memory.tensors_in(example) if not (t.is_cpu or t.is_meta)]
    try:
        chosen = torch.empty(0, device=elsewhere[0] if elsewhere else device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = execute.described(error)
        raise DeviceError(
            f"check_op: PyTorch cannot use the device {device!r}: {problem}"
        ) from None
    if chosen.type == "meta":
        raise DeviceError(f"check_op: 'device' must hold data, which {device!r} does not.")
    return TorchOpInfo(target, schema, chosen)


class TorchHarness(Harness):
    info: TorchOpInfo
    has_fake = False

    def script(self, outcome: Outcome) -> TorchScript:
        return TorchScript(self.info, outcome)

    def is_native(self, case: Case) -> bool:
        return True  # there is no telling what its kernel is written in

    def check_fake(self, case: Case) -> None:
        """Later: on odd calls, a fault of the real kernel often makes the fake one differ too."""
        self.for_the_fake[case] = None

    @cached_property
    def for_the_fake(self) -> dict[Case, None]:
        return {}

    def hold_results(self, case: Case) -> Callable[[], dict[Path, bytes]]:
        if self.info.is_built_in:
            return dict
        values, _ = self.info.converted(execute.build(self.info, self.run(case).case, "cpu")[0])
        held = dict(memory.tensors_in(self.info.call(values), ("",)))
        return lambda: {path: memory.bits(tensor) for path, tensor in held.items()}

    def record(self, case: Case, path: Path) -> Recording:
        return gradients.record(self, case, path)


class _Calls(TorchFunctionMode):
    """Lists the PyTorch functions that are called, less those that they call in turn."""

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., object], object]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.calls.append((func, func(*args, **kwargs or {})))
        return self.calls[-1][1]


class TorchCheck(OverloadCheck):
    info: TorchOpInfo
    harness_class = TorchHarness

    def stages(self) -> list[Stage]:
        stages = super().stages()
        stages.insert(stages.index(suites.empty), self._fake_on_the_example)
        stages.insert(stages.index(suites.special_values), suites.assumed_dtype)
        if not self.info.is_built_in:
            stages.insert(stages.index(suites.other_dtypes), gradients.strided_gradients)
        return stages

    def run(self, earlier: Sequence[OverloadCheck]) -> None:
        with self.info.isolated():
            super().run(earlier)

    def prepare(self, harness: Harness) -> None:
        """Find out what kind of callable this is, and so what it has promised."""
        assert isinstance(harness, TorchHarness)
        info = self.info
        harness.has_fake = info.overload is not None or (info.is_built_in and not info.module)
        if info.is_built_in:
            why = "PyTorch's own operators define the rules, and this one is an exception."
            harness.excuses |= dict.fromkeys((NAN, PROMOTION, suites.RANK_0_SHAPE), why)
            if info.overload is None or info.is_composite:
                harness.excuses[ALIAS] = "PyTorch lets its composite operators return their inputs."
        elif info.overload is None:
            case = self.example or next(generate.first_calls(harness))
            if harness.accepts(case):
                self._look_inside(harness, case)
        if not harness.has_fake:
            harness.unchecked[fake.TOPIC] = "only a registered operator has one"
        if info.module and any(p.requires_grad for p in info.module.parameters()):
            harness.unchecked["the gradients of its parameters"] = "they are not arguments"

    def _look_inside(self, harness: TorchHarness, case: Case) -> None:
        """A function may be a view, or only a wrapper of one operator, as a lambda often is."""
        info, outcome = self.info, harness.run(case)
        aliases = [
            (result.tensor.descriptor, result.tensor.offset)
            == (operand.tensor.descriptor, operand.tensor.offset)
            for result in outcome.results
            for operand in outcome.operands
            if result.tensor is not None and result.tensor.storage is operand.tensor.storage
        ]
        values, _ = info.converted(execute.build(info, outcome.case, "cpu")[0])
        with memory.GuardedMemory(execute.FILL), _Calls() as watch:
            returned = info.call(values)
        if len(watch.calls) == 1 and watch.calls[0][1] is returned and not info.module:
            harness.has_fake = True
            info.passes_errors_on = info.is_pytorchs(watch.calls[0][0])
        if (aliases or info.passes_errors_on) and not any(aliases):
            harness.excuses[ALIAS] = "A function has no schema to say whether a view is meant."

    def compare_the_rest(self, baseline: Harness, earlier: Sequence[OverloadCheck]) -> None:
        assert isinstance(baseline, TorchHarness)
        info = self.info
        if baseline.has_fake:
            self._check_fake(baseline)
        sweep = sizes.SHORT if info.is_built_in else _SWEEP
        sizes.check_sizes(baseline, self.main, sweep if info.device.type == "cpu" else sizes.FULL)
        if baseline.reference and not (info.is_built_in or baseline.is_elementwise):
            sizes.check_long_16_bit_sums(baseline, self.main)
        if info.has_unguarded_result:
            why = "their memory does not come from torch.empty or its kin"
            baseline.unchecked["guard zones round its new results"] = why
        if not baseline.run(self.main).results:
            baseline.unchecked["its results"] = "it returns no tensors or numbers"
        for topic in _TOPICS:
            if topic != "gradients" or not any("gradient for" in t for t in baseline.unchecked):
                baseline.unchecked.setdefault(topic, "it takes no call that would test that")

    def _check_fake(self, harness: TorchHarness) -> None:
        run_checks(harness, [*harness.for_the_fake], fake.check_fake)
        shapes = [array.shape for _, array in self.main.arrays()]
        if len(shapes) == 1:  # a square example would hide axes that are swapped
            unequal = generate.shaped(harness, self.main, tuple(range(2, 2 + len(shapes[0]))))
            run_checks(harness, [unequal], fake.check_fake)
        if not self.info.is_built_in:
            run_checks(harness, generate.layouts(harness, self.main), fake.check_fake)

    def _fake_on_the_example(self, harness: Harness, main: Case) -> None:
        assert isinstance(harness, TorchHarness)
        given = self.example or main
        for is_symbolic in (False, True) if harness.has_fake else ():
            check = partial(fake.check_fake, example=given, is_symbolic=is_symbolic)
            run_checks(harness, [given], check)

    def other_kernels(self) -> tuple[list[str], dict[str, str]]:
        info = self.info
        own = torch._C._dispatch_key_for_device(info.device.type)
        why = f"the tensors were on {str(info.device)!r}; give an example on its device"
        keys = [key for key in _BACKENDS if info.has_kernel(key) and not info.is_built_in]
        not_run = {f"the {key} kernel": why for key in keys if key != own}
        return [f"the {own} kernel"] if self.baseline else [], not_run
