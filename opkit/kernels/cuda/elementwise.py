"""A C expression in the loop of elementwise.cuh: every pointwise kernel, and copies and fills."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from opkit.backends.cpu import codegen
from opkit.backends.cpu.codegen import Parameter, Step, c_type
from opkit.core import dtypes
from opkit.core.dtypes import Array, DType
from opkit.core.tensor import Tensor
from opkit.kernels.cuda.programs import blocks_for, launch, stored
from opkit.kernels.cuda.walks import pack_width
from opkit.kernels.walks import Walk, strides_of, walk


class Input(NamedTuple):
    """How the loop reads one: "Stepping", "Repeated" or "Number", as in elementwise.cuh."""

    access: str
    dtype: DType


def run(step: Step, inputs: Sequence[Tensor | Array], out: Tensor) -> None:
    """Fill `out`, which may have any strides. Tensors broadcast to it; a 0-dim array is a number.

    A number has been through its casts already. A tensor is `out` itself or lies apart from it.
    """
    tensors = [out, *(each for each in inputs if isinstance(each, Tensor))]
    over = walk(out.shape, *(strides_of(tensor, out.ndim) for tensor in tensors))
    steps = over.axes[0].strides if over.axes else (1,) * len(tensors)
    width = pack_width(over, {k: tensor for k, tensor in enumerate(tensors) if steps[k]})
    accesses = iter("Stepping" if stride or width == 1 else "Repeated" for stride in steps[1:])
    kinds = tuple(
        Input(next(accesses) if isinstance(x, Tensor) else "Number", x.dtype) for x in inputs
    )
    values = [each if isinstance(each, Tensor) else each.item() for each in inputs]
    packs_each = 2 if width > 1 else 4  # enough bytes in flight to keep the memory busy
    grid, block = blocks_for(over.size, width * packs_each)
    source = generate(step, kinds, out.dtype)
    launch(source, "pointwise", grid, block, out, *values, over, width=width, packs_each=packs_each)


@functools.cache
def generate(step: Step, inputs: tuple[Input, ...], out: DType) -> str:
    """The source, less its settings."""
    parameters, readers, items, operands = [], [], [], 1
    for place, (access, dtype) in enumerate(inputs):
        item = c_type(dtype if access == "Number" else stored(dtype))
        items.append(f"{item} v{place}")
        if access == "Number":
            parameters.append(f"{item} a{place}")
            readers.append(f"ok::Number<{item}>{{a{place}}}")
        else:
            parameters.append(f"const {item}* a{place}")
            readers.append(f"ok::{access}<{item}, {operands}>{{a{place}}}")
            operands += 1
    arguments = [_argument(parameter, inputs[parameter.value]) for parameter in step.parameters]
    result = _cast(f"step0({', '.join(arguments)})", step.result, out, stored(out))
    signature = ", ".join(
        [f"{c_type(stored(out))}* out", *parameters, f"ok::Walk<{operands}> walk"]
    )
    return (
        f'#include "elementwise.cuh"\n\n{codegen.step_function(0, step)}\n'
        f'extern "C" __global__ void pointwise({signature}) {{\n'
        f"  const auto element = []({', '.join(items)}) {{\n    return {result};\n  }};\n"
        f"  ok::map({', '.join(['walk', 'element', 'out', *readers])});\n}}\n"
    )


def _argument(parameter: Parameter, input: Input) -> str:
    name = f"v{parameter.value}"
    return name if input.access == "Number" else _cast(name, input.dtype, *parameter.casts)


def _cast(text: str, *chain: DType) -> str:
    for place, dtype in enumerate(chain):
        if place == 0 or dtype != chain[place - 1]:
            text = f"ok::to<{c_type(dtype)}>({text})"
    return text


def evaluate(out: Tensor, expression: str, dtype: DType, **inputs: Any) -> None:
    """`out` = the expression over the named inputs, which it sees as `dtype`."""
    parameters = tuple(Parameter(name, place, (dtype,)) for place, name in enumerate(inputs))
    run(Step(expression, parameters, dtype, dtype), list(inputs.values()), out)


def fill(out: Tensor, number: Array) -> None:
    """Set every element to a 0-dim array's number."""
    number = dtypes.cast(dtypes.cast(number, out.dtype), dtypes.widened(out.dtype))
    evaluate(out, "x", number.dtype, x=number)


def copy(out: Tensor, source: Tensor) -> None:
    """Between any strides and dtypes on one device. `source` broadcasts, and lies apart."""
    over = walk(out.shape, strides_of(out), strides_of(source, out.ndim))
    dense = [a for a, axis in enumerate(over.axes) if axis.strides[1] == 1 and axis.length >= 16]
    if dense and dense[0] and over.axes[0].strides[0] == 1 and over.axes[0].length >= 16:
        _transpose(out, source, over, dense[0])
    else:
        evaluate(out, "x", out.dtype, x=source)


def _transpose(out: Tensor, source: Tensor, over: Walk, dense_in_source: int) -> None:
    down, across = over.axes[0], over.axes[dense_in_source]
    rest = [axis for a, axis in enumerate(over.axes) if a not in (0, dense_in_source)]
    planes = walk(
        tuple(a.length for a in rest), *(tuple(a.strides[k] for a in rest) for k in (0, 1))
    )
    grid = planes.size * -(-down.length // 32) * -(-across.length // 32)
    shape = down.length, across.length, down.strides[1], across.strides[0]
    common = dtypes.bool_ if source.dtype == dtypes.bool_ else out.dtype
    types = {"In": stored(source.dtype), "Common": common, "Out": stored(out.dtype)}
    launch("transpose.cu", "transpose", grid, (32, 8), out, source, planes, *shape, **types)
