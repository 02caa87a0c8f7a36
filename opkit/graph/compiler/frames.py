"""A frame: one arena, and each step bound to it. A call borrows a frame, so threads share none."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from opkit.core.creation import tensor as copy_of
from opkit.core.devices import CPU
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.caller import needs_dispatcher
from opkit.graph.compiler.fused import Fused
from opkit.graph.compiler.layout import Layout
from opkit.graph.compiler.memory import ALIGNMENT
from opkit.graph.compiler.placeholders import results_of
from opkit.graph.evaluation import evaluate
from opkit.graph.nodes import Node, Value, substituted
from opkit.kernels.libraries import current_library, kernel_library

Action: TypeAlias = Callable[[], object]

_MOST_STAGED = 1 << 16  # bytes: to copy so few costs less than to bind a step again


class Unforeseen(Exception):
    """A node that runs as it is gave a result that the steps after it were not planned for."""


class Frame:
    """A step that touches only constants and the arena is bound once, and costs one Python call.

    Inputs, outputs and what kept nodes touch are new in each call, and their steps are bound each
    time. Small inputs and outputs are staged instead: copied to or from memory of the frame's own.
    """

    def __init__(self, layout: Layout, offsets: Mapping[Storage, int], nbytes: int) -> None:
        self.layout = layout
        memory = allocate(CPU, nbytes + ALIGNMENT).buffer
        arena = memory[-memory.ctypes.data % ALIGNMENT :]
        self._planned = {
            storage: Storage(CPU, arena[offset : offset + storage.nbytes], storage.nbytes)
            for storage, offset in offsets.items()
        }
        self._planned |= {storage: allocate(CPU, storage.nbytes) for storage in _staged(layout)}
        # In this call: for a placeholder's storage, the real one and how far offsets move in it;
        # for a value that has no placeholder, its tensor.
        self.live: dict[Hashable, Any] = {}
        last = {key: node for node in layout.steps for key in self._passing(node)}
        for push in layout.graph.pushes:
            last.update(dict.fromkeys(self._passing(push), push))
        self.actions = [
            self._action(node, [key for key in self._passing(node) if last[key] is node])
            for node in layout.steps
        ]

    def _passing(self, node: Node) -> list[Hashable]:
        """The keys in `live` that the node touches."""
        keys: dict[Hashable, None] = {}
        for value in (*node.inputs, *node.outputs):
            if (tensor := self.layout.tensors.get(value)) is None:
                keys[value] = None
            elif tensor.storage.buffer is None and tensor.storage not in self._planned:
                keys[tensor.storage] = None
        return list(keys)

    def put(self, value: Value, tensor: Tensor) -> None:
        """Give an input, or a kept node's result, its tensor for this call."""
        expected = self.layout.tensors.get(value)
        if expected is None:
            self.live[value] = tensor
            return
        if tensor.storage.device is not CPU or (
            tensor.autograd is not None and needs_dispatcher([tensor])
        ):
            raise Unforeseen(f"{value.node.label} gives a tensor that is not a plain CPU one")
        if tensor.descriptor.key != expected.descriptor.key:
            if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
                raise Unforeseen(f"{value.node.label} does not give the shape inferred for it")
            tensor = copy_of(tensor.numpy())
        shift = tensor.offset - expected.offset
        if (stage := self._planned.get(expected.storage)) is None:
            self.live[expected.storage] = tensor.storage, shift
        else:
            start = shift * tensor.dtype.itemsize
            stage.buffer[:] = tensor.storage.buffer[start : start + stage.nbytes]

    def output(self, value: Value) -> Tensor:
        """The tensor, out of the stage if it is there."""
        tensor = self.get(value)
        if (
            value not in self.layout.tensors
            or self.layout.tensors[value].storage not in self._planned
        ):
            return tensor
        storage = Storage(CPU, tensor.storage.buffer.copy(), tensor.storage.nbytes)
        return Tensor(tensor.descriptor, storage, tensor.offset, tensor.dynamism)

    def get(self, value: Value) -> Tensor:
        expected = self.layout.tensors.get(value)
        if expected is None:
            return self.live[value]  # type: ignore[no-any-return]
        if expected.storage.buffer is not None:
            return expected
        planned = self._planned.get(expected.storage)
        storage, shift = self.live[expected.storage] if planned is None else (planned, 0)
        return Tensor(expected.descriptor, storage, expected.offset + shift, expected.dynamism)

    def _action(self, node: Node, dying: list[Hashable]) -> Action:
        if node in self.layout.kept:
            return partial(self._run_kept, node, dying)
        if not self._passing(node):
            return self._bind(node)
        storages = [self.layout.tensors[value].storage for value in node.outputs]
        return partial(
            self._run_unbound, node, [s for s in storages if s not in self._planned], dying
        )

    def _run_kept(self, node: Node, dying: list[Hashable]) -> None:
        for value, result in zip(node.outputs, evaluate(node, self.get, CPU.name), strict=True):
            self.put(value, result)
        for key in dying:
            del self.live[key]

    def _run_unbound(self, node: Node, fresh: list[Storage], dying: list[Hashable]) -> None:
        for storage in fresh:
            self.live[storage] = allocate(CPU, storage.nbytes), 0
        self._bind(node)()
        for key in dying:
            del self.live[key]

    def _bind(self, node: Node) -> Action:
        outs = [self.get(value) for value in node.outputs]
        if node in self.layout.loops:
            fit, inputs = self.layout.loops[node]
            return partial(fit.launcher, *map(self.get, inputs), *fit.numbers, *outs)
        args, kwargs = substituted((node.arguments, node.attributes), Value, self.get)
        if isinstance(node.op, Fused):
            return _one_by_one(node.op, args, outs)
        with kernel_library("optimized" if self.layout.is_optimized else current_library()):
            return _bound(node.op, args, kwargs, outs)


def _staged(layout: Layout) -> set[Storage]:
    """Never one that a kept node could hold on to, nor an input that goes straight out."""

    def storages(values: Iterable[Value]) -> set[Storage]:
        return {layout.tensors[value].storage for value in values if value in layout.tensors}

    inputs = storages(pull.outputs[0] for pull in layout.graph.pulls)
    outputs = storages(push.inputs[0] for push in layout.graph.pushes)
    held = storages(value for node in layout.kept for value in (*node.inputs, *node.outputs))
    return {s for s in (inputs ^ outputs) - held if s.buffer is None and s.nbytes <= _MOST_STAGED}


def _bound(op: Any, args: Sequence[Any], kwargs: Any, outs: Sequence[Tensor]) -> Action:
    return op.definition.bind(op.binder.bind(args, kwargs), outs)  # type: ignore[no-any-return]


def _one_by_one(fused: Fused, inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> Action:
    """A fused node that is too small to compile makes its calls, with scratch of its own."""
    homes = {push.inputs[0].node: out for push, out in zip(fused.body.pushes, outs, strict=True)}
    actions: list[Action] = []

    def bind(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
        out = homes.get(fused.calls[len(actions)])
        out = new_tensor(results_of(op, args, kwargs)[0].descriptor, CPU) if out is None else out
        actions.append(_bound(op, args, kwargs, [out]))
        return [out]

    fused.walk(inputs, bind)

    def run() -> None:
        for action in actions:
            action()

    return run
