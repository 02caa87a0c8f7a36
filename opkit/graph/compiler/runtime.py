"""The runtime: it runs a program's launches over an arena.

A frame holds the arena and the tensors of one call, like ONNX Runtime's execution frame. Each call
under way has a frame to itself, so several threads can run one program.
"""

import ctypes
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from opkit.backends.launch import Buffer, Operand, Runner, word
from opkit.core.creation import tensor as copy_of
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor, new_tensor
from opkit.graph.compiler.memory import ALIGNMENT
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.execution import needs_dispatcher
from opkit.graph.ir.fake_tensor import has_memory
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import Node, Value


class UnexpectedResult(Exception):
    """A fallback node gave a result that the steps after it were not planned for."""


class Step(NamedTuple):
    """A node, ready to run in any frame."""

    node: Node
    runners: list[tuple[Runner, bool]] | None  # as in a Schedule; None for a fallback node
    allocates: list[tuple[int, TensorDescriptor]]  # the slots outside the arena that it fills
    frees: list[int | Value]  # the slots outside the arena, and other values, last used here


def load_steps(scheduled: GraphSchedule, offsets: Mapping[int, int]) -> list[Step]:
    """Compile every launch. `offsets` has the slots that lie in the arena."""
    schedule, permanent = scheduled.schedule, {*offsets, *scheduled.schedule.constants}

    def transient(values: Iterable[Value]) -> list[int | Value]:
        keys = (scheduled.buffers[v].slot if v in scheduled.buffers else v for v in values)
        return [key for key in dict.fromkeys(keys) if key not in permanent]

    nodes = (*scheduled.steps, *scheduled.graph._all_pushes)
    last = {key: node for node in nodes for key in transient((*node.inputs, *node.outputs))}
    steps = []
    for node in scheduled.steps:
        frees = [key for key in transient((*node.inputs, *node.outputs)) if last[key] is node]
        if node in scheduled.fallbacks:
            steps.append(Step(node, None, [], frees))
            continue
        launches = scheduled.launches[node]
        runners = [(launch.load(schedule.slots), launch.takes_words) for launch in launches]
        made = [(scheduled.buffers[v].slot, scheduled.tensors[v].descriptor) for v in node.outputs]
        made += [(slot, schedule.scratch_slots[slot]) for slot in scheduled.scratch[node]]
        allocates = [(slot, descriptor) for slot, descriptor in made if slot not in permanent]
        steps.append(Step(node, runners, allocates, frees))
    return steps


class Frame:
    """What each slot of the schedule holds. The arena's slots and the constants never change."""

    def __init__(self, scheduled: GraphSchedule, offsets: Mapping[int, int], nbytes: int) -> None:
        self._scheduled = scheduled
        slots = scheduled.schedule.slots
        self._operands: list[Operand] = [0] * len(slots)
        self._words = (ctypes.c_int64 * len(slots))()
        self._unplanned: dict[Value, Tensor] = {}  # the values whose shapes only a run can tell
        self._transient: set[int] = set()  # the slots whose tensors last for this call only
        memory = allocate(CPU, nbytes + ALIGNMENT).buffer
        arena = memory[-memory.ctypes.data % ALIGNMENT :]
        for slot, offset in offsets.items():
            descriptor = slots[slot].descriptor
            storage = Storage(CPU, arena[offset : offset + descriptor.nbytes], descriptor.nbytes)
            self._fill(slot, Tensor(descriptor, storage, 0, "static"))
        for slot, tensor in scheduled.schedule.constants.items():
            self._fill(slot, tensor)
        self._transient.clear()

    def _fill(self, slot: int, tensor: Tensor) -> None:
        self._operands[slot], self._words[slot] = tensor, int(word(tensor))
        self._transient.add(slot)

    def run(self, step: Step) -> None:
        """Run one step, and let go of what no later step needs."""
        node, runners, allocates, frees = step
        if runners is None:
            for value, result in zip(node.outputs, evaluate(node, self.get, CPU.name), strict=True):
                self.put(value, result)
        else:
            for slot, descriptor in allocates:
                self._fill(slot, new_tensor(descriptor, CPU))
            for runner, takes_words in runners:
                runner(self._words if takes_words else self._operands)
        for key in frees:
            if isinstance(key, Value):
                del self._unplanned[key]
            else:
                self._operands[key] = 0

    def put(self, value: Value, tensor: Tensor) -> None:
        """Give an input, or a fallback node's result, its tensor for this call."""
        expected = self._scheduled.tensors.get(value)
        if expected is None:
            self._unplanned[value] = tensor
            return
        if tensor.storage.device is not CPU or (
            tensor.autograd is not None and needs_dispatcher([tensor])
        ):
            raise UnexpectedResult(f"{value.node.label} gives a tensor that is not a plain CPU one")
        if tensor.descriptor.key != expected.descriptor.key:
            if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
                raise UnexpectedResult(
                    f"{value.node.label} does not give the shape inferred for it"
                )
            tensor = copy_of(tensor.numpy())
        self._fill(self._scheduled.buffers[value].slot, tensor)

    def get(self, value: Value) -> Tensor:
        """A value's tensor in this call."""
        expected = self._scheduled.tensors.get(value)
        if expected is None:
            return self._unplanned[value]
        if has_memory(expected):
            return expected
        buffer: Buffer = self._scheduled.buffers[value]
        base = self._operands[buffer.slot]
        assert isinstance(base, Tensor)
        return Tensor(
            expected.descriptor, base.storage, base.offset + buffer.offset, expected.dynamism
        )

    def clear(self) -> None:
        """Let go of this call's tensors."""
        self._unplanned.clear()
        while self._transient:
            self._operands[self._transient.pop()] = 0
