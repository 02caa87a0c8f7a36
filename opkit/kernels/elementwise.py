"""Loops, copies and fills, for a schedule on any device. Many operators are no more than these."""

import numpy as np

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.iterator import Ints, coalesce
from opkit.backends.launch import Buffer, Schedule
from opkit.backends.loop_ir import Loop, Parameter, Step, single_step
from opkit.core import dtypes
from opkit.core.devices import CPU
from opkit.core.dims import typical
from opkit.core.dtypes import Array, DType
from opkit.kernels.cpu import copy as on_cpu
from opkit.kernels.cuda import elementwise as on_cuda


def run_loop(schedule: Schedule, loop: Loop, *operands: Buffer) -> None:
    """The operands are the loop's inputs, which broadcast, and then its outputs.

    An output is one of the inputs, element for element, or else lies apart from them.
    """
    if not operands[-1].numel:
        return
    if schedule.device is CPU:
        schedule.add(LoopLaunch(loop.name, operands, loop))
    else:
        on_cuda.run_loop(schedule, loop, *operands)


def evaluate(
    schedule: Schedule, out: Buffer, expression: str, dtype: DType, **inputs: Buffer | float | Array
) -> None:
    """Set `out` to a C expression over the named inputs, which it sees as `dtype`."""
    buffers = [
        each if isinstance(each, Buffer) else schedule.constant(np.asarray(each, dtype))
        for each in inputs.values()
    ]
    parameters = tuple(Parameter(name, place, (dtype,)) for place, name in enumerate(inputs))
    step = Step(expression, parameters, dtype, dtype)
    run_loop(schedule, single_step(step, [x.dtype for x in buffers], out.dtype), *buffers, out)


def copy(schedule: Schedule, source: Buffer, target: Buffer) -> None:
    """Broadcast `source` into `target`, converting its dtype. The two lie apart."""
    if not target.numel:
        return
    if schedule.device is CPU:
        on_cpu.copy(schedule, source.expand(target.lens), target)
    else:
        on_cuda.copy(schedule, source, target)


@np.errstate(all="ignore")
def fill(schedule: Schedule, number: Array, target: Buffer) -> None:
    """Set every element to a 0-dim array's number."""
    copy(schedule, schedule.constant(dtypes.cast(number, target.dtype)), target)


def pad(schedule: Schedule, source: Buffer, target: Buffer, befores: Ints, number: Array) -> None:
    """Put `source` into `target`, from `befores` on, and `number` all around it."""
    inside, borders = target, []
    for axis in target.order:
        before, length = befores[axis], source.lens[axis]
        after = target.lens[axis] - before - length
        borders += [inside.narrow(axis, 0, before), inside.narrow(axis, before + length, after)]
        inside = inside.narrow(axis, before, length)
    # Between short rows the borders touch every cache line anyway, so one pass over all is faster.
    # On a GPU, one launch is faster than many.
    rows = coalesce(inside.lens, inside.strides).axes
    is_short = len(rows) > 1 and typical(rows[0].length) < on_cpu.SHORT_ROW
    if (is_short or schedule.device is not CPU) and inside.numel < target.numel:
        borders = [target]
    for border in (each for each in borders if each.numel):
        fill(schedule, number, border)
    copy(schedule, source, inside)


def contiguous(schedule: Schedule, source: Buffer, name: str = "") -> Buffer:
    """A row-major copy in scratch memory. `name` is as in `Schedule.scratch`."""
    target = schedule.scratch(source.dtype, source.lens, name=name)
    copy(schedule, source, target)
    return target


def dense(schedule: Schedule, source: Buffer) -> Buffer:
    """The buffer itself if it is contiguous, or else a copy that is."""
    return source if source.descriptor.is_contiguous else contiguous(schedule, source)


def widened(schedule: Schedule, source: Buffer) -> Buffer:
    """The buffer itself, or a float32 copy if it holds 16-bit floats."""
    wide = dtypes.widened(source.dtype)
    if wide == source.dtype:
        return source
    target = schedule.scratch(wide, source.lens, source.order)
    copy(schedule, source, target)
    return target


def flattened(schedule: Schedule, source: Buffer, *counts: int) -> Buffer:
    """`Buffer.flatten`, of a copy if the strides do not allow it."""
    found = source.flatten(*counts) or contiguous(schedule, source).flatten(*counts)
    assert found is not None
    return found
