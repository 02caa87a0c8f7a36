"""Scheduling: a lowered graph becomes one list of launches, over one set of memory slots.

Each node is specialized as an eager call would be, and its launches are moved onto the slots of its
values. Memory planning then gives the slots their offsets, and the runtime runs the launches.
"""

from collections.abc import Mapping

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.launch import Buffer, Launch, Operand, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import DType
from opkit.core.errors import OpkitError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused, is_compiled, results_of
from opkit.graph.compiler.specialize import Fallback, specialize_call
from opkit.graph.ir.fake_tensor import FakeTensor, has_memory
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ATEN, CONSTANT, FORWARD, PULL, PUSH, Node, Value, is_a, substituted
from opkit.graph.ir.shapes import NUMBER, static_descriptor
from opkit.kernels.libraries import OPTIMIZED, PORTABLE, current_library, kernel_library
from opkit.kernels.numbers import number_array


class GraphSchedule:
    """`tensors` has a fake tensor for each value of known shape, and a constant's own tensor.

    `steps` are the nodes that compute, in order. A view is not a step: it names part of a storage.
    `fallbacks` has the reason for each step that runs through the dispatcher and allocates its own
    results. Every other step has `launches`, on the slots of `schedule`.

    If one step is large, all use the optimized library. A large step pushes NumPy's code out of the
    CPU's caches, and a small portable call then costs as much as a large loop.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, TensorDescriptor]) -> None:
        self.graph = graph
        self.tensors: dict[Value, Tensor] = {}
        self.steps: list[Node] = []
        self.fallbacks: dict[Node, str] = {}
        for node in graph.nodes:
            if is_a(node, PULL):
                self.tensors[node.outputs[0]] = FakeTensor.on_cpu(inputs[node.name])
            elif is_a(node, CONSTANT):
                self.tensors[node.outputs[0]] = node.attributes["value"].tensor
            elif not is_a(node, PUSH):
                self._add(node)

        self.schedule = Schedule(CPU)
        self._slots: dict[tuple[Storage, DType], tuple[Buffer, int]] = {}
        self.buffers = {value: self._buffer(tensor) for value, tensor in self.tensors.items()}
        self.launches: dict[Node, list[Launch]] = {}
        self.scratch: dict[Node, list[int]] = {}  # the slots that only this step uses
        planned = [node for node in self.steps if node not in self.fallbacks]
        touched = (self.buffers[v] for node in planned for v in (*node.inputs, *node.outputs))
        self.is_optimized = is_compiled(max((buffer.numel for buffer in touched), default=0))
        with kernel_library(OPTIMIZED if self.is_optimized else current_library()):
            for node in planned:
                self._add_launches(node)

    def loop_of(self, node: Node) -> LoopLaunch | None:
        """The generated loop of a pointwise step, if that is all there is to it."""
        launches = self.launches.get(node, [])
        if len(launches) == 1 and Tag.pointwise in node.op.tags:
            return launches[0] if isinstance(launches[0], LoopLaunch) else None
        return None

    def _add(self, node: Node) -> None:
        try:
            results = self._results(node)
        except Fallback as decision:
            self.steps.append(node)
            self.fallbacks[node] = str(decision)
            for value in node.outputs:
                if (descriptor := static_descriptor(value.shape)) is not None:
                    self.tensors[value] = FakeTensor.on_cpu(descriptor)
            return
        self.tensors.update(zip(node.outputs, results, strict=True))
        if all(results[0].storage is not self.tensors[value].storage for value in node.inputs):
            self.steps.append(node)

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
        key, offset = (operand.storage, operand.dtype), int(operand.offset)
        if key not in self._slots:
            add = self.schedule.constant if has_memory(operand) else self.schedule.operand
            self._slots[key] = add(operand), offset
        whole, start = self._slots[key]
        return whole.view([*map(int, operand.shape)], [*map(int, operand.strides)], offset - start)

    def _add_launches(self, node: Node) -> None:
        args, kwargs = substituted((node.arguments, node.attributes), Value, self.tensors.get)
        if isinstance(node.op, Fused):
            own, operands = node.op.specialize(args, as_loop=self.is_optimized), list(args)
        else:
            try:
                own, operands = specialize_call(node.op, args, kwargs)
            except OpkitError:  # the portable kernel raises it when the step runs, as under `run`
                with kernel_library(PORTABLE):
                    own, operands = specialize_call(node.op, args, kwargs)
        schedule = self.schedule
        given = [*map(self._buffer, operands), *(self.buffers[value] for value in node.outputs)]
        launches, slots = len(schedule.launches), len(schedule.slots)
        schedule.extend(own, given)
        self.launches[node] = schedule.launches[launches:]
        added = range(slots, len(schedule.slots))
        self.scratch[node] = [slot for slot in added if slot in schedule.scratch_slots]
