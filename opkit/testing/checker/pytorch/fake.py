"""The check of a fake kernel, which is what `torch.compile` and `torch.export` take shapes from."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from opkit.dispatch.nested import Path, mapped
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case
from opkit.testing.checker.checks.metadata import META, check_promotion
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Finding, Harness
from opkit.testing.checker.pytorch import errors
from opkit.testing.checker.pytorch.memory import tensors_in
from opkit.testing.checker.pytorch.op_info import Returned, TorchObserver, TorchOpInfo
from opkit.testing.checker.pytorch.reproduce import TorchScript
from opkit.testing.checker.reproduce import Script

TOPIC = "the fake (Meta) kernel"
SYMBOLIC = "symbolic sizes"
_MISSING = re.compile("no fake impl registered")


def check_fake(
    harness: Harness, case: Case, example: Case | None = None, is_symbolic: bool = False
) -> None:
    """The fake kernel predicts each result's dtype, shape and device, and its strides.

    It may refuse a call on purpose, unless that is the `example`. Strides have to be right for
    contiguous inputs, and for the example's layout.
    """
    real, info = harness.run(case), harness.info
    assert isinstance(info, TorchOpInfo)
    if real.error or not isinstance(real.observer, TorchObserver):
        return
    topic, script = SYMBOLIC if is_symbolic else TOPIC, TorchScript(info, real)
    on = "With symbolic sizes" if is_symbolic else "On fake tensors"
    try:
        results = _on_fakes(info, real, is_symbolic)
    except Exception as error:
        if why := _excuse(info, error, case is example):
            harness.unchecked.setdefault(topic, why)
            return
        detail = f"{on} it raises {execute.described(error)}\nThe real kernel takes this call."
        raise Finding(META, detail, script, lambda: script.on_fakes(is_symbolic)) from None

    def finding(detail: str, fact: str) -> Finding:
        def lines() -> list[str]:
            fake = script.on_fakes(is_symbolic)
            return [*script.run(), f"expected = {fact}", *fake, f"assert {fact} == expected"]

        return Finding(META, f"{on}, {detail}", script, lines)

    if results.keys() != real.observer.returned.keys():
        found, wanted = (_listed(script, paths) for paths in (results, real.observer.returned))
        detail = f"the tensors are {found}; the real kernel gives {wanted}."
        harness.fail(finding(detail, "torch.utils._pytree.tree_map(torch.is_tensor, result)"))
        return
    for path, fake in results.items():
        name = Script.at(script, path)
        for fact, code, said, given in _differences(fake, real.observer.returned[path]):
            detail = f"{name} has {fact} {said}; the real kernel gives {given}."
            if fact == "strides" and case.layouts and example is None:
                layout = next(iter(case.layouts.values()))
                harness.notes.setdefault(
                    "strides",
                    f"For {layout} inputs, the fake {detail} torch.compile relies on these, "
                    "so mend them if it may see such inputs.",
                )
                continue
            check_promotion(harness, case)  # it may be the real kernel that is wrong
            harness.fail(finding(detail, name + code))
            return
    harness.checked[topic] = None


def _listed(script: Script, paths: dict[Path, Returned] | dict[Path, torch.Tensor]) -> str:
    return ", ".join(Script.at(script, path) for path in paths) or "none"


def _on_fakes(info: TorchOpInfo, real: Outcome, is_symbolic: bool) -> dict[Path, torch.Tensor]:
    values, _ = info.converted(execute.build(info, real.case, "cpu")[0])
    with _quietly():
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

        def fake(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value
            return mode.from_tensor(value, static_shapes=not is_symbolic)

        fakes = {name: mapped(fake, v) if any(tensors_in(v)) else v for name, v in values.items()}
        with mode:
            return dict(tensors_in(info.call(fakes), ("",)))


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a fake kernel's errors. And `data_ptr()` must raise, not give a null pointer."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            yield
    finally:
        logging.disable(before)


def _excuse(info: TorchOpInfo, error: Exception, is_example: bool) -> str | None:
    """Why an error on fake tensors is no fault, if it is none."""
    if isinstance(error, UnsupportedOperatorException) or _MISSING.search(str(error)):
        return "there is none"
    # A composite kernel serves real tensors too, and may need their data.
    is_shared = info.overload is None or info.is_built_in or info.is_composite
    is_refusal = errors.judged(error, False).kind == "refusal" or isinstance(error, AssertionError)
    if is_shared or isinstance(error, NotImplementedError) or (is_refusal and not is_example):
        return execute.described(error)
    return None


def _differences(fake: torch.Tensor, real: Returned) -> Iterator[tuple[str, str, object, object]]:
    """For each fact that differs: its name, the code that reads it, and the two values."""
    if fake.dtype != real.dtype:
        yield "dtype", ".dtype", fake.dtype, real.dtype
    elif fake.ndim != len(real.shape):
        yield "shape", ".ndim", tuple(fake.shape), real.shape
    elif (axis := _first_difference(tuple(fake.shape), real.shape)) is not None:
        yield "shape", f".shape[{axis}]", tuple(fake.shape), real.shape
    elif fake.device.type != real.device.type:
        yield "device", ".device.type", fake.device, real.device
    elif fake.layout == torch.strided and real.strides and 0 not in real.shape:
        pairs = zip(fake.stride(), real.strides, real.shape, strict=True)
        stepped = tuple(mine if length > 1 else theirs for mine, theirs, length in pairs)
        if (axis := _first_difference(stepped, real.strides)) is not None:
            yield "strides", f".stride({axis})", fake.stride(), real.strides


def _first_difference(said: tuple[int, ...], given: tuple[int, ...]) -> int | None:
    """A number that depends on data stands for any. One that follows from the sizes is compared."""
    pairs = enumerate(zip(said, given, strict=True))
    return next((i for i, (a, b) in pairs if not free_unbacked_symbols(a) and a != b), None)
