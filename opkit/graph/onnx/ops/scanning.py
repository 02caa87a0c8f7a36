"""Scan: a loop over slices, whose states keep their shapes."""

from collections.abc import Sequence
from typing import Any

from opkit.core.conditions import require, require_equal, require_same_shape, wrap_axis
from opkit.core.devices import META
from opkit.core.dims import Dim
from opkit.core.errors import DTypeError, GraphError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.onnx.ops.common import Ints
from opkit.graph.onnx.ops.loops import stacked
from opkit.graph.onnx.ops.table import aten, operator


def _each(values: Ints, count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise InvalidValueError(f"{name!r} needs {count} values, found {values}.")
    return values or [0] * count


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> Any:
    kept = len(inputs) - num_scan_inputs
    if not 0 <= kept < len(inputs) or len(body.graph.pushes) < kept:
        raise GraphError(f"its inputs and its body do not fit 'num_scan_inputs' {num_scan_inputs}.")
    if any(value is None for value in inputs):
        raise GraphError("one of its inputs is left out.")
    made = len(body.graph.pushes) - kept
    axes = _each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    backwards = _each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    sequences = list(map(_steps_first, inputs[kept:], axes, backwards))
    count = sequences[0].shape[0]
    for sequence in sequences:
        count = require_equal(count, sequence.shape[0], "the lengths of the scanned axes")
    require(count > 0, "the scanned axis is empty.")
    states, rows = _scanned(body, inputs[:kept], sequences, count)
    axes = _each(scan_output_axes, made, "scan_output_axes")
    backwards = _each(scan_output_directions, made, "scan_output_directions")
    return [*states, *map(_steps_at, rows, axes, backwards)]


def _scanned(
    body: Body, states: Sequence[Tensor], sequences: list[Any], count: Dim
) -> tuple[Sequence[Tensor], list[Tensor]]:
    if body.device == META.name:  # one step stands for all, once it knows no element
        slices = [FakeTensor(sequence.shape[1:], sequence.dtype) for sequence in sequences]
        states = [FakeTensor(state.shape, state.dtype) for state in states]
        _, row = _step(body, states, slices)
        return states, [FakeTensor((count, *each.shape), each.dtype) for each in row]
    rows = []
    for step in range(count):
        states, row = _step(body, states, [sequence[step] for sequence in sequences])
        rows.append(row)
    return states, list(map(stacked, zip(*rows, strict=True)))


def _step(
    body: Body, states: Sequence[Tensor], slices: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    results = body(*states, *slices)
    for before, after in zip(states, results, strict=False):
        if before.dtype != after.dtype:
            raise DTypeError(f"a state changes from {before.dtype} to {after.dtype}.")
        problem = f"a state changes from shape {before.shape} to {after.shape}."
        require_same_shape(before.shape, after.shape, problem)
    return results[: len(states)], results[len(states) :]


def _steps_first(x: Tensor, axis: int, backwards: int) -> Any:
    require(x.ndim > 0, "a scanned input needs an axis, found a 0-dim tensor.")
    axis = wrap_axis(axis, x.ndim, "scan_input_axes")
    x = aten.permute(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
    return aten.flip(x, [0]) if backwards else x


def _steps_at(x: Tensor, axis: int, backwards: int) -> Any:
    axis = wrap_axis(axis, x.ndim, "scan_output_axes")
    x = aten.flip(x, [0]) if backwards else x
    return aten.permute(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
