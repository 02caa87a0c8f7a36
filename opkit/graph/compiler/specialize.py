"""The two questions that the compiler asks of an operator's definition, about one call.

`fake_results` asks for its plan: the results' shapes and strides. `specialize_call` asks for its
launches. An eager call asks the same two, so a compiled graph runs the same kernels.
"""

from collections.abc import Sequence
from typing import Any

from opkit.backends.launch import Operand, Schedule
from opkit.core.devices import CPU, Device
from opkit.core.dims import hint
from opkit.core.errors import UndecidedError
from opkit.core.keys import KeySet
from opkit.core.tensor import MOST_AXES, Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import has_known_kernels
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import Definition, Plan, definition_of
from opkit.kernels.patterns.view import View

_MOST_BYTES = 1 << 40
# What code raises where it is given a symbolic length and needs a number, as `range(n)` and `n / 2`
# do. The same code then runs on numbers in each call, so an error with another cause still shows.
NEEDS_NUMBERS = (UndecidedError, TypeError, ValueError)


class Fallback(Exception):
    """The decision to leave a node to the dispatcher, with the reason that the user is shown.

    It passes through operators' code, which catches OpkitErrors, so it is not one.
    """


def known_definition(op: Operator) -> Definition[Plan] | None:
    """The definition that a CPU call would run, or None if a user's kernel would run instead."""
    return definition_of(op) if has_known_kernels(op) else None


def fake_results(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Fake tensors for the results of a call. Raises Fallback if only a run can tell them."""
    definition = known_definition(op)
    if not isinstance(definition, View | Computation):
        raise Fallback(f"{op.name} runs a kernel that was not derived from a definition")
    if op.schema.is_mutable:
        raise Fallback(f"{op.name} writes to an argument")
    stack = op.binder.bind(args, kwargs)
    if isinstance(definition, View):
        if Tag.reads_storage in op.tags:
            raise Fallback(f"{op.name} reads its input's whole storage")
        return tensors_in(definition.any_device(op, KeySet.of("CPU"), stack))
    if kwargs.get("pin_memory") or str(kwargs.get("device") or CPU.name) != CPU.name:
        raise Fallback(f"{op.name} asks for memory other than the CPU's")
    plan = definition.plan(stack)
    if plan.open_axes:
        raise Fallback(f"the shape that {op.name} gives depends on data")
    if plan.masked:
        raise Fallback(f"{op.name} leaves some of its results out")
    for result in plan.results:
        if len(result.lens) > MOST_AXES or hint(result.nbytes) >= _MOST_BYTES:
            raise Fallback(f"no memory holds a result of shape {result.lens}")
    return [FakeTensor.on_cpu(result) for result in plan.results]


def specialize_call(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], device: Device = CPU
) -> tuple[Schedule | None, list[Operand]]:
    """The schedule that an eager call would run, and its operands apart from the results.

    There is no schedule where the device has no kernel, so that the call goes by way of the CPU.
    """
    definition, stack = known_definition(op), op.binder.bind(args, kwargs)
    assert isinstance(definition, Computation)
    call = definition.specialization(stack, device)
    return call.schedule, call.operands(stack)
