"""RNN, GRU, LSTM and ReverseSequence.

The three layers share one loop over time, and differ in the cell that it calls at each step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opkit.core.conditions import require
from opkit.core.dims import Dim
from opkit.core.dtypes import int64, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.activations import hard_sigmoid, softplus, softsign, thresholded_relu
from opkit.graph.onnx.ops.common import is_meta_or_empty, require_one_of, require_shape, zeros
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

Floats = Sequence[float] | None
# X, W and R, then the optional B, sequence_lens and P.
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]

# Each activation, with the defaults for its alpha and beta if it takes them.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: aten.relu(x), ()),
    "tanh": (lambda x: aten.tanh(x), ()),
    "sigmoid": (lambda x: aten.sigmoid(x), ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: aten.leaky_relu(x, a), (0.01,)),
    "thresholdedrelu": (lambda x, a: thresholded_relu(x, alpha=a), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * aten.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "elu": (lambda x, a: aten.elu(x, a), (1.0,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}


class Cell(NamedTuple):
    """One kind of layer: its step from states to states, its gates and its default activations."""

    step: Callable[..., list[Tensor]]
    gates: int
    activations: list[str]
    rounded: Callable[[Tensor], Tensor] = lambda x: x  # what a quantized LSTM multiplies


class Weights(NamedTuple):
    """What a cell needs for one direction. The input's part of the gates is computed beforehand."""

    recurrence: Tensor
    bias: Tensor  # of the recurrence
    peepholes: Tensor
    activations: list[Callable[[Tensor], Tensor]]
    clipped: Callable[[Tensor], Tensor]
    rounded: Callable[[Tensor], Tensor]


def rnn_cell(x: Tensor, states: list[Tensor], w: Weights) -> list[Tensor]:
    return [w.activations[0](w.clipped(x + states[0] @ w.recurrence.t() + w.bias))]


def gru_cell(x: Tensor, states: list[Tensor], w: Weights, linear_before_reset: int) -> list[Tensor]:
    (h,), (f, g), size = states, w.activations, states[0].shape[1]
    gates = x[:, : 2 * size] + h @ w.recurrence[: 2 * size].t() + w.bias[: 2 * size]
    update, reset = aten.split(f(w.clipped(gates)), size, 1)
    matrix, bias = w.recurrence[2 * size :].t(), w.bias[2 * size :]
    memory = reset * (h @ matrix + bias) if linear_before_reset else (reset * h) @ matrix + bias
    return [(1 - update) * g(w.clipped(x[:, 2 * size :] + memory)) + update * h]


def lstm_cell(x: Tensor, states: list[Tensor], w: Weights, input_forget: int) -> list[Tensor]:
    (h, c), (f, g, squash), size = states, w.activations, states[0].shape[1]
    gates = x + w.rounded(h) @ w.recurrence.t() + w.bias
    to_input, to_output, to_forget, to_cell = aten.split(gates, size, 1)
    peep_input, peep_output, peep_forget = aten.split(w.peepholes, size)
    taken = f(w.clipped(to_input + peep_input * c))
    kept = 1 - taken if input_forget else f(w.clipped(to_forget + peep_forget * c))
    c = kept * c + taken * g(w.clipped(to_cell))
    return [f(w.clipped(to_output + peep_output * c)) * squash(c), c]


def lstm_of(input_forget: int) -> Cell:
    step = functools.partial(lstm_cell, input_forget=input_forget)
    return Cell(step, 4, ["Sigmoid", "Tanh", "Tanh"])


def activations_of(
    names: Sequence[str], alphas: Floats, betas: Floats
) -> list[Callable[[Tensor], Tensor]]:
    """Each function takes the next alpha and beta, if it has a use for them."""
    found, supplies = [], (iter(alphas or ()), iter(betas or ()))
    for name in names:
        require_one_of(name.lower(), ACTIVATIONS, "activations")
        function, defaults = ACTIVATIONS[name.lower()]
        values = list(map(next, supplies, defaults))
        found.append(functools.partial(lambda f, values, x: f(x, *values), function, values))
    return list(found)


