"""Pointwise kernels, copies and fills on CUDA. Each is a generated call of elementwise.cuh."""

import functools
from collections.abc import Sequence

from opkit.backends import sources
from opkit.backends.iterator import TensorIterator, coalesce
from opkit.backends.launch import Buffer, Schedule
from opkit.backends.loop_ir import Loop, c_type, cast, statements, step_function, stored
from opkit.core import dtypes
from opkit.core.dtypes import DType
from opkit.kernels.cuda.launch import SHARED, blocks_for, launch, pack_width

_TRANSPOSE = SHARED / "transpose.cu"
_SIDE = sources.constant(_TRANSPOSE, "side")


def run_loop(schedule: Schedule, loop: Loop, *operands: Buffer) -> None:
    """Add a launch for each of the loop's outputs, which may have any strides.

    The compiler drops the steps that an output does not need.
    """
    inputs, outs = operands[: len(loop.inputs)], operands[len(loop.inputs) :]
    for stored_value, out in zip(loop.outputs, outs, strict=True):
        _launch_loop(schedule, loop._replace(outputs=(stored_value,)), inputs, out)


def _launch_loop(schedule: Schedule, loop: Loop, inputs: Sequence[Buffer], out: Buffer) -> None:
    tensors = [out, *(each for each in inputs if each.home == "device")]
    over = coalesce(out.lens, *(each.broadcast_strides(out.ndim) for each in tensors))
    steps = over.axes[0].strides if over.axes else (1,) * len(tensors)
    width = pack_width(over, {k: each for k, each in enumerate(tensors) if steps[k]})
    stepping = iter("Stepping" if stride or width == 1 else "Repeated" for stride in steps[1:])
    access = tuple(next(stepping) if each.home == "device" else "Number" for each in inputs)
    casts = {k: _host_casts(loop, k) for k, how in enumerate(access) if how == "Number"}
    types = (casts[k][-1] if k in casts else dtype for k, dtype in enumerate(loop.inputs))
    source = generate(loop._replace(inputs=tuple(types)), access)
    packs_each = 2 if width > 1 else 4  # enough bytes in flight to keep the memory busy
    launch(
        schedule,
        *(source, "pointwise", *blocks_for(over.size, width * packs_each)),
        *(out, *inputs, over),
        casts={1 + k: each for k, each in casts.items()},
        width=width,
        packs_each=packs_each,
    )


def _host_casts(loop: Loop, place: int) -> tuple[DType, ...]:
    """The host converts a number, so that x * 2 and x * 2.5 share one kernel."""
    uses = {p.casts for step in loop.steps for p in step.parameters if p.value == place}
    casts = uses.pop() if len(uses) == 1 else (loop.inputs[place],)
    return (*casts, dtypes.widened(casts[-1]))  # a 16-bit float is passed as a float


@functools.cache
def generate(loop: Loop, access: tuple[str, ...]) -> str:
    """The source, less its settings. `access` is "Stepping", "Repeated" or "Number" per input."""
    parameters, readers, elements, operands = [], [], [], 1
    for place, (how, dtype) in enumerate(zip(access, loop.inputs, strict=True)):
        item = c_type(dtype if how == "Number" else stored(dtype))
        elements.append(f"{item} x{place}")
        if how == "Number":
            parameters.append(f"{item} a{place}")
            readers.append(f"ok::Number<{item}>{{a{place}}}")
        else:
            parameters.append(f"const {item}* a{place}")
            readers.append(f"ok::{how}<{item}, {operands}>{{a{place}}}")
            operands += 1
    ((value, out),) = loop.outputs
    body = statements(loop, [f"x{place}" for place in range(len(access))])
    signature = [f"{c_type(stored(out))}* out", *parameters, f"ok::Iterator<{operands}> iterator"]
    return "\n".join(
        [
            '#include "elementwise.cuh"\n',
            *(step_function(number, step) for number, step in enumerate(loop.steps)),
            f'extern "C" __global__ void pointwise({", ".join(signature)}) {{',
            f"  const auto element = []({', '.join(elements)}) {{",
            *(f"    {line}" for line in body),
            f"    return {cast(f'v{value}', out, stored(out))};",
            "  };",
            f"  ok::map({', '.join(['iterator', 'element', 'out', *readers])});\n}}\n",
        ]
    )


def copy(schedule: Schedule, source: Buffer, target: Buffer) -> None:
    """Copy between any strides and dtypes. `source` broadcasts to `target`."""
    over = coalesce(target.lens, target.strides, source.broadcast_strides(target.ndim))
    dense = [a for a, axis in enumerate(over.axes) if axis.strides[1] == 1 and axis.length >= 16]
    if dense and dense[0] and over.axes[0].strides[0] == 1 and over.axes[0].length >= 16:
        _transpose(schedule, source, target, over, dense[0])
    else:
        run_loop(schedule, Loop((source.dtype,), (), ((0, target.dtype),)), source, target)


def _transpose(
    schedule: Schedule, source: Buffer, target: Buffer, over: TensorIterator, dense_in_source: int
) -> None:
    down, across = over.axes[0], over.axes[dense_in_source]
    rest = [axis for a, axis in enumerate(over.axes) if a not in (0, dense_in_source)]
    planes = coalesce([a.length for a in rest], *([a.strides[k] for a in rest] for k in (0, 1)))
    grid = planes.size * -(-down.length // _SIDE) * -(-across.length // _SIDE)
    launch(
        schedule,
        *(_TRANSPOSE, "transpose", grid, (_SIDE, 8), target, source, planes),
        *(down.length, across.length, down.strides[1], across.strides[0]),
        In=stored(source.dtype),
        Common=dtypes.bool_ if source.dtype == dtypes.bool_ else target.dtype,
        Out=stored(target.dtype),
    )
