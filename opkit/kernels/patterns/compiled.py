"""The optimized kernel of a pointwise definition: its C expression in a generated loop."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.tensor import Tensor, host_array
from opkit.dispatch.binding import Stack
from opkit.kernels.patterns.definition import Plan
from opkit.kernels.patterns.numbers import number_array
from opkit.kernels.patterns.ordering import broadcast_strides
from opkit.kernels.patterns.outputs import Destination
from opkit.kernels.patterns.shortcuts import Fitted

if TYPE_CHECKING:
    from opkit.backends.cpu.codegen import Step
    from opkit.backends.cpu.loops import Launcher

_MOST_LAUNCHERS = 32  # for each plan: one for each descriptor that `out` has had


def launcher(names: list[str], plan: Plan, args: Stack, out: TensorDescriptor) -> "Launcher":
    """The loop for this plan and an output like `out`."""
    launchers = plan.notes.setdefault("launchers", {})
    if (found := launchers.get(out.key)) is None:
        if len(launchers) >= _MOST_LAUNCHERS:
            launchers.clear()
        found = launchers[out.key] = _fit(names, plan, args, out)
    return found  # type: ignore[no-any-return]


def _inputs(plan: Plan, items: Sequence[Any]) -> list[Any]:
    """Of one item for each argument, those of the loop's inputs: no options, nothing absent."""
    return list(itertools.compress(items, plan.notes["casts"]))


def step_of(names: list[str], plan: Plan) -> "Step":
    """The plan's C expression, with the casts of its inputs. CUDA's loop takes it too."""
    from opkit.backends.cpu.codegen import Parameter, Step

    casts = _inputs(plan, plan.notes["casts"])
    parameters = tuple(map(Parameter, _inputs(plan, names), range(len(casts)), casts))
    return Step(plan.notes["c"], parameters, dtypes.widened(plan.common), plan.results[0].dtype)


def _fit(names: list[str], plan: Plan, args: Stack, out: TensorDescriptor) -> "Launcher":
    from opkit.backends.cpu.codegen import Loop
    from opkit.backends.cpu.loops import Launcher

    operands = _inputs(plan, args)
    inputs = [
        arg.descriptor if isinstance(arg, Tensor) else TensorDescriptor(number_array(arg).dtype, ())
        for arg in operands
    ]
    step = step_of(names, plan)
    loop = Loop(tuple(d.dtype for d in inputs), (step,), ((len(inputs), out.dtype),))
    shape: Any = out.lens
    strides: Any = [
        [stride * d.dtype.itemsize for stride in broadcast_strides(d, len(shape))]
        for d in (*inputs, out)
    ]
    numbers = [place for place, arg in enumerate(operands) if not isinstance(arg, Tensor)]
    return Launcher(loop, shape, strides, numbers)


def fitted(names: list[str], plan: Plan, args: Stack, out: TensorDescriptor) -> Fitted:
    """The loop, compiled, so that nothing can fail once `out` has been resized."""
    launch = launcher(names, plan, args, out)
    launch.prepare()
    places = (*_inputs(plan, range(len(args))), len(args))
    return Fitted("optimized", launch, places, in_place=True)


def run(names: list[str], plan: Plan, args: Stack, to: Destination) -> Sequence[Tensor]:
    """Compute straight into the destination, unless that would overwrite input not yet read."""
    if to.outs and _would_clobber(to.outs[0], to.descriptors[0], args):
        (temporary,) = run(names, plan, args, Destination(plan.results))
        return to.store([host_array(temporary)], CPU)
    if plan.results[0].numel == 0:
        return to.tensors(CPU)
    kernel = fitted(names, plan, args, to.descriptors[0])
    results = to.tensors(CPU)
    kernel.fill(*kernel.operands(args, results))
    return results


def _would_clobber(out: Tensor, descriptor: TensorDescriptor, args: Stack) -> bool:
    """Whether `out` shares memory with an input, other than element for element."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.storage.may_overlap(out.storage):
            if descriptor is not out.descriptor:
                return True
            same_place = arg.storage is out.storage and arg.offset == out.offset
            if same_place and arg.descriptor == descriptor:
                continue
            if np.may_share_memory(host_array(arg), host_array(out)):
                return True
    return False
