"""One step in time of each recurrent layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opkit.graph.onnx.ops.activations import hard_sigmoid, softplus, softsign, thresholded_relu
from opkit.graph.onnx.ops.table import aten
from opkit.graph.onnx.ops.windows import one_of

Floats = Sequence[float] | None

# A function of x, and the defaults of the alpha and beta that it takes as well.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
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
    """A step from the states to the next, its number of gates and its usual activations."""

    step: Callable[..., list[Any]]
    gates: int
    activations: list[str]


class Weights(NamedTuple):
    """All that a cell needs for one direction, but for the input's share of its gates."""

    recurrence: Any
    bias: Any  # of the recurrence
    peepholes: Any
    activations: list[Callable[[Any], Any]]
    clipped: Callable[[Any], Any]


def rnn_cell(x: Any, states: list[Any], w: Weights) -> list[Any]:
    return [w.activations[0](w.clipped(x + states[0] @ w.recurrence.t() + w.bias))]


def gru_cell(x: Any, states: list[Any], w: Weights, linear_before_reset: int) -> list[Any]:
    (h,), (f, g), size = states, w.activations, states[0].shape[1]
    gates = x[:, : 2 * size] + h @ w.recurrence[: 2 * size].t() + w.bias[: 2 * size]
    update, reset = aten.split(f(w.clipped(gates)), size, 1)
    matrix, bias = w.recurrence[2 * size :].t(), w.bias[2 * size :]
    memory = reset * (h @ matrix + bias) if linear_before_reset else (reset * h) @ matrix + bias
    return [(1 - update) * g(w.clipped(x[:, 2 * size :] + memory)) + update * h]


def lstm_cell(x: Any, states: list[Any], w: Weights, input_forget: int) -> list[Any]:
    (h, c), (f, g, squash), size = states, w.activations, states[0].shape[1]
    to_input, to_output, to_forget, to_cell = aten.split(x + h @ w.recurrence.t() + w.bias, size, 1)
    peep_input, peep_output, peep_forget = aten.split(w.peepholes, size)
    taken = f(w.clipped(to_input + peep_input * c))
    kept = 1 - taken if input_forget else f(w.clipped(to_forget + peep_forget * c))
    c = kept * c + taken * g(w.clipped(to_cell))
    return [f(w.clipped(to_output + peep_output * c)) * squash(c), c]


def activations_of(
    names: Sequence[str], alphas: Floats, betas: Floats
) -> list[Callable[[Any], Any]]:
    """Each function takes the next alpha and beta, if it has a use for them."""
    found, supplies = [], (iter(alphas or ()), iter(betas or ()))
    for name in names:
        one_of(name.lower(), _ACTIVATIONS, "activations")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = list(map(next, supplies, defaults))
        found.append(functools.partial(lambda f, values, x: f(x, *values), function, values))
    return list(found)
