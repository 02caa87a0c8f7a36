"""A frame: one arena, and each step bound to it. A call borrows a frame, so threads share none."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from opkit.core.creation import tensor as copy_of
from opkit.core.devices import CPU
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fused import Fused, is_compiled
from opkit.graph.compiler.layout import Layout
from opkit.graph.compiler.memory import ALIGNMENT
from opkit.graph.compiler.placeholders import results_of
from opkit.graph.evaluation import evaluate
from opkit.graph.nodes import Node, Value, substituted
from opkit.kernels.libraries import current_library, kernel_library

Action: TypeAlias = Callable[[], object]


class WrongShape(Exception):
    """A node that runs as it is gave another shape than inference had promised."""


class Frame:
    """A step that touches only constants and the arena is bound once, and costs one Python call.

    Inputs, outputs and what kept nodes touch are new in each call. Their steps are bound each time.
    """

    def __init__(self, layout: Layout, offsets: Mapping[Storage, int], nbytes: int) -> None:
        self.layout = layout
        memory = allocate(CPU, nbytes + ALIGNMENT).buffer
        arena = memory[-memory.ctypes.data % ALIGNMENT :]
        self._planned = {
            storage: Storage(CPU, arena[offset : offset + storage.nbytes], storage.nbytes)
            for storage, offset in offsets.items()
        }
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
        if tensor.descriptor.key != expected.descriptor.key:
            if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
                raise WrongShape(f"{value.node.label} does not give the shape inferred for it")
            tensor = copy_of(tensor.numpy())
        self.live[expected.storage] = tensor.storage, tensor.offset - expected.offset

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
        tensors = [*outs, *map(self.get, node.inputs)]
        is_large = is_compiled(max(int(each.descriptor.numel) for each in tensors))
        with kernel_library("optimized" if is_large else current_library()):
            return _bound(node.op, args, kwargs, outs)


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
