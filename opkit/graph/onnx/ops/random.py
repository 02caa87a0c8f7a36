"""Random operators. They draw from opkit's generator, which `ok.manual_seed` sets."""

from opkit.core import dtypes
from opkit.core.conditions import require
from opkit.core.dims import Shape
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.onnx.ops.common import scalar, upcast
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_FLOAT, _INT32 = 1, 6  # values of TensorProto.DataType

_RANDOM = (Tag.nondeterministic_seeded,)


def _scaled_and_shifted(draws: Tensor, scale: float, shift: float) -> Tensor:
    return (upcast(draws) * scale + shift).to(draws.dtype)


@operator("RandomNormal", tags=_RANDOM)
def random_normal(
    *,
    shape: Shape,
    dtype: int = _FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    device: str,
) -> Tensor:
    return _scaled_and_shifted(aten.randn(shape, dtype=dtype_of(dtype), device=device), scale, mean)


@operator("RandomUniform", tags=_RANDOM)
def random_uniform(
    *,
    shape: Shape,
    dtype: int = _FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
    device: str,
) -> Tensor:
    return _scaled_and_shifted(
        aten.rand(shape, dtype=dtype_of(dtype), device=device), high - low, low
    )


@operator("RandomNormalLike", tags=_RANDOM)
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    kind = dtype_of(dtype) if dtype else x.dtype
    return _scaled_and_shifted(aten.randn(x.shape, dtype=kind, device=x.device), scale, mean)


@operator("RandomUniformLike", tags=_RANDOM)
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Tensor:
    kind = dtype_of(dtype) if dtype else x.dtype
    return _scaled_and_shifted(aten.rand(x.shape, dtype=kind, device=x.device), high - low, low)


@operator("Bernoulli", since=15, tags=_RANDOM)
def bernoulli(p: Tensor, *, dtype: int = 0, seed: float = 0.0) -> Tensor:
    draws = aten.rand(p.shape, dtype=dtypes.float64, device=p.device)
    return (draws < p).to(dtype_of(dtype) if dtype else p.dtype)


@operator("Multinomial", since=7, tags=_RANDOM)
def multinomial(
    x: Tensor, *, dtype: int = _INT32, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    """`x` holds log-probabilities. With Gumbel noise on each, the largest is a fair draw."""
    require(x.ndim == 2, f"'input' must be a matrix, found shape {x.shape}.")
    if dtype_of(dtype) not in (dtypes.int32, dtypes.int64):
        raise DTypeError(f"'dtype' must be int32 or int64, found {dtype_of(dtype)}.")
    draws = aten.rand([x.shape[0], sample_size, x.shape[1]], dtype=dtypes.float64, device=x.device)
    noisy = aten.unsqueeze(x, 1) - aten.log(-aten.log(draws))
    return aten.argmax(noisy, 2).to(dtype_of(dtype))


def _mask(data: Tensor, value: int, dtype: object) -> Tensor:
    return aten.expand(aten.full([], value, dtype=dtype, device=data.device), data.shape)


# Before opset 12, ONNX leaves the mask undefined outside training. ONNX Runtime gives zeros.
@operator("Dropout", since=7, tags=_RANDOM)
def dropout(data: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return data, _mask(data, 0, data.dtype)


@operator("Dropout", since=10, tags=_RANDOM)
def dropout_with_bool_mask(data: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return data, _mask(data, 0, "bool")


@operator("Dropout", since=12, tags=_RANDOM)
def dropout_by_inputs(
    data: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is not None and data.device == "meta":  # it may draw, so no element is known
        return FakeTensor(data.shape, data.dtype), FakeTensor(data.shape, dtypes.bool_)
    if training is None or not bool(scalar(training, "training_mode")):
        return data, _mask(data, 1, "bool")
    return aten.native_dropout(data, 0.5 if ratio is None else float(scalar(ratio, "ratio")), True)
