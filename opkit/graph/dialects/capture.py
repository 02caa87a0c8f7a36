"""Capture: a dispatch mode that writes down each call as a node.

What the function reads from a tensor in Python steers it in ways that no node shows. Each such read
becomes a check node, so the graph refuses the inputs for which the function might do otherwise.
"""

import gc
import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from opkit.core.devices import META
from opkit.core.dims import Dim, Shape, SymDim, formula, identity
from opkit.core.errors import ArgumentError, GraphError, OpkitError
from opkit.core.keys import KeySet
from opkit.core.storage import Storage, allocate, read_only_map
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import add_check, without_defaults
from opkit.graph.dialects.read_hooks import (
    add_read_hooks,
    descriptor_of,
    has_read_hooks,
    remove_read_hooks,
    unhooked,
)
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.driver import infer
from opkit.graph.inference.rules import shape_erase
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.graph import Graph, Signature
from opkit.graph.ir.nodes import (
    ASSERT_EQUAL,
    ASSERT_SHAPE,
    ATEN,
    Node,
    Value,
    as_value,
    constant_of,
    post_order,
    substituted,
)
from opkit.graph.ir.shapes import TensorShape
from opkit.kernels.generator import generator
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.definition import definition_of
from opkit.kernels.typed import aten
from opkit.transforms.modes import DispatchMode

_SHOWN = 8  # elements of a tensor, in a check's message
_NUMBER_OPS = {  # by the kind of an expression's last step
    "Add": "sym_add",
    "Mul": "sym_mul",
    "Pow": "sym_mul",
    "FloorDiv": "sym_floordiv",
    "Min": "sym_min",
    "Max": "sym_max",
}
_is_capturing = ContextVar("is_capturing", default=False)


def capture(function: Callable[..., Any], examples: Mapping[str, Tensor]) -> Graph:
    """The graph of the calls that `function(*examples.values())` makes. The keys name the inputs.

    Where the function reads a tensor's elements in Python, as a branch does, each run of the graph
    checks that they are still what the examples gave. Examples on "meta" may have named lengths,
    and the graph then takes any sizes.
    """
    if not isinstance(examples, Mapping) or not all(
        isinstance(example, Tensor) for example in examples.values()
    ):
        raise ArgumentError("'examples' must be a dict from each input's name to a tensor.")
    if _is_capturing.get():
        raise GraphError("cannot capture inside a capture. Call the inner function directly.")
    has_names = any(example.descriptor.is_symbolic for example in examples.values())
    mode, token = SymbolicCapture() if has_names else Capture(), _is_capturing.set(True)
    try:
        inputs = {name: mode.add_input(name, example) for name, example in examples.items()}
        with mode, exclude_keys("Autograd") if has_names else nullcontext():
            mode.add_outputs(function(*inputs.values()))
    finally:
        _is_capturing.reset(token)
        written = mode.close()
    mode.add_layout_checks(inputs)
    if any(memory() is not None for memory in written):
        gc.collect()  # a tensor of the function's own may be held by a cycle alone
    if any(memory() is not None for memory in written):
        raise GraphError(
            "cannot capture a function that changes a tensor which outlives the call: a graph "
            "keeps no state.\nPass that tensor as an input, and return its new value."
        )
    return mode.graph


@dataclass
class _Tracked:
    """A tensor and the value that stands for it. Holding the tensor keeps its id unique."""

    tensor: Tensor
    value: Value
    writes: int  # to its storage, by then
    digest: bytes | None = None  # of its elements, if Python code can write to them


