"""Functionalization: PyTorch's tensors change and share memory, but a graph's values do neither.

A `Variable` is one tensor of the program, and holds the value that stands for it at the moment. A
write gives it a new value. A write to a view is scattered into its base, and every other view of
that base is taken again when it is next read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ATEN, Value, as_value

# What export recorded of a result: a fake tensor, a symbolic number, a list of those, or None.
Example: TypeAlias = Any

# Views with all the elements of their base, in the same order.
_RESHAPES = {
    *("alias", "detach", "lift_fresh", "contiguous", "to", "type_as", "dropout", "feature_dropout"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
}


class View(NamedTuple):
    """How a variable shows the memory of `base`: as the call `name(base, *arguments)` does."""

    base: "Variable"
    name: str
    arguments: Sequence[Any]
    take: Callable[[Value], Value]  # the same view of another value


class Variable:
    """A tensor or a number of the program."""

    def __init__(self, value: Value, example: Example, view: View | None = None) -> None:
        self.example, self.view = example, view
        self.root: Variable = view.base.root if view else self  # which owns the memory
        self.writes = 0  # to the memory; only the root counts them
        self.is_reshaped = False  # in place, as by `t_`
        self._value, self._seen = value, self.root.writes

    def read(self) -> Value:
        if self.view and self._seen != self.root.writes:
            self._value, self._seen = self.view.take(self.view.base.read()), self.root.writes
        return self._value

    def write(self, graph: Graph, value: Value) -> None:
        if self.view and self.view.base.example.dtype != self.example.dtype:
            why = "opkit cannot write to a tensor through a view of another dtype."
            self.root.write(graph, add_call(graph, "aten::view.dtype", value, why=why))
        elif self.view:
            self.view.base.write(graph, _scattered(graph, self.view, value))
        else:
            self._value, self.writes = value, self.writes + 1


def add_call(graph: Graph, op: Operator | str, *args: object, **kwargs: object) -> Value:
    return as_value(graph.add(ATEN, op, args, attributes=kwargs))


def lengths_of(graph: Graph, value: Value, example: Example) -> list[int | Value]:
    """Its shape, as an argument of a call."""
    return [
        length if isinstance(length, int) else add_call(graph, "sym_size", value, axis)
        for axis, length in enumerate(example.shape)
    ]


def _scattered(graph: Graph, view: View, part: Value) -> Value:
    """The base's value, with `part` in place of the elements that the view shows."""
    aten, base = ops.aten, view.base.read()
    if view.name == "slice":
        return add_call(graph, aten.slice_scatter.default, base, part, *view.arguments)
    if view.name == "select":
        return add_call(graph, aten.select_scatter.default, base, part, *view.arguments)
    if view.name in ("t", "transpose"):
        return view.take(part)
    shape = lengths_of(graph, base, view.base.example)
    if view.name not in _RESHAPES:
        # Any other view is taken of the elements' serial numbers, which shows where `part` goes.
        numbers = add_call(graph, aten.arange.default, add_call(graph, "sym_numel", base))
        places = view.take(add_call(graph, aten.reshape.default, numbers, shape))
        flat = add_call(graph, aten.reshape.default, base, [-1])
        part = add_call(graph, aten.index_put.default, flat, [places], part)
    return add_call(graph, aten.reshape.default, part, shape)


def laid_out(graph: Graph, value: Value, example: torch.Tensor) -> Value:
    """A copy whose axes lie in memory in the example's order, for `as_strided` to read."""
    permute, order = ops.aten.permute.default, list(example.dim_order())
    moved = add_call(graph, permute, value, order)
    return add_call(graph, ops.aten.clone.default, moved, memory_format="contiguous")
