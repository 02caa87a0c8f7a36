"""Activations. Those that are missing here, such as HardSwish and Mish, come from their bodies."""

from typing import Any

from opkit.core.conditions import wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import float16, widened
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn
from opkit.graph.onnx_dialect.arithmetic import same_as
from opkit.graph.onnx_dialect.table import aten, operator

for _name in ("Relu", "Sigmoid", "Tanh"):
    operator(_name)(same_as(_name.lower()))


@operator("LeakyRelu", since=6)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Any:
    return aten.leaky_relu(x, alpha)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Any:
    return aten.where(x < 0, x * slope, x)


@operator("Softplus")
def softplus(x: Tensor) -> Any:
    """ONNX's body, log(exp(x) + 1), overflows from 89 on."""
    return aten.relu(x) + aten.log1p(aten.exp(-aten.abs(x)))


def _softmax(x: Tensor, axis: int) -> Any:
    """In float16 each step is rounded, as in ONNX's body. aten's would round only once."""
    if x.dtype != float16 or x.device == "meta" or not x.descriptor.numel:
        return aten._softmax(x, axis, False)
    weights = aten.exp(x - aten.amax(x, [axis], True))
    total = aten.sum(weights, [axis], True, dtype=widened(x.dtype))
    rounded = total.to(x.dtype)
    return (weights / aten.where(aten.isinf(rounded), total, rounded)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Any:
    """Through log1p, since aten's gives 0 for a probability that rounds to 1."""
    if x.device == "meta" or not x.descriptor.numel:
        return aten._log_softmax(x, axis, False)
    wide = x.to(widened(x.dtype))
    shifted = wide - aten.amax(wide, [axis], True)
    is_top = shifted == 0
    others = aten.sum(aten.where(is_top, 0, aten.exp(shifted)), [axis], True)
    return (shifted - aten.log1p(others + (aten.sum(is_top, [axis], True) - 1))).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Any:
    if x.device == "meta" or not x.descriptor.numel:  # argmax would want elements
        return StandIn(x.shape, x.dtype) if x.device == "meta" else x
    return aten.scatter.value(aten.full_like(x, 0), axis, aten.argmax(x, axis, True), 1)


def _along_an_axis(name: str, function: Any) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Any:
        return function(x, wrap_axis(axis, x.ndim, "axis"))

    @operator(name)
    def over_all_axes_from(x: Tensor, *, axis: int = 1) -> Any:
        axis = wrap_axis(axis, x.ndim, "axis")
        rows = aten.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
        return aten.reshape(function(rows, axis), x.shape)


_along_an_axis("Softmax", _softmax)
_along_an_axis("LogSoftmax", _log_softmax)
_along_an_axis("Hardmax", _hardmax)
