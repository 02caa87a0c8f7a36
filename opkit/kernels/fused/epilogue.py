"""The activations that a fused operator can apply to its sums. cpu/epilogue.h has them in C++.

An operator takes one as `str activation="none", float alpha=0, float beta=0`, as in oneDNN.
`clamp` keeps a number between alpha and beta, and alpha is the slope of `leaky_relu`.
"""

from collections.abc import Callable

import numpy as np

from opkit.backends import sources
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.kernels.aten.pointwise.activations import numpy_gelu
from opkit.kernels.aten.pointwise.unary import sigmoid
from opkit.kernels.cpu.launch import KERNELS

ACTIVATIONS = sources.enumerators(KERNELS / "cpu/epilogue.h", "Activation")
_CURVES: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "gelu": lambda x: numpy_gelu(x, "none"),
    "gelu_tanh": lambda x: numpy_gelu(x, "tanh"),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def activation_code(activation: str) -> int:
    """What a kernel casts to `Activation`. A shape rule calls it to check the name."""
    if activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise InvalidValueError(f"'activation' must be one of {names}, found {activation!r}.")
    return ACTIVATIONS.index(activation)


def activate(x: Array, activation: str, alpha: float = 0, beta: float = 0) -> Array:
    """The activation in NumPy."""
    if activation == "clamp":
        x = np.where(x < alpha, alpha, x)
        return np.where(x > beta, beta, x)
    if activation == "leaky_relu":
        return np.where(x > 0, x, x * alpha)
    return _CURVES[activation](x)
