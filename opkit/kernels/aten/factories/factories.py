"""Operators that make a tensor out of nothing. BackendSelect routes them by their `device`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, SymDim
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, float64, int64
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.layouts import dense_strides, format_order
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.kernels import PROMOTE, DtypeRule, general
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import LIKE_SELF, add_fill, filled, own_shape
from opkit.kernels.cuda.launch import blocks_for, launch
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import Plan
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.patterns.overloads import register

_OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
_FORMAT = "MemoryFormat? memory_format=None"


def _sized(size: list[Dim]) -> Shape:
    return tuple(size)


def _factory(
    name: str,
    arguments: str,
    cuda: Callable[..., None],
    out: str | None = "out",
    dtype: DtypeRule = PROMOTE,
    shape: Callable[..., Shape] = _sized,
    optimized: Callable[..., Any] | None = None,
) -> Callable[[Any], Any]:
    """Its `out=` overload has none of the options: `out` gives the dtype and the device."""
    schema = f"{name}({arguments}, *, {_OPTIONS}) -> Tensor"
    out = out and f"{name.partition('.')[0]}.{out}({arguments}, *, Tensor(a!) out) -> Tensor(a!)"
    kernels: Any = {"cuda": cuda, "optimized": optimized}
    return general(library, schema, dtype, shape, out=out, out_dtype="accumulator", **kernels)


def _specialize_full(schedule: Schedule, strided_out: Buffer, fill_value: Any = 0) -> None:
    add_fill(schedule, strided_out, fill_value, "fill_value")


def _specialize_ones(schedule: Schedule, strided_out: Buffer) -> None:
    _specialize_full(schedule, strided_out, 1)


@_factory("full", "SymInt[] size, Scalar fill_value", _specialize_full, optimized=_specialize_full)
@_factory("zeros", "SymInt[] size", _specialize_full, optimized=_specialize_full)
def full(result: Any, fill_value: Any = 0) -> Array:
    return filled(fill_value, result, "fill_value")


@_factory("ones", "SymInt[] size", _specialize_ones, optimized=_specialize_ones)
def ones(result: Any) -> Array:
    return filled(1, result, "value")


@_factory(
    "scalar_tensor",
    "Scalar s",
    lambda schedule, s, out: add_fill(schedule, out, s, "s"),
    dtype=DtypeRule(operands=()),
    shape=lambda: (),
)
def scalar_tensor(s: Any, result: Any) -> Array:
    """Unlike `full`, it gives float32 whatever kind of number it gets."""
    return filled(s, result, "s")


@general(
    library,
    f"full_like(Tensor self, Scalar fill_value, *, {_OPTIONS}, {_FORMAT}) -> Tensor",
    LIKE_SELF,
    own_shape,
    order=lambda self, memory_format: requested_order(self, memory_format),
    out=f"full_like.out(Tensor self, Scalar fill_value, *, {_FORMAT}, Tensor(a!) out)"
    " -> Tensor(a!)",
    out_dtype="accumulator",
    crosses_devices=True,
    grad={},
    cuda=_specialize_full,
    optimized=_specialize_full,
)
def full_like(fill_value: Any, result: Any) -> Array:
    return filled(fill_value, result, "fill_value")


class _Empty(Computation[Plan]):
    """It launches nothing, since storing an array would touch every page of the new memory."""

    out_dtype = "accumulator"
    has_cuda = True

    def rule(self, values: Stack) -> Plan:
        size, memory_format = tuple(values[0]), values[-1] or "contiguous"
        dtype, why = PROMOTE.common(self.schema, values)
        strides = dense_strides(size, format_order(memory_format, len(size)))
        return Plan((TensorDescriptor(dtype, size, strides=strides),), dtype, why)

    def operand_places(self, library: str, plan: Plan, args: Stack) -> list[int]:
        return []

    def add_launches(
        self, library: str, schedule: Schedule, plan: Plan, args: Stack, outs: list[Buffer]
    ) -> None:
        pass

    def check_out(self, args: Stack) -> None:
        if args[-1] is not None:
            raise InvalidValueError("'memory_format' must be None when 'out' is given.")


register(
    library,
    _Empty(
        f"empty.memory_format(SymInt[] size, *, {_OPTIONS}, {_FORMAT}) -> Tensor",
        None,
        [Tag.uninitialized],
    ),
    out=f"empty.out(SymInt[] size, *, {_FORMAT}, Tensor(a!) out) -> Tensor(a!)",
    in_place=False,
)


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
    return (math.ceil(min((end - start) / step, 2**63)),)  # too long either way, but not infinite


def _range_rule(*operands: str) -> DtypeRule:
    return DtypeRule(NUMBERS, lifts_to=int64, operands=operands)


def _arange_on_cuda(schedule: Schedule, out: Buffer, start: Any = 0, step: Any = 1) -> None:
    if out.dtype not in FLOATS:
        start, step = int(start), int(step)
    wide = float64 if isinstance(start + step, float) else int64
    file, (grid, block) = Path(__file__).with_suffix(".cu"), blocks_for(out.numel)
    launch(
        schedule, file, "arange", grid, block, out, out.numel, start, step, T=out.dtype, Wide=wide
    )


@_factory(
    "arange.start_step",
    "Scalar start, Scalar end, Scalar step=1",
    _arange_on_cuda,
    "start_out",
    _range_rule("start", "end", "step"),
    _count,
)
@_factory("arange", "Scalar end", _arange_on_cuda, "out", _range_rule("end"), _count)
def arange(result: Any, start: Any = 0, step: Any = 1) -> Any:
    if result.dtype not in FLOATS:
        start, step = int(start), int(step)
    return start + step * np.arange(result.lens[0])