class Capture(DispatchMode):
    """Runs each call, and adds it to `graph` with values in place of the tensors."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.is_busy = False
        self._tracked: dict[int, _Tracked] = {}
        self._views: dict[Storage, list[_Tracked]] = defaultdict(list)
        self._by_view: dict[Hashable, dict[Value, None]] = defaultdict(dict)
        self._writes: Counter[Storage] = Counter()
        self._external: set[Storage] = set()  # from outside: of neither a call nor an input
        self._shared: dict[Storage, list[Tensor]] = {}  # those that Python has an array over
        self._guarded: set[Value] = set()
        self._shapes_read: dict[Value, Shape] = {}
        self._strides_read: set[Value] = set()
        self._generator = generator()
        self._index: Value | None = None  # of the `select` that is being called

    def add_input(self, name: str, example: Tensor) -> Tensor:
        """A copy with the same strides, so that the inputs share no memory, as in a graph."""
        storage = allocate(example.storage.device, example.storage.nbytes)
        if storage.device.memory is not None:
            storage.device.memory.write(storage.buffer, example.storage.numpy())
        tensor = Tensor(example.descriptor, storage, example.offset, example.dynamism)
        self._track(tensor, as_value(self.graph.pull(name, example.dtype, example.shape)))
        return tensor

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._busy():
            recorded = _functional(op) if op.schema.is_mutable else op
            given = tensors_in([*args, *kwargs.values()])
            arguments, attributes = self._as_values((args, without_defaults(op, kwargs)))
            result = self._call(op, args, kwargs)
            if any(each.type.leaf.kind != "Tensor" for each in op.schema.returns):
                for tensor in given:
                    self._guard(tensor, f"through {op.name}")
            if not (tensors := tensors_in(result)):
                return result
            if self._index is not None:  # as an operator whose index is a tensor
                recorded, arguments = ops.aten.index.Tensor, [arguments[0], [None] * args[1]]
                arguments[1].append(self._index)
            node = self.graph.add(
                ATEN, recorded, arguments, attributes=attributes, outputs=len(tensors)
            )
            if Tag.reads_storage in op.tags:
                self._strides_read.add(arguments[0])
            if Tag.nondeterministic_seeded in recorded.tags:
                self._keep_in_order(node, tensors[0])
            if op.schema.is_mutable:
                self._written(result, recorded, node, args, kwargs)
                return result
            if given and op.schema.returns[0].type.kind == "List":
                self.read_shape(given[0])  # it decides how many results there are
            for tensor, value in zip(tensors, node.outputs, strict=True):
                self._track(tensor, value)
            return result

    def _as_values(self, arguments: Any) -> Any:
        return substituted(arguments, Tensor, self.value_of)

    def _call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _keep_in_order(self, draw: Node, result: Tensor) -> None:
        """Add a check on a random node, so that every run draws in the function's order."""
        if generator() is not self._generator:
            raise GraphError(
                "cannot capture a function that calls ok.manual_seed: a graph keeps no state.\n"
                "Set the seed before each run instead."
            )
        if result.descriptor.is_symbolic:
            message = f"the random numbers {draw.name!r} must be drawn once."
            add_check(self.graph, ASSERT_EQUAL, [draw.outputs[0]] * 2, message)
            return
        message = f"the random numbers {draw.name!r} must have shape {result.shape}."
        add_check(self.graph, ASSERT_SHAPE, draw.outputs[:1], message, shape=result.shape)

    def _written(
        self,
        target: Tensor,
        op: Operator,
        node: Node,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """From here on, the target of an in-place call stands for the functional one's result."""
        self._writes[target.storage] += 1
        fakes = substituted(args, Tensor, lambda tensor: FakeTensor(tensor.shape, tensor.dtype))
        if op(*fakes, **kwargs).dtype != target.dtype:
            node = self.graph.call(ops.aten._to_copy, node, dtype=target.dtype)
        self._track(target, as_value(node))
        for view in self._shared.get(target.storage, ()):
            self._guard(view, "as an array")

    def _track(self, tensor: Tensor, value: Value) -> None:
        storage = tensor.storage
        tracked = self._tracked[id(tensor)] = _Tracked(tensor, value, self._writes[storage])
        self._views[storage].append(tracked)
        self._by_view[self._view_key(tensor)][value] = None
        if storage in self._external or storage in self._shared:
            tracked.digest = _digest(tensor)
        if storage not in self._external or self._writes[storage]:
            add_read_hooks(tensor, self)

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor that no call made, such as a weight, becomes a constant."""
        if id(tensor) not in self._tracked and has_read_hooks(tensor.storage):
            self._track(tensor, self._value_of_alias(tensor))
        elif id(tensor) not in self._tracked:
            self._external.add(tensor.storage)
            self._track(tensor, self._constant(tensor))
            return self._tracked[id(tensor)].value
        tracked = self._tracked[id(tensor)]
        if tracked.writes != self._writes[tensor.storage]:
            raise _changed("in place through another view of it")
        if tracked.digest is not None and tracked.digest != _digest(tensor):
            raise _changed("outside an operator call, as through an array that shares its memory")
        return tracked.value

    def _constant(self, tensor: Tensor) -> Value:
        """Copied as an array, which takes no call that this mode would record."""
        return as_value(self.graph.constant(unhooked(tensor).numpy()))

    def _value_of_alias(self, tensor: Tensor) -> Value:
        """The value of a second handle on a view, such as autograd saves and `copy.copy` makes."""
        if not (alike := list(self._by_view.get(self._view_key(tensor), ()))):
            raise _changed("in place through another view of it")
        for other in alike[1:]:  # as x[i] and x[0] are, while i is 0
            message = f"{other.name!r} must equal {alike[0].name!r}, as it did at capture."
            add_check(self.graph, ASSERT_EQUAL, [other, alike[0]], message)
        self._by_view[self._view_key(tensor)] = {alike[0]: None}
        return alike[0]

    def _view_key(self, tensor: Tensor) -> Hashable:
        """Which elements of which storage it shows, and since which write."""
        storage = tensor.storage
        return storage, self._writes[storage], descriptor_of(tensor).key, tensor.offset

    def read(self, tensor: Tensor, how: str, shares: bool = False) -> Tensor:
        with self._busy():
            self._guard(tensor, how)
            if shares:
                is_first = tensor.storage not in self._shared
                self._shared.setdefault(tensor.storage, []).append(tensor)
                for tracked in self._views[tensor.storage] if is_first else ():
                    tracked.digest = _digest(tracked.tensor)
        return unhooked(tensor)

    def _guard(self, tensor: Tensor, how: str) -> None:
        """Have each run check that the value is what it is now."""
        value, found = self.value_of(tensor), unhooked(tensor)
        if (
            value in self._guarded
            or not has_read_hooks(tensor.storage)
            or found.storage.device is META
        ):
            return
        self._guarded.add(value)
        now = found.tolist() if found.descriptor.numel <= _SHOWN else "what the examples gave"
        message = f"the captured function read {value.name!r} {how}, so it must be {now}."
        add_check(self.graph, ASSERT_EQUAL, [value, self._constant(tensor)], message)

    def read_shape(self, tensor: Tensor) -> None:
        if tracked := self._tracked.get(id(tensor)):
            self._shapes_read[tracked.value] = descriptor_of(tensor).lens

    def read_strides(self, tensor: Tensor) -> None:
        if tracked := self._tracked.get(id(tensor)):
            self._strides_read.add(tracked.value)

    def select(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """`x[index]` for a 0-dim index, which stays a value unless autograd saves it."""
        if x.requires_grad or x.device != index.device:
            return aten.select(x, axis, int(index))
        position = index.to("int64")
        with self._busy():
            self._index = self.value_of(position)
        try:
            return aten.select(x, axis, int(unhooked(position)))
        finally:
            self._index = None

    @contextmanager
    def _busy(self) -> Iterator[None]:
        before, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = before

    def add_outputs(self, result: object) -> None:
        if not (outputs := tensors_in(result)):
            raise ArgumentError(f"the function must return tensors, found {type(result).__name__}.")
        with self._busy():
            for place, output in enumerate(outputs):
                name = f"output_{place}" if len(outputs) > 1 else "output"
                self.graph.push(name, self.value_of(output))

    def add_layout_checks(self, inputs: Mapping[str, Tensor]) -> None:
        """Check the strides that the function read, and those shapes it read that data decides."""
        sources = set(post_order([value.node for value in self._strides_read]))
        strided = [pull.name for pull in self.graph.pulls if pull in sources]
        strides = {name: tuple(map(int, inputs[name].strides)) for name in strided}
        self.graph._signature = Signature(strides=strides)
        if not any(value.node.dialect == ATEN for value in self._shapes_read):
            return
        with (
            suppress(OpkitError),
            default_dispatch_state(),
        ):  # a shape that is not inferred is checked
            infer(self.graph)
        for value, lens in self._shapes_read.items():
            if value.shape is None or value.shape != TensorShape(lens):
                message = (
                    f"the captured function read the shape of {value.name!r}, so it must be {lens}."
                )
                add_check(self.graph, ASSERT_SHAPE, [value], message, shape=lens)
        for node in self.graph.nodes:
            shape_erase(node)

    def close(self) -> list[weakref.ref[object]]:
        """Let go of every tensor. Returns the memory from outside that was written to."""
        for views in self._views.values():
            for tracked in views:
                remove_read_hooks(tracked.tensor)
        written = [weakref.ref(_owner(each)) for each in self._external if self._has_changed(each)]
        for table in (self._tracked, self._views, self._by_view, self._writes, self._shared):
            table.clear()
        self._external.clear()
        return written

    def _has_changed(self, storage: Storage) -> bool:
        """A write need not show in a schema: batch norm's to its running mean does not."""
        first = self._views[storage][:1]
        return self._writes[storage] > 0 or any(s.digest != _digest(s.tensor) for s in first)


class SymbolicCapture(Capture):
    """For examples with named lengths. Every call runs on "meta", so nothing is computed.

    A length that the function passes to a call becomes nodes that work it out from the inputs.
    Autograd is off, so a composite such as `linear` arrives whole and stays one node.
    """

    def __init__(self) -> None:
        super().__init__()
        self._axes: dict[Hashable, tuple[Value, int]] = {}  # where each length was first seen
        self._lengths: dict[Hashable, Value] = {}
        self._stand_ins: set[Storage] = set()  # of the tensors from outside

    def add_input(self, name: str, example: Tensor) -> Tensor:
        return super().add_input(name, _on_meta(example))

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if Tag.nondeterministic_seeded in op.tags and isinstance(definition_of(op), Composite):
            with self:  # attention and dropout may draw nothing, which only their bodies show
                stack = substituted([*args, *kwargs.values()], Tensor, self._as_meta_result)
                return op.redispatch(KeySet.of("Meta"), stack)
        return super().dispatch(op, args, kwargs)

    def _as_meta_result(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.storage.device is META else aten.alias(tensor)

    def _as_values(self, arguments: Any) -> Any:
        return substituted(super()._as_values(arguments), SymDim, self._length)

    def _call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = substituted((args, kwargs), Tensor, self._stand_in)
        if op.schema.is_mutable and any(x.storage in self._stand_ins for x in tensors_in(args[0])):
            raise GraphError(
                f"cannot capture {op.name} on named lengths: it changes a tensor that no call "
                "made.\nUse the operator that returns a new tensor."
            )
        return op(*args, **kwargs | ({"device": META.name} if "device" in kwargs else {}))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.storage.device is not META:
            tensor = _on_meta(tensor)
            self._stand_ins.add(tensor.storage)
        return tensor

    def _track(self, tensor: Tensor, value: Value) -> None:
        super()._track(tensor, value)
        for axis, length in enumerate(descriptor_of(tensor).lens):
            self._axes.setdefault(identity(length), (value, axis))

    def _length(self, length: Dim) -> Value | int:
        if isinstance(length, int):
            return length
        if (key := identity(length)) not in self._lengths:
            if key in self._axes:
                self._lengths[key] = as_value(self.graph.add(ATEN, "sym_size", self._axes[key]))
            else:
                self._lengths[key] = self._arithmetic(length)
        return self._lengths[key]

    def _arithmetic(self, length: SymDim) -> Value:
        kind = type(length.expr).__name__
        if kind not in _NUMBER_OPS:
            raise GraphError(
                f"cannot capture the length {length}: no tensor has it.\n"
                "Work lengths out from the tensors' shapes, with + - * // and %."
            )
        _, operands = cast(tuple[object, list[Dim]], formula(length))
        operands = operands[:1] * int(operands[1]) if kind == "Pow" else operands
        result, *rest = map(self._length, operands)
        for operand in rest:
            result = as_value(self.graph.add(ATEN, _NUMBER_OPS[kind], [result, operand]))
        return as_value(result)

    def _constant(self, tensor: Tensor) -> Value:
        """Weights that are mapped from a file stay there."""
        if read_only_map(tensor.storage) is None:
            return super()._constant(tensor)
        return as_value(self.graph.constant(constant_of(unhooked(tensor))))

    def read_shape(self, tensor: Tensor) -> None:
        """It needs no check: the function gets expressions, on which it cannot branch."""


def _on_meta(tensor: Tensor) -> Tensor:
    storage = allocate(META, tensor.storage.nbytes)
    return Tensor(descriptor_of(tensor), storage, tensor.offset, tensor.dynamism)


def _digest(tensor: Tensor) -> bytes | None:
    if tensor.storage.device is META or read_only_map(tensor.storage) is not None:
        return None
    return hashlib.sha1(unhooked(tensor).numpy().tobytes(), usedforsecurity=False).digest()


def _owner(storage: Storage) -> object:
    """The object whose life is that of the memory."""
    owner: object = storage.buffer
    while (base := getattr(owner, "base", None)) is not None and hasattr(
        base, "__array_interface__"
    ):
        owner = base
    return owner if isinstance(owner, np.ndarray) else storage


def _changed(how: str) -> GraphError:
    return GraphError(
        f"cannot capture a tensor that was changed {how}: a graph's values share no memory.\n"
        "Use operators that return new tensors."
    )


def _functional(op: Operator) -> Operator:
    """`add` for `add_`."""
    name, overload = op.schema.name, op.schema.overload_name
    found = name.endswith("_") and find_op(f"{name[:-1]}.{overload or 'default'}")
    if not found or sum(argument.type.is_written for argument in op.schema.arguments) > 1:
        raise GraphError(
            f"cannot capture {op.name}: it writes to an argument, and a graph's values never "
            "change.\nUse the overload that returns a new tensor."
        )
    return found
