"""Operators that make a tensor out of nothing. BackendSelect routes them by their `device`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import Device
from opkit.core.dims import Dim, Shape, SymDim
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, float64, int64
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.layouts import dense_strides, format_order
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.kernels import PROMOTE, DtypeRule, general
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copies import LIKE_SELF, fill_on_cuda, filled, fit_fill, own_shape
from opkit.kernels.cuda.programs import blocks_for, launch
from opkit.kernels.patterns.definition import Plan
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.patterns.outputs import Destination
from opkit.kernels.patterns.overloads import Computation, register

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


def _full_on_cuda(strided_out: Tensor, fill_value: Any = 0) -> None:
    fill_on_cuda(strided_out, fill_value, "fill_value")


def _fit_full(out: Any, fill_value: Any = 0) -> Any:
    return fit_fill(out, fill_value, "fill_value")


@_factory("full", "SymInt[] size, Scalar fill_value", _full_on_cuda, optimized=_fit_full)
@_factory("zeros", "SymInt[] size", _full_on_cuda, optimized=_fit_full)
def full(result: Any, fill_value: Any = 0) -> Array:
    return filled(fill_value, result, "fill_value")


@_factory(
    "ones",
    "SymInt[] size",
    lambda strided_out: _full_on_cuda(strided_out, 1),
    optimized=lambda out: _fit_full(out, 1),
)
def ones(result: Any) -> Array:
    return filled(1, result, "value")


@_factory(
    "scalar_tensor",
    "Scalar s",
    lambda s, out: fill_on_cuda(out, s, "s"),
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
    cuda=_full_on_cuda,
    optimized=_fit_full,
)
def full_like(fill_value: Any, result: Any) -> Array:
    return filled(fill_value, result, "fill_value")


class _Empty(Computation):
    """It has no NumPy kernel, since storing an array would touch every page of the new memory."""

    out_dtype = "accumulator"
    has_cuda = True

    def rule(self, values: list[Any]) -> Plan:
        size, memory_format = tuple(values[0]), values[-1] or "contiguous"
        dtype, why = PROMOTE.common(self.schema, values)
        strides = dense_strides(size, format_order(memory_format, len(size)))
        return Plan((TensorDescriptor(dtype, size, strides=strides),), dtype, why)

    def run(self, plan: Plan, args: Stack, to: Destination, device: Device) -> Sequence[Tensor]:
        if to.outs and args[-1] is not None:
            raise InvalidValueError("'memory_format' must be None when 'out' is given.")
        return to.tensors(device)

    run_cuda = run


register(
    library,
    _Empty(f"empty.memory_format(SymInt[] size, *, {_OPTIONS}, {_FORMAT}) -> Tensor", None),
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


def _arange_on_cuda(out: Tensor, start: Any = 0, step: Any = 1) -> None:
    if out.dtype not in FLOATS:
        start, step = int(start), int(step)
    wide = float64 if isinstance(start + step, float) else int64
    count = int(out.shape[0])
    launch(
        "factories.cu",
        "arange",
        *blocks_for(count),
        out,
        count,
        start,
        step,
        T=out.dtype,
        Wide=wide,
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
