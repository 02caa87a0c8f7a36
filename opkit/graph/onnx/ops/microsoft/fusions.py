"""Activations, and products that have taken in a transpose, a scale or an activation."""

from collections.abc import Callable, Sequence

from opkit.core.conditions import require
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.activations import hard_sigmoid, selu, softplus, swish
from opkit.graph.onnx.ops.common import Ints, as_float32, require_shape, rounded_once, upcast
from opkit.graph.onnx.ops.conv import conv
from opkit.graph.onnx.ops.linalg import gemm
from opkit.graph.onnx.ops.microsoft.common import refuse, require_floats
from opkit.graph.onnx.ops.rnn import ACTIVATIONS
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_QUICK_SLOPE = as_float32(1.702)
# By lowercase name: the function, and the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = ACTIVATIONS | {
    "clip": (lambda x, low, high: aten.clamp(x, low, high), (-float("inf"), float("inf"))),
    "hardswish": (lambda x, a, b: x * hard_sigmoid(x, alpha=a, beta=b), (1 / 6, 0.5)),
    "parametricsoftplus": (lambda x, a, b: a * softplus(b * x), (1.0, 1.0)),
    "selu": (lambda x, a, b: selu(x, alpha=a, gamma=b), (1.6732632, 1.050701)),
}


def _gelu(x: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    require_floats(X=x, bias=bias)
    if bias is None:
        return aten.gelu(x, approximate=approximate)
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    require_shape(bias, x.shape[-1:], "bias")
    return aten.gelu(upcast(x) + upcast(bias), approximate=approximate).to(x.dtype)


@operator("com.microsoft.Gelu")
def gelu(x: Tensor) -> Tensor:
    return _gelu(x, None, "none")


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _gelu(x, bias, "none")


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return _gelu(x, bias, "tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = _QUICK_SLOPE) -> Tensor:
    require_floats(X=x)
    return swish(x, alpha=alpha)


def _arranged(x: Tensor, transposes: int, moves_batch: int) -> Tensor:
    """With `moves_batch`, the rows come first, before the batch axes."""
    if moves_batch:
        require(x.ndim > 2, f"to move its batch axes, an input needs 3 axes, found {x.shape}.")
        x = aten.permute(x, [*range(1, x.ndim - 1), 0, x.ndim - 1])
    return aten.transpose(x, -1, -2) if transposes and x.ndim > 1 else x


@operator("com.microsoft.FusedMatMul")
@operator("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    require_floats(A=a, B=b)
    left, right = _arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB)
    if alpha == 1:
        return aten.matmul(left, right)
    return (aten.matmul(upcast(left), upcast(right)) * alpha).to(a.dtype)  # the sums may overflow


@rounded_once
def _activated(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    if not name:
        return x
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"opkit does not implement the 'activation' {name!r}.")
    function, defaults = _ACTIVATIONS[name.lower()]
    if any(each is not None for each in parameters[len(defaults) :]):
        raise InvalidValueError(f"{name} takes {len(defaults)} parameters, found {parameters}.")
    given = zip([*parameters, None, None], defaults, strict=False)
    return function(x, *(default if value is None else value for value, default in given))


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_floats(A=a, B=b, C=c)
    second = activation_gamma if activation == "Selu" else activation_beta
    refuse("FusedGemm", activation_gamma=activation != "Selu" and activation_gamma)
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, [activation_alpha, second])


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require_floats(X=x, W=weight, B=bias, Z=residual)
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    y = conv(x, weight, bias, auto_pad=auto_pad, group=group, pads=pads, **window)
    require_shape(residual, y.shape, "Z")
    return _activated(y if residual is None else y + residual, activation, activation_params)
