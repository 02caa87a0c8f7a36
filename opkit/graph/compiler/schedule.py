"""Scheduling: a lowered graph becomes one list of launches, over one set of memory slots.

Each node is specialized as an eager call would be, and its launches are moved onto the slots of its
values. Memory planning then gives the slots their offsets, and the runtime runs the launches.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.cpu.threads import NativeLaunch
from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, CheckLaunch, Launch, Operand, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dtypes import DType
from opkit.core.errors import OpkitError
from opkit.core.shape_env import current
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused, is_compiled, is_fusable, results_of
from opkit.graph.compiler.specialize import NEEDS_NUMBERS, Fallback, specialize_call
from opkit.graph.ir.fake_tensor import FakeTensor, has_memory
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ATEN, CONSTANT, FORWARD, PULL, PUSH, Node, Value, is_a, substituted
from opkit.graph.ir.shapes import NUMBER, dense_descriptor
from opkit.kernels.libraries import OPTIMIZED, current_library, kernel_library
from opkit.kernels.numbers import number_array
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import definition_of


class Check(NamedTuple):
    """A `CheckLaunch`, with the value or the number that each of its buffers is."""

    function: Callable[..., object]
    operands: list[Value | Operand]


def has_cuda_kernel(op: Operator) -> bool:
    definition = definition_of(op)
    return isinstance(op, Fused) or (isinstance(definition, Computation) and definition.has_cuda)


class GraphSchedule:
    """`tensors` has a fake tensor for each value of known shape, and a constant's own tensor.

    `steps` are the nodes that compute, in order. A view is not a step: it names part of a storage.
    There are three kinds of step:

    - one with `launches`, which are native code on the slots of `schedule`, and serve every size.
      Python runs only its `checks`, such as of indices;
    - one of the `fallbacks`, which runs through the dispatcher and allocates its own results;
    - any other is deferred. Python issues its launches, as it does NumPy's and CUDA's, so they are
      looked up once a call has brought its sizes. They write into the same slots.

    If one step is large, all use the optimized library. A large step pushes NumPy's code out of the
    CPU's caches, and a small portable call then costs as much as a large loop.
    """

    def __init__(
        self, graph: Graph, inputs: Mapping[str, TensorDescriptor], device: Device = CPU
    ) -> None:
        self.graph, self.device = graph, device
        self.tensors: dict[Value, Tensor] = {}
        self.steps: list[Node] = []
        self.fallbacks: dict[Node, str] = {}
        for node in graph.nodes:
            if is_a(node, PULL):
                if node.name in inputs:  # a sequence has no descriptor
                    self.tensors[node.outputs[0]] = FakeTensor.on_cpu(inputs[node.name])
            elif is_a(node, CONSTANT):
                self.tensors[node.outputs[0]] = node.attributes["value"].tensor
            elif not is_a(node, PUSH):
                self._add(node)

        self.schedule = Schedule(CPU)
        self._slots: dict[tuple[Storage, DType], tuple[Buffer, int]] = {}
        self.buffers = {value: self._buffer(tensor) for value, tensor in self.tensors.items()}
        self.launches: dict[Node, list[Launch]] = {}
        self.checks: dict[Node, list[Check]] = defaultdict(list)
        self.scratch: dict[Node, list[int]] = {}  # the slots that only this step uses
        self.planned = [node for node in self.steps if node not in self.fallbacks]
        touched = (self.tensors[v] for node in self.planned for v in (*node.inputs, *node.outputs))
        self.is_optimized = device is CPU and is_compiled([each.numel() for each in touched])
        self.library = OPTIMIZED if self.is_optimized else current_library()
        with kernel_library(self.library):
            for node in self.planned if self.is_optimized else ():
                self._add_launches(node)

    def loop_of(self, node: Node) -> LoopLaunch | None:
        """The generated C++ loop of a pointwise step, if that is all there is to it."""
        launches = self.launches.get(node, [])
        if len(launches) == 1 and Tag.pointwise in node.op.tags:
            return launches[0] if isinstance(launches[0], LoopLaunch) else None
        return None

    def is_one_loop(self, node: Node) -> bool:
        """Whether the step is one generated loop, on any device."""
        if self.device is CPU or node in self.fallbacks:
            return self.loop_of(node) is not None
        is_loop = isinstance(node.op, Fused) or (Tag.pointwise in node.op.tags and is_fusable(node))
        return is_loop and len(node.outputs) == 1

    def specialize(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Schedule | None, list[Operand]]:
        """A step's own schedule, and its operands apart from the results.

        There is no schedule where the device has no kernel for the call.
        """
        if isinstance(op, Fused):
            as_loop = self.is_optimized or self.device is not CPU
            return op.specialize(args, as_loop, self.device), list(args)
        return specialize_call(op, args, kwargs, self.device)

    def _add(self, node: Node) -> None:
        try:
            results = self._results(node)
        except Fallback as decision:
            self.steps.append(node)
            self.fallbacks[node] = str(decision)
            for value in node.outputs:
                if (descriptor := dense_descriptor(value.shape)) is not None:
                    self.tensors[value] = FakeTensor.on_cpu(descriptor)
            return
        self.tensors.update(zip(node.outputs, results, strict=True))
        if all(results[0].storage is not self.tensors[value].storage for value in node.inputs):
            self.steps.append(node)
            if self.device is not CPU and not has_cuda_kernel(node.op):
                self.fallbacks[node] = "the operator has no CUDA kernel, so it runs on the CPU"

    def _results(self, node: Node) -> list[Tensor]:
        if any(value not in self.tensors for value in node.inputs):
            raise Fallback("an input has no shape")
        if is_a(node, FORWARD):
            return [self.tensors[node.inputs[0]]]
        if node.dialect != ATEN or not isinstance(node.op, Operator):
            raise Fallback("it is not a call of an operator")
        if any(value.domain == NUMBER for value in node.inputs):
            raise Fallback("it takes a number that another node computes")
        args, kwargs = substituted((node.arguments, node.attributes), Value, self.tensors.get)
        try:
            results = results_of(node.op, args, kwargs)
        except OpkitError as error:  # the dispatcher raises it again when the step runs
            raise Fallback(f"it fails: {error}") from None
        if len(results) != len(node.outputs):
            raise Fallback(f"it has {len(node.outputs)} outputs, but gives {len(results)} tensors")
        return results

    def _buffer(self, operand: Operand) -> Buffer:
        """The first tensor over a storage gets a slot, and later ones are views of that."""
        if not isinstance(operand, Tensor):
            return self.schedule.constant(number_array(operand))
        key, offset = (operand.storage, operand.dtype), cast(int, operand.offset)
        if key not in self._slots:
            add = self.schedule.constant if has_memory(operand) else self.schedule.operand
            self._slots[key] = add(operand), offset
        whole, start = self._slots[key]
        return whole.view(cast(Ints, operand.shape), cast(Ints, operand.strides), offset - start)

    def _add_launches(self, node: Node) -> None:
        """Give the step its native launches, unless it must be deferred."""
        args, kwargs = substituted((node.arguments, node.attributes), Value, self.tensors.get)
        guards = len(current().conditions)
        try:
            own, operands = self.specialize(node.op, args, kwargs)
        except (OpkitError, *NEEDS_NUMBERS):  # a real error is raised again when the step runs
            own = None
        if own is None or not all(isinstance(x, NativeLaunch | CheckLaunch) for x in own.launches):
            current().keep_first(guards)  # they were only for the launches
            return
        schedule = self.schedule
        given = [*map(self._buffer, operands), *(self.buffers[value] for value in node.outputs)]
        launches, slots = len(schedule.launches), len(schedule.slots)
        schedule.extend(own, given)
        self.launches[node] = schedule.launches[launches:]
        values = {id(self.tensors[value]): value for value in node.inputs}
        for check in (each for each in own.launches if isinstance(each, CheckLaunch)):
            read = [operands[buffer.slot] for buffer in check.buffers]
            self.checks[node].append(Check(check.function, [values.get(id(x), x) for x in read]))
        added = range(slots, len(schedule.slots))
        self.scratch[node] = [slot for slot in added if slot in schedule.scratch_slots]
