"""Factories of evenly spaced numbers: `arange`, `linspace` and `logspace`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, SymDim
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, float64, int64
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, composite, general
from opkit.kernels.aten import ConcreteDescriptor, Scalar, library
from opkit.kernels.aten.copy.copy import OPTIONS, scalar_array
from opkit.kernels.aten.factories.factories import factory
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.cuda.launch import blocks_for, launch
from opkit.kernels.typed import aten


def _count(end: Any, dtype: DType | None, start: Any = 0, step: Any = 1) -> Shape:
    given = f"start {start}, end {end} and step {step}"
    if any(isinstance(n, float) and not math.isfinite(n) for n in (start, end, step)):
        raise InvalidValueError(f"a range needs finite numbers, found {given}.")
    require(end >= start if step >= 0 else end <= start, f"with {given}, the end is never reached.")
    if dtype is int64:  # PyTorch counts in integers for this dtype alone
        start, end, step = (int(n) if isinstance(n, float) else n for n in (start, end, step))
    if step == 0:
        raise InvalidValueError(f"a range needs a step that is not 0 in its dtype, found {given}.")
    if not any(isinstance(n, float) for n in (start, end, step)):
        return (-((start - end) // step),)
    if isinstance(start, SymDim) or isinstance(end, SymDim):
        raise UndecidedError(f"a range with a symbolic end must be of ints, found {given}.")
    # The limit keeps an infinite quotient from reaching `ceil`. Such a length is refused later.
    return (math.ceil(min((end - start) / step, 2**63)),)


def _range_rule(*operands: str) -> DtypeRule:
    return DtypeRule(NUMBERS, lifts_to=int64, operands=operands)


def _arange_on_cpu(schedule: Schedule, out: Buffer, start: float = 0, step: float = 1) -> None:
    if out.dtype != int64 or isinstance(start, float | bool) or isinstance(step, float | bool):
        raise Declined("the optimized kernel counts in int64 alone")
    kernel = cpu.kernel(Path(__file__).with_suffix(".cpp"), "arange")
    cpu.launch(schedule, kernel, out.numel, out, start, step)


def _arange_on_cuda(schedule: Schedule, out: Buffer, start: float = 0, step: float = 1) -> None:
    if out.dtype not in FLOATS:
        start, step = int(start), int(step)
    wide = float64 if isinstance(start + step, float) else int64
    file, (grid, block) = Path(__file__).with_suffix(".cu"), blocks_for(out.numel)
    launch(
        schedule, file, "arange", grid, block, out, out.numel, start, step, T=out.dtype, Wide=wide
    )


@factory(
    "arange.start_step",
    "Scalar start, Scalar end, Scalar step=1",
    _arange_on_cuda,
    "start_out",
    _range_rule("start", "end", "step"),
    _count,
    _arange_on_cpu,
)
@factory("arange", "Scalar end", _arange_on_cuda, "out", _range_rule("end"), _count, _arange_on_cpu)
def arange(result: ConcreteDescriptor, start: float = 0, step: float = 1) -> Array:
    if result.dtype not in FLOATS:
        start, step = int(start), int(step)
    return start + step * np.arange(result.lens[0])


@composite(library, f"arange.start(Scalar start, Scalar end, *, {OPTIONS}) -> Tensor", out=None)
def arange_from(
    start: Scalar, end: Scalar, dtype: DType | None, device: str | None, pin_memory: bool | None
) -> Tensor:
    return aten.arange.start_step(start, end, dtype=dtype, device=device, pin_memory=pin_memory)


def _spaced_shape(start: object, end: object, steps: int) -> Shape:
    for name, bound in (("start", start), ("end", end)):
        if isinstance(bound, TensorDescriptor):
            require(not bound.lens, f"'{name}' must be 0-dim, found shape {bound.lens}.")
    require(steps >= 0, f"'steps' must not be negative, found {steps}.")
    return (steps,)


def _bounds(start: Array | Scalar, end: Array | Scalar, dtype: DType) -> list[Array]:
    """In float64, after they are rounded to the result's dtype as in PyTorch."""
    return [
        scalar_array(x.item() if isinstance(x, np.ndarray) else x, dtype, name).astype(float64)
        for name, x in (("start", start), ("end", end))
    ]


def linspace(start: Array | Scalar, end: Array | Scalar, result: ConcreteDescriptor) -> Array:
    """The second half counts back from `end`, so both ends are exact."""
    first, last = _bounds(start, end, result.dtype)
    places, intervals = np.arange(result.numel), max(result.numel - 1, 1)
    step = (last - first) / intervals
    is_early = places < max(result.numel // 2, 1)
    found: Array = np.where(is_early, first + step * places, last - step * (intervals - places))
    return found


def logspace(
    start: Array | Scalar, end: Array | Scalar, base: float, result: ConcreteDescriptor
) -> Array:
    powers: Array = base ** linspace(start, end, result)
    return powers


for _kernel, _base in ((linspace, ""), (logspace, ", float base=10.")):
    for _kinds in ("Scalar_Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"):
        _arguments = "{} start, {} end, int steps".format(*_kinds.split("_")) + _base
        _overload, _out = (f".{_kinds}", f"{_kinds}_out") if "Tensor" in _kinds else ("", "out")
        general(
            library,
            f"{_kernel.__name__}{_overload}({_arguments}, *, {OPTIONS}) -> Tensor",
            DtypeRule(NUMBERS, operands=()),
            _spaced_shape,
            out=f"{_kernel.__name__}.{_out}({_arguments}, *, Tensor(a!) out) -> Tensor(a!)",
            out_dtype="accumulator",
            grad={},
        )(_kernel)
