"""Recurrent layers, which differ in their cell alone, and ReverseSequence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opkit.core.conditions import require
from opkit.core.dims import Dim
from opkit.core.dtypes import int64, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.contents import numbers
from opkit.graph.onnx.ops.cells import (
    Cell,
    Floats,
    Weights,
    activations_of,
    gru_cell,
    lstm_cell,
    rnn_cell,
)
from opkit.graph.onnx.ops.table import aten, operator
from opkit.graph.onnx.ops.windows import expect, holds_nothing, one_of, zeros


def _walk(
    cell: Callable[..., list[Any]], gates: Any, states: list[Any], lens: Any, backwards: bool
) -> list[Any]:
    """Every step's output, then the last states. A sequence that has ended stands still."""
    steps = range(gates.shape[0])
    outputs = []
    for step in reversed(steps) if backwards else steps:
        new = cell(gates[step], states)
        if lens is None:
            states = new
            outputs.append(new[0])
        else:
            states = [aten.where(lens > step, a, b) for a, b in zip(new, states, strict=True)]
            outputs.append(aten.masked_fill(new[0], lens <= step, 0))
    if lens is not None:  # as in ONNX Runtime, an empty sequence does not keep its first state
        states = [aten.masked_fill(state, lens == 0, 0) for state in states]
    return [aten.stack(outputs[::-1] if backwards else outputs), *states]


def _layer(
    cell: Cell,
    operands: tuple[Any, ...],
    initial: dict[str, Any],
    activation_alpha: Floats,
    activation_beta: Floats,
    activations: Sequence[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> list[Any]:
    (x, weight, recurrence, bias, lens, peepholes), (step, gates, defaults) = operands, cell
    one_of(direction, ("forward", "reverse", "bidirectional"), "direction")
    require(
        x.ndim == recurrence.ndim == 3, f"'X' {x.shape} and 'R' {recurrence.shape} need 3 axes."
    )
    ways, size = 1 + (direction == "bidirectional"), hidden_size or recurrence.shape[2]
    x = x.transpose(0, 1) if layout else x
    steps, batch, features = x.shape
    expect(weight, (ways, gates * size, features), "W")
    expect(recurrence, (ways, gates * size, size), "R")
    expect(bias, (ways, 2 * gates * size), "B")
    expect(lens, (batch,), "sequence_lens")
    expect(peepholes, (ways, 3 * size), "P")
    for name, state in initial.items():
        expect(state, (batch, ways, size) if layout else (ways, batch, size), name)
    functions = activations_of(activations or defaults * ways, activation_alpha, activation_beta)
    if len(functions) not in (len(defaults) * ways, 2 if gates == 1 else 0):
        raise InvalidValueError(f"'activations' needs {len(defaults) * ways}, found {activations}.")

    def one_way(way: int) -> list[Any]:
        def part(tensor: Any, *shape: Dim) -> Any:
            return (zeros(shape, x) if tensor is None else tensor[way]).to(widened(x.dtype))

        before, after = aten.split(part(bias, 2 * gates * size), gates * size)
        own = functions[way * len(defaults) :][: len(defaults)]
        clipped = (lambda t: t) if clip is None else (lambda t: aten.clamp(t, -clip, clip))
        w = Weights(part(recurrence), after, part(peepholes, 3 * size), own, clipped)
        given = [s.transpose(0, 1) if layout and s is not None else s for s in initial.values()]
        states = [part(state, batch, size) for state in given]
        inputs = x.to(widened(x.dtype)) @ part(weight).t() + before
        backwards = way == 1 or direction == "reverse"
        return _walk(functools.partial(step, w=w), inputs, states, _column(lens, steps), backwards)

    shape = (steps, ways, batch, size)
    if holds_nothing(shape, x):
        y, *last = zeros(shape, x), *(zeros(shape[1:], x) for _ in initial)
    else:
        both = zip(*map(one_way, range(ways)), strict=True)
        y, *last = (aten.stack(list(each), -3).to(x.dtype) for each in both)
    return [y.permute(2, 0, 1, 3), *(s.transpose(0, 1) for s in last)] if layout else [y, *last]


def _column(lens: Any, steps: int) -> Any:
    if lens is None:
        return None
    found: Any = numbers(lens, "sequence_lens")
    if not 0 <= min(found) <= max(found) <= steps:
        raise InvalidValueError(f"'sequence_lens' must be from 0 to {steps}, found {list(found)}.")
    return lens.to(int64).unsqueeze(1)


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Any:
    cell = Cell(rnn_cell, 1, ["Tanh"])
    operands = x, weight, recurrence, bias, lens, None
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return _layer(cell, operands, {"initial_h": initial_h}, *options)


@operator("GRU", since=7)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    cell = Cell(
        functools.partial(gru_cell, linear_before_reset=linear_before_reset), 3, ["Sigmoid", "Tanh"]
    )
    operands = x, weight, recurrence, bias, lens, None
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return _layer(cell, operands, {"initial_h": initial_h}, *options)


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
) -> Any:
    cell = Cell(
        functools.partial(lstm_cell, input_forget=input_forget), 4, ["Sigmoid", "Tanh", "Tanh"]
    )
    operands = x, weight, recurrence, bias, lens, peepholes
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return _layer(cell, operands, {"initial_h": initial_h, "initial_c": initial_c}, *options)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Any, lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    one_of((batch_axis, time_axis), [(1, 0), (0, 1)], "batch_axis and time_axis")
    require(x.ndim > 1, f"'input' needs a batch and a time axis, found shape {x.shape}.")
    expect(lens, (x.shape[batch_axis],), "sequence_lens")
    if holds_nothing(x.shape, x):
        return zeros(x.shape, x)
    ends, steps = (
        _column(lens, x.shape[time_axis]),
        aten.arange(x.shape[time_axis], device=x.device),
    )
    places = aten.where(steps < ends, ends - 1 - steps, steps).permute(batch_axis, time_axis)
    places = places.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return aten.gather(x, time_axis, places.expand(x.shape))
