"""Executing one case: its results, its effect on memory, and what its error means."""

import dis
import time
import traceback
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from opkit.backends import parameters
from opkit.backends.cpu.cache import working_compiler
from opkit.backends.cuda.kernel import BlockSizeError
from opkit.backends.faults import KernelFault
from opkit.core.dtypes import Array
from opkit.core.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    ErrorCode,
    ExportError,
    OpkitError,
)
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.nested import Path, located
from opkit.dispatch.operator import Operator
from opkit.testing.allocator import guarded_memory
from opkit.testing.checker import cases
from opkit.testing.checker.cases import Case, StridedData
from opkit.testing.checker.coverage import KernelInfo
from opkit.testing.checker.op_info import Observer, OpInfo

FILL = 65  # the byte in new memory, and the number in `out`, before a call


ErrorKind: TypeAlias = Literal["refusal", "ambiguous", "crash"]


@dataclass(eq=False)
class JudgedError(Exception):
    """An error from a PyTorch operator, with what its adapter makes of it."""

    error: Exception
    kind: ErrorKind
    refuses_layout: bool = False
    is_alias: bool = False  # PyTorch itself saw a result alias an input
    reduces_nothing: bool = False  # it asked for the maximum, or the like, of a whole empty tensor


class Operand(NamedTuple):
    """A tensor that was passed. Its path starts with the argument's name."""

    path: Path
    tensor: Tensor
    before: StridedData


class Result(NamedTuple):
    """A value that was returned or written. Its path starts with "", or the argument's name."""

    path: Path
    values: Array
    tensor: Tensor | None  # None for a plain number or an array


@dataclass
class Outcome:
    case: Case  # with its `out` arguments
    operands: list[Operand] = field(default_factory=list)
    returned: object = None
    results: list[Result] = field(default_factory=list)
    error: Exception | None = None
    observer: Observer = field(default_factory=lambda: Observer(FILL))
    seconds: float = 0
    kernels: set[KernelInfo] = field(default_factory=set)  # those that ran

    @property
    def arrays(self) -> list[Array]:
        return [result.values for result in self.results]


