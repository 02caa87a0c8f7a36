"""What a method's values hold, as its instructions are translated one by one.

A method writes into places of an arena, over and over, but a graph's values never change. So this
remembers which value of the graph was last written to each place. That also explains the two kinds
of tensor that no instruction makes. One that lies where another was just written is a view of it,
and one that lies where nothing was written is a buffer that the last run has left there.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from opkit.core.creation import from_numpy
from opkit.core.dtypes import DType
from opkit.core.errors import AllocationError, GraphError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ATEN, Constant, Value, as_value
from opkit.graph.ir.shapes import NUMBER, TensorShape
from opkit.graph.pte.flatbuffer import Damaged
from opkit.graph.pte.method import FOREIGN_DTYPES, Indices, Method, Place, TensorSpec

Operand: TypeAlias = "Value | bool | int | float | str | Sequence[Operand] | None"


class _Held(NamedTuple):
    operand: Operand
    written_as: int  # the index of a value


class Memory:
    """The memory of a whole method, or with `outer` that of a branch, which has its own graph."""

    def __init__(self, method: Method, graph: Graph, outer: "Memory | None" = None) -> None:
        self.method, self.graph, self.outer = method, graph, outer
        self._held: dict[Place | int, _Held] = {}  # by index, for what has no place of its own
        self._owners: dict[Place | int, int] = {} if outer is None else outer._owners
        for index, value in enumerate(method.values if outer is None else ()):
            if isinstance(value, TensorSpec):  # a buffer comes before its views
                self._owners.setdefault(self._key(index), index)
        self.state: dict[int, Value] = {}  # the pull of each buffer
        self.captured: dict[Value, Value] = {}  # the pull of each value from outside the branch
        self.escaping: dict[int, None] = {}  # the values that a branch leaves for what follows it

    def add(self, op: Operator | str, *args: object, **attributes: object) -> Value:
        return as_value(self.graph.add(ATEN, op, args, attributes=attributes))

    def spec(self, index: int) -> TensorSpec:
        if not isinstance(spec := self.method.values[index], TensorSpec):
            raise Damaged(f"value {index} is used as a tensor, but is none")
        return spec

    def _key(self, index: int) -> Place | int:
        spec = self.method.values[index]
        return spec.place if isinstance(spec, TensorSpec) and spec.place and spec.nbytes else index

    def write(self, index: int, operand: Operand) -> None:
        value = self.method.values[index]
        if isinstance(value, TensorSpec) and (value.is_constant or not isinstance(operand, Value)):
            raise Damaged(f"value {index} cannot hold what is written to it")
        self._held.pop(index, None)
        self._held[self._key(index)] = _Held(operand, index)

    def update(self, index: int, operand: Operand) -> None:
        """A write in place, which is seen outside a branch if the tensor came from there."""
        if self.outer is not None and self._find(index).operand in self.captured.values():
            self.escaping[index] = None
        self.write(index, operand)

    def bind(self, index: int, operand: Operand) -> None:
        """Let a value stand for `operand`, while its place keeps what it has."""
        self._held[index] = _Held(operand, index)

    def read(self, index: int) -> Operand:
        value = self.method.values[index]
        if isinstance(value, Indices):
            return [None if item is None else self.read(item) for item in value.items]
        if isinstance(value, TensorSpec) and value.is_constant:
            if index not in self._held:
                self.bind(index, self._constant(index, value))
            return self._held[index].operand
        operand, written_as = self._find(index)
        if written_as == index:
            return operand
        return self._view(operand, self.spec(written_as), self.spec(index))

    def tensor(self, index: int) -> Value:
        self.spec(index)
        if not isinstance(found := self.read(index), Value):
            raise Damaged(f"value {index} is used as a tensor, but holds none")
        return found

    def is_written(self, index: int) -> bool:
        """Whether the value has elements by now, if perhaps as a view of another."""
        if held := self._held.get(index) or self._held.get(self._key(index)):
            return held.written_as == index or _could_view(
                self.spec(held.written_as), self.spec(index)
            )
        return self.outer is not None and self.outer.is_written(index)

    def _find(self, index: int) -> _Held:
        key, value = self._key(index), self.method.values[index]
        if held := self._held.get(index) or self._held.get(key):
            return held
        if self.outer is not None:
            operand, written_as = self.outer._find(index)
            return _Held(
                self.capture(operand) if isinstance(operand, Value) else operand, written_as
            )
        if isinstance(value, Indices):
            raise Damaged(f"value {index} is a list, where none can be")
        if not isinstance(value, TensorSpec):
            return _Held(value, index)
        owner = self._owners[key]
        if not value.nbytes:
            self.bind(index, self._constant(index, value))
        elif value.place or value.name:
            self.write(owner, self._buffer(owner, self.spec(owner)))
        else:
            raise Damaged(f"value {index} is read before anything writes it")
        return self._held[key]

    def capture(self, outside: Value) -> Value:
        """A branch takes what it reads as inputs. A number comes in as a 0-dim tensor."""
        if outside not in self.captured:
            pull = self.graph.pull(self.graph._unused(outside.name), None, None)
            self.captured[outside] = as_value(pull)
        pulled = self.captured[outside]
        return self.add("sym_item", pulled) if outside.domain == NUMBER else pulled

    def _view(self, operand: Operand, base: TensorSpec, view: TensorSpec) -> Operand:
        """The same bytes, read with other sizes."""
        if view.is_dynamic or not _could_view(base, view):
            raise Damaged(f"a tensor of {view} is read where one of {base} was written")
        if (base.sizes, base.dim_order) == (view.sizes, view.dim_order):
            return operand
        return self.reinterpret(operand, base, view, view.sizes)

    def reinterpret(
        self, operand: Operand, base: TensorSpec, view: TensorSpec, sizes: Sequence[Operand]
    ) -> Value:
        """A graph's `view` goes by the order of the axes, and ExecuTorch's by that of memory."""
        stored = self._permuted(operand, base.dim_order)
        viewed = self.add(ops.aten.view.default, stored, [sizes[axis] for axis in view.dim_order])
        return as_value(self._permuted(viewed, _inverse(view.dim_order)))

    def _permuted(self, operand: Operand, order: Sequence[int]) -> Operand:
        if list(order) == sorted(order):
            return operand
        return self.add(ops.aten.permute.default, operand, list(order))

    def _constant(self, index: int, spec: TensorSpec) -> Value:
        name = self.graph._unused(spec.name or f"constant_{index}")
        if (dtype := spec.dtype) is None:
            why = {"why": why_foreign(spec)}
            return as_value(self.graph.add(ATEN, "constant", attributes=why, outputs=[name]))
        data = Constant(TensorShape(spec.sizes, dtype), lambda: _elements(spec, dtype))
        return as_value(self.graph.constant(data, name))

    def _buffer(self, index: int, spec: TensorSpec) -> Value:
        """Without a name it is called after its place, which methods that share it agree on."""
        if spec.dtype is None:
            raise UnsupportedError(f"a buffer is {spec}, and {why_foreign(spec)}")
        if spec.is_dynamic:
            raise Damaged(f"value {index} is read before anything writes it")
        graph = self.graph
        name = graph._unused(spec.name or "buffer_{}_{}".format(*spec.place or ()))
        pull = graph.pull(name, spec.dtype, spec.sizes)
        graph._state_pulls[graph.pulls.pop()] = name
        graph.state[name] = _elements(spec, spec.dtype)
        self.state[index] = as_value(pull)
        return self.state[index]


def why_foreign(spec: TensorSpec) -> str:
    return f"opkit has no dtype {FOREIGN_DTYPES[spec.scalar_type][0]}."


def _could_view(base: TensorSpec, view: TensorSpec) -> bool:
    fits = base.nbytes >= view.nbytes if base.is_dynamic else base.nbytes == view.nbytes
    return fits and base.scalar_type == view.scalar_type


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _elements(spec: TensorSpec, dtype: DType) -> Tensor:
    """They stay in the file's bytes. A buffer that has none there starts as zeros."""
    if spec.data is not None:
        flat = np.require(np.frombuffer(spec.data, dtype), requirements="A")
    elif spec.is_external:
        _refuse_external(spec)
    else:
        try:
            flat = np.zeros(spec.nbytes // dtype.itemsize, dtype)
        except MemoryError:
            raise AllocationError(f"there is no memory for a buffer of {spec}.") from None
    stored = flat.reshape([spec.sizes[axis] for axis in spec.dim_order])
    return from_numpy(stored.transpose(_inverse(spec.dim_order)))


def _refuse_external(spec: TensorSpec) -> NoReturn:
    raise GraphError(
        f"the elements of {spec.name!r} are in a .ptd file, which opkit has not found.\n"
        "Give that file the program's name, as in model.ptd, or pass it to from_pte as data=."
    )