def _over_time(
    cell: Callable[..., list[Tensor]],
    gates: Tensor,
    states: list[Tensor],
    lens: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """The outputs of all steps, then the last states. A sequence that has ended keeps its state."""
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


def layer(
    cell: Cell,
    operands: Operands,
    initial: dict[str, Tensor | None],
    activation_alpha: Floats,
    activation_beta: Floats,
    activations: Sequence[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> list[Tensor]:
    (x, weight, recurrence, bias, lens, peepholes), (step, gates, defaults, rounded) = (
        operands,
        cell,
    )
    require_one_of(direction, ("forward", "reverse", "bidirectional"), "direction")
    require(
        x.ndim == recurrence.ndim == 3, f"'X' {x.shape} and 'R' {recurrence.shape} need 3 axes."
    )
    directions, size = 1 + (direction == "bidirectional"), hidden_size or recurrence.shape[2]
    x = x.transpose(0, 1) if layout else x
    steps, batch, features = x.shape
    require_shape(weight, (directions, gates * size, features), "W")
    require_shape(recurrence, (directions, gates * size, size), "R")
    require_shape(bias, (directions, 2 * gates * size), "B")
    require_shape(lens, (batch,), "sequence_lens")
    require_shape(peepholes, (directions, 3 * size), "P")
    for name, state in initial.items():
        require_shape(
            state, (batch, directions, size) if layout else (directions, batch, size), name
        )
    functions = activations_of(
        activations or defaults * directions, activation_alpha, activation_beta
    )
    if len(functions) not in (len(defaults) * directions, 2 if gates == 1 else 0):
        raise InvalidValueError(
            f"'activations' needs {len(defaults) * directions}, found {activations}."
        )

    def one_direction(index: int) -> list[Tensor]:
        def part(tensor: Tensor | None, *shape: Dim) -> Tensor:
            return (zeros(shape, x) if tensor is None else tensor[index]).to(widened(x.dtype))

        before, after = aten.split(part(bias, 2 * gates * size), gates * size)
        own = functions[index * len(defaults) :][: len(defaults)]
        clipped = (lambda t: t) if clip is None else (lambda t: aten.clamp(t, -clip, clip))
        w = Weights(part(recurrence), after, part(peepholes, 3 * size), own, clipped, rounded)
        given = [s.transpose(0, 1) if layout and s is not None else s for s in initial.values()]
        states = [part(state, batch, size) for state in given]
        inputs = rounded(x.to(widened(x.dtype))) @ part(weight).t() + before
        backwards = index == 1 or direction == "reverse"
        ends = None if lens is None else _sequence_lengths(lens, steps)
        return _over_time(functools.partial(step, w=w), inputs, states, ends, backwards)

    shape = (steps, directions, batch, size)
    if is_meta_or_empty(shape, x):
        y, *last = zeros(shape, x), *(zeros(shape[1:], x) for _ in initial)
    else:
        both = zip(*map(one_direction, range(directions)), strict=True)
        y, *last = (aten.stack(list(each), -3).to(x.dtype) for each in both)
    return [y.permute(2, 0, 1, 3), *(s.transpose(0, 1) for s in last)] if layout else [y, *last]


def _sequence_lengths(lens: Tensor, steps: Dim) -> Tensor:
    """The checked lengths as a column, with a row for each sequence."""
    found = lens.tolist()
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
) -> list[Tensor]:
    cell = Cell(rnn_cell, 1, ["Tanh"])
    operands = x, weight, recurrence, bias, lens, None
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return layer(cell, operands, {"initial_h": initial_h}, *options)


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
) -> list[Tensor]:
    cell = Cell(
        functools.partial(gru_cell, linear_before_reset=linear_before_reset), 3, ["Sigmoid", "Tanh"]
    )
    operands = x, weight, recurrence, bias, lens, None
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return layer(cell, operands, {"initial_h": initial_h}, *options)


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
) -> list[Tensor]:
    cell = lstm_of(input_forget)
    operands = x, weight, recurrence, bias, lens, peepholes
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return layer(cell, operands, {"initial_h": initial_h, "initial_c": initial_c}, *options)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require_one_of((batch_axis, time_axis), [(1, 0), (0, 1)], "batch_axis and time_axis")
    require(x.ndim > 1, f"'input' needs a batch and a time axis, found shape {x.shape}.")
    require_shape(lens, (x.shape[batch_axis],), "sequence_lens")
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x)
    ends, steps = (
        _sequence_lengths(lens, x.shape[time_axis]),
        aten.arange(x.shape[time_axis], device=x.device),
    )
    places = aten.where(steps < ends, ends - 1 - steps, steps).permute(batch_axis, time_axis)
    places = places.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return aten.gather(x, time_axis, places.expand(x.shape))