def build(info: OpInfo, case: Case, device: str) -> tuple[dict[str, object], list[Operand]]:
    """The arguments of the call, in new tensors."""
    operands: list[Operand] = []

    def made(value: object, path: Path) -> object:
        if isinstance(value, list):
            return [made(item, (*path, place)) for place, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: made(item, (*path, key)) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        before = place(info, case, path[0], value)
        # On meta, a length that depends on data is a symbol, which no static `out` can have.
        to_resize = path[0] in info.outs and (not value.size or device == "meta")
        tensor = before.tensor(device, "unbound" if to_resize else "static")
        operands.append(Operand(path, tensor, before))
        return tensor

    values = {name: made(value, (name,)) for name, value in case.args.items()}
    if not operands and values.get("device", "") is None:  # a factory
        values["device"] = device
    return values, operands


def place(info: OpInfo, case: Case, name: str, values: Array) -> StridedData:
    filler = cases.ROUND_OUTPUTS if name in info.written else cases.BETWEEN_INPUTS
    layout = case.layouts.get(name, cases.CONTIGUOUS) if values.size else cases.CONTIGUOUS
    return cases.lay_out(values, layout, filler)


def run(info: OpInfo, case: Case, device: str, fill: int = FILL) -> Outcome:
    """Make the call on new tensors, so that the kernel cannot change the case's own arrays."""
    if info.outs:
        case = case.changed(lambda name, a: np.full_like(a, fill) if name in info.outs else a)
    outcome = Outcome(case, observer=info.observer(fill))
    try:
        with guarded_memory(fill, device):
            values, outcome.operands = build(info, case, device)
            start = time.perf_counter()
            try:
                outcome.returned = info.observed_call(values, outcome.observer)
                outcome.seconds = time.perf_counter() - start
            except Exception as error:
                outcome.error = error
    except AssertionError as damage:
        outcome.observer.overrun = str(damage)
    if outcome.error is None:
        outcome.results = results_of(outcome.returned, info, outcome.operands)
    return outcome


def results_of(returned: object, info: OpInfo, operands: list[Operand]) -> list[Result]:
    """What it wrote to `out` or in place, then whatever else it returned."""
    written = [each for each in operands if each.path[0] in info.written]
    found: list[tuple[Path, object]] = [(each.path, each.tensor) for each in written]
    found += [
        (path, value)
        for path, value in _leaves(returned, ("",))
        if all(value is not each.tensor for each in written)
    ]
    return [
        Result(path, _values(value), value)
        if isinstance(value, Tensor)
        else Result(path, np.array(value), None)
        for path, value in found
    ]


def _leaves(value: object, path: Path) -> list[tuple[Path, object]]:
    if isinstance(value, list | tuple):
        return [leaf for i, item in enumerate(value) for leaf in _leaves(item, (*path, i))]
    if isinstance(value, Tensor | np.ndarray | np.generic | int | float):
        return [(path, value)]
    return list(located(value, path))


def _values(tensor: Tensor) -> Array:
    return np.empty(0) if tensor.device == "meta" else untracked(tensor).numpy()


def fault_in(error: BaseException | None) -> OpkitError | None:
    """The error, or one that led to it, if it is a fault on any call, valid or not."""
    if error is None or isinstance(error, KernelFault):
        return error
    if isinstance(error, CompileError):
        return None if str(error).endswith(f"compiler: {working_compiler()}") else error
    if isinstance(error, DeviceError):
        # That a device lacks its compiler, or cannot share memory, is not the kernel's doing.
        is_sharing = _frames(error)[-1].f_code is Tensor.__dlpack_device__.__code__
        return None if is_sharing or error.code == ErrorCode.NotSupported else error
    if isinstance(error, BlockSizeError):
        return error  # the launch was not written for more than one block
    cause = fault_in(error.__cause__ or error.__context__)
    return None if isinstance(cause, DeviceError) else cause


def cause_of(fault: OpkitError) -> str:
    """The `cause` of what `fault_in` found."""
    if isinstance(fault, KernelFault):
        return "kernel fault"
    if isinstance(fault, CompileError):
        return "does not compile"
    return "wrong device" if isinstance(fault, DeviceError) else "block too large"


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def refuses_layout(error: Exception) -> bool:
    """Whether the error refuses a layout on purpose, as a launcher and DLPack do."""
    if isinstance(error, JudgedError):
        return error.refuses_layout
    module = _frames(error)[-1].f_globals.get("__name__", "") if error.__traceback__ else ""
    is_deliberate = module == parameters.__name__ or not module.startswith("opkit.")
    how = error_kind(error)
    return (
        isinstance(error, ExportError) or how == "refusal" or (how == "ambiguous" and is_deliberate)
    )


def error_kind(error: Exception) -> ErrorKind:
    """How a call failed.

    "refusal": the operator or its rules raised an opkit error. "ambiguous": its code raised a plain
    ValueError or the like, or an operator that it calls refused. "crash": anything else.
    """
    if isinstance(error, JudgedError):
        return error.kind
    frames = _frames(error)
    if isinstance(error, OpkitError):
        if fault_in(error) or (frames and _is_misuse(error, frames[-1])):
            return "crash"
        depth = sum(frame.f_code is Operator.dispatch.__code__ for frame in frames)
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        through_tensor = {"opkit.variants.methods", "opkit.core.tensor", "opkit.kernels.indexing"}
        return "ambiguous" if depth > 1 or through_tensor & set(modules) else "refusal"
    if not frames or not isinstance(error, ValueError | TypeError | NotImplementedError):
        return "crash"
    in_numpy = frames[-1].f_globals.get("__name__", "").startswith("numpy")
    return "ambiguous" if is_raised_on_purpose(error) and not in_numpy else "crash"


def is_raised_on_purpose(error: Exception) -> bool:
    """Whether it comes from a `raise` or an `assert` statement."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_misuse(error: OpkitError, frame: FrameType) -> bool:
    """The checker's arguments fit the schema, so a type error in opkit is the kernel's doing."""
    homes = ("opkit.dispatch", "opkit.core.creation")
    return isinstance(error, ArgumentError) and frame.f_globals.get("__name__", "").startswith(
        homes
    )


def refusal(error: Exception) -> str:
    """A few words for the report on why a call was not accepted."""
    name = type(error.error if isinstance(error, JudgedError) else error).__name__
    return "refused" if error_kind(error) != "crash" else f"it raises {name}"


def described(error: Exception | None) -> str:
    """An error's type and first line. A compiler's or a kernel fault's message is kept whole."""
    if isinstance(error, JudgedError):
        return described(error.error)
    if isinstance(error, CompileError | KernelFault):
        return f"{type(error).__name__}: {error}"
    line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {line[:200]}".removesuffix(": ")
