"""Activation functions, and Softmax with its relatives.

ONNX defines many of them by function bodies, but opkit does not use those. They round every step
and constant to the input's dtype, and some lose digits by subtracting 1 from an exponential.
"""

from collections.abc import Callable

from opkit.core.conditions import wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import FLOATS, float64, int64
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.onnx.ops.common import as_float32, aten_op, require_shape, rounded_once, upcast
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_LEAK, _HARD_SLOPE = as_float32(0.01), as_float32(0.2)
_SELU_ALPHA, _SELU_GAMMA = as_float32(1.6732632423543772), as_float32(1.0507009873554805)

for _name in ("Relu", "Sigmoid", "Tanh"):
    operator(_name)(aten_op(_name.lower()))


@operator("LeakyRelu", since=6)
def leaky_relu(x: Tensor, *, alpha: float = _LEAK) -> Tensor:
    return aten.leaky_relu(x, alpha)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return aten.where(x < 0, x * slope, x)


@operator("ThresholdedRelu", since=10)
@rounded_once
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return aten.where(x > alpha, x, 0)


@operator("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """For integers, the result is truncated after the shift; the attributes are not truncated."""
    real = upcast(x) if x.dtype in FLOATS else x.to(float64)
    is_whole = x.dtype == int64 and bias.is_integer()  # float64 would lose an int64's last digits
    start, shift = (x, int(bias)) if is_whole else (real, bias)
    y = aten.where(real < -lambd, start + shift, aten.where(real > lambd, start - shift, 0))
    return y.to(x.dtype)


@operator("Elu", since=6)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return aten.elu(x, alpha)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return aten.elu(x, alpha, gamma)


@operator("Celu", since=12)
@rounded_once
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """The sign of x chooses the branch. ONNX's body tests x / alpha, which fails if alpha < 0."""
    return aten.where(x < 0, alpha * aten.expm1(x / alpha), x)


@operator("HardSigmoid", since=6)
@rounded_once
def hard_sigmoid(x: Tensor, *, alpha: float = _HARD_SLOPE, beta: float = 0.5) -> Tensor:
    return aten.clamp(alpha * x + beta, 0, 1)


@operator("HardSwish", since=14)
@rounded_once
def hard_swish(x: Tensor) -> Tensor:
    return x * (aten.clamp(x + 3, 0, 6) / 6)  # x / 6 + 0.5 would cancel near -3


@operator("Softsign")
@rounded_once
def softsign(x: Tensor) -> Tensor:
    return x / (1 + aten.abs(x))


@operator("Softplus")
@rounded_once
def softplus(x: Tensor) -> Tensor:
    """ONNX's body, log(exp(x) + 1), overflows from 89 on."""
    return aten.relu(x) + aten.log1p(aten.exp(-aten.abs(x)))


@operator("Mish", since=18)
@rounded_once
def mish(x: Tensor) -> Tensor:
    return x * aten.tanh(softplus(x))


@operator("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return aten.gelu(x, approximate=approximate)


@operator("Swish", since=24)
@rounded_once
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * aten.sigmoid(alpha * x)


@operator("SwiGLU", since=28)
@rounded_once
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    require_shape(value, gate.shape, "B")
    return swish(gate, alpha=alpha) * upcast(value)


@operator("GeGLU", since=29)
@rounded_once
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    require_shape(value, gate.shape, "B")
    return gelu(gate, approximate=approximate) * upcast(value)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if x.device == "meta" or not x.descriptor.numel:  # argmax refuses an empty axis
        return FakeTensor(x.shape, x.dtype) if x.device == "meta" else x
    return aten.scatter.value(aten.full_like(x, 0), axis, aten.argmax(x, axis, True), 1)


def _along_an_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    """Register both forms. Before opset 13, the operator flattened all axes from `axis` on."""

    @operator(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, wrap_axis(axis, x.ndim, "axis"))

    @operator(name)
    def over_all_axes_from(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = wrap_axis(axis, x.ndim, "axis")
        rows = aten.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
        return aten.reshape(function(rows, axis), x.shape)


_along_an_axis("Softmax", lambda x, axis: aten._softmax(x, axis, False))
_along_an_axis("LogSoftmax", lambda x, axis: aten._log_softmax(x, axis, False))
_along_an_axis("Hardmax", _hardmax)
