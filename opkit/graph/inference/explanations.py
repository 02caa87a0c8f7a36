"""Explaining a shape error or an unknown length: where did each length come from?

No operator has to say. Its rule is asked again, with probes: new symbols in place of its inputs'
lengths. The conditions that then arise show which lengths clash, and the result shows which length
went where.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opkit.core.conditions import fresh_dim, known, recording, require
from opkit.core.dims import Condition, Dim, SymDim, simplified
from opkit.core.dtypes import FLOATS
from opkit.core.errors import OpkitError, ShapeError
from opkit.core.shape_env import ShapeEnv, current
from opkit.graph.inference.meta_rule import call_key, on_shapes
from opkit.graph.inference.report import Unknown
from opkit.graph.ir.dialect import dialect_of
from opkit.graph.ir.fake_tensor import is_complete
from opkit.graph.ir.nodes import CONSTANT, PULL, Node, Value
from opkit.graph.ir.shapes import TensorShape

Axis: TypeAlias = tuple[Value, int]
Imposed: TypeAlias = Sequence[tuple[Condition, str]]

_MOST_LINES = 3
_MOST_PROBED = 8  # inputs of one node


class _Trial(NamedTuple):
    probes: dict[SymDim, Axis]
    conditions: list[Condition]
    shapes: list[TensorShape]


def _length(axis: Axis) -> Any:
    shape: Any = axis[0].shape
    return shape.dims[axis[1]]


def _trials(node: Node) -> Iterator[_Trial]:
    """Run the node's rule with several sets of probes.

    One set does not do, since a rule may need an operand's elements, or to know that a length is 1.
    """
    given: dict[Value, Any] = {value: value.shape for value in node.inputs}
    if any(s is None or s.dims is None or s.dtype is None for s in given.values()):
        return
    # Of many inputs, those of one shape share their probes. Many shapes would take too long.
    twins = {
        value: shape.key if len(given) > _MOST_PROBED else value for value, shape in given.items()
    }
    if len(set(twins.values())) > _MOST_PROBED:
        return
    for keeps_operands, keeps_ones in ((True, False), (False, False), (True, True)):
        probes: dict[SymDim, Axis] = {}
        probed: dict[Hashable, TensorShape] = {}
        with recording(ShapeEnv(parent=current())) as shape_env:
            for value, shape in given.items():
                is_operand = shape.contents is not None and shape.dtype.kind == "i"
                if twins[value] in probed or (keeps_operands and is_operand):
                    continue
                dims = [1 if keeps_ones and known(n == 1) else fresh_dim() for n in shape.dims]
                probes |= {n: (value, i) for i, n in enumerate(dims) if isinstance(n, SymDim)}
                probed[twins[value]] = TensorShape(dims, shape.dtype)
            inputs = {value: probed.get(twins[value], shape) for value, shape in given.items()}
            try:
                shapes = on_shapes(node, inputs)
            except OpkitError:
                continue
        yield _Trial(probes, shape_env.conditions, shapes)


def _among(trial: _Trial, item: Any) -> list[SymDim]:
    return [probe for probe in trial.probes if probe.name in getattr(item, "symbols", ())]


def _pin(trial: _Trial, changed: Sequence[SymDim] = ()) -> None:
    """Let the probes be the real lengths, and those that are `changed` one more."""
    names = {probe.name for probe in changed}
    for probe, axis in trial.probes.items():
        if _length(axis) is not None:
            require(probe == _length(axis) + (probe.name in names), "")


def _clashing(node: Node) -> list[Axis]:
    for least, trial in itertools.product((0, 1), list(_trials(node))):
        with recording(ShapeEnv(parent=current())):
            _pin(trial)
            for probe in trial.probes:  # a rule may refuse what would work on empty tensors alone
                require(known(probe == 0) or probe >= least, "")
            for condition in trial.conditions:
                try:
                    require(condition, "")
                except ShapeError:
                    axes = [trial.probes[probe] for probe in _among(trial, condition)]
                    return _unlike(axes)
    return []


def _unlike(axes: list[Axis]) -> list[Axis]:
    """Only the axes at fault. A condition that exempts empty tensors mentions others too."""

    def is_shared(axis: Axis) -> bool:
        twins = [other for other in axes if other[1] == axis[1] and other[0] is not axis[0]]
        return bool(twins) and all(known(_length(other) == _length(axis)) for other in twins)

    def is_incidental(axis: Axis) -> bool:
        """Whether it is mentioned only for not being empty, beside an empty axis of its input."""
        empty = [other for other in axes if known(_length(other) == 0)]
        return all(other[0] is axis[0] for other in axes) and bool(empty) and axis not in empty

    return [axis for axis in axes if not (is_shared(axis) or is_incidental(axis))] or axes


def _passed_on(value: Value, axis: int) -> tuple[int, int] | None:
    """The index of the input, and its axis, from which this axis gets its length unchanged."""
    node, length = value.node, _length((value, axis))
    for trial in _trials(node) if length is not None else ():
        dims = trial.shapes[node.outputs.index(value)].dims
        if dims is None or axis >= len(dims):
            continue
        found: Any = dims[axis]
        alike = [p for p in _among(trial, found) if known(_length(trial.probes[p]) == length)]
        with recording(ShapeEnv(parent=current())):
            _pin(trial, alike)
            if alike and known(found == length + 1):
                source, place = trial.probes[alike[0]]
                return node.inputs.index(source), place
    return None


def _origin(axis: Axis) -> str:
    value, place = axis
    steps: dict[Any, tuple[int, int] | None] = {}  # a deep network repeats a few kinds of node
    while value.node.inputs:
        key = call_key(value.node) or value.node, value.node.outputs.index(value), place
        if key not in steps:
            steps[key] = _passed_on(value, place)
        if (step := steps[key]) is None:
            return f"is made by {value.node.label}"
        value, place = value.node.inputs[step[0]], step[1]
    kind = "input" if value.node.op == PULL else "constant"
    return f"comes from axis {place} of {kind} {value.name!r}"


def _bound_by(length: Dim | None, imposed: Imposed) -> str:
    """The last condition that bears on a symbolic length, since it may be half of the clash."""
    names = length.symbols if isinstance(length, SymDim) else frozenset()
    found = [(condition, node) for condition, node in imposed if condition.symbols & names]
    return f", and node {found[-1][1]!r} needs {found[-1][0]}" if found else ""


def clash(node: Node, imposed: Imposed) -> list[str]:
    """For an error: a line for each input that is at fault, on where its lengths came from."""
    axes, lines = _clashing(node), list[str]()
    for value in dict.fromkeys(node.inputs):
        if len(lines) == _MOST_LINES:
            break
        parts = [
            f"the {_length(axis)} on axis {axis[1]} {_origin(axis)}"
            + _bound_by(_length(axis), imposed)
            for axis in axes
            if axis[0] is value
        ]
        shape = value.shape
        if parts:
            lines.append(f"{value.name!r} is {shape}: {'; '.join(parts)}.")
        elif shape is not None and is_complete(shape) and shape.dtype not in (None, *FLOATS):
            elements = [simplified(element) for element in shape.contents or ()]
            lines.append(f"{value.name!r} holds {elements}, from {_maker(value)}.")
        elif not axes:
            lines.append(f"{value.name!r} is {shape}, from {_maker(value)}.")
    return lines


def _maker(value: Value) -> str:
    if value.node.inputs:
        return value.node.label
    return "the graph's inputs" if value.node.op == PULL else "a constant"


class DataSources:
    """Traces the elements that an operand lacks back to where they were first unknown."""

    def __init__(self, lost: Mapping[str, Unknown]) -> None:
        self._lost = lost  # by name, the values that lack even a shape, and the cause
        self._first: dict[Value, Value] = {}

    def cause(self, node: Node, why: str) -> Unknown:
        """If `why` names an operand of the node, add where that one's elements were lost."""
        operands = dialect_of(node).operands(node)
        named = [value for name, value in operands.items() if f"elements of {name!r}" in why]
        if named:
            first = self._traced(named[0])
            if first.name in self._lost:
                return self._lost[first.name]
            kind = "input" if first.node.op == PULL else "the large constant"
            if first.node.inputs or first.node.op not in (PULL, CONSTANT):
                why += f" Data propagation stops at {first.node.label}."
            else:
                why += f" They depend on the data of {kind} {first.name!r}."
        return Unknown(node.name, why)

    def _traced(self, start: Value) -> Value:
        stack = [start]
        while stack:
            value = stack[-1]
            inputs = () if value.name in self._lost else value.node.inputs
            lacking = [each for each in inputs if not (each.shape and is_complete(each.shape))]
            if waiting := [each for each in lacking if each not in self._first]:
                stack += waiting
                continue
            found = [self._first[each] for each in lacking] or [value]
            # With an input's data in it, propagating all the rest would not have helped.
            self._first[stack.pop()] = min(found, key=lambda each: each.node.op != PULL)
        return self._first[start]
