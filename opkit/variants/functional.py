"""PyTorch's functions that are no operator, or whose Python form differs from the schema's."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, overload

import ml_dtypes
import numpy as np

from opkit.core import creation, dtypes, promotion
from opkit.core.conditions import broadcast
from opkit.core.devices import as_device
from opkit.core.dims import Dim, Shape, SymDim
from opkit.core.dtypes import DType
from opkit.core.dynamism import set_dynamism
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor
from opkit.transforms.autograd.attributes import requires_grad_
from opkit.transforms.autograd.grad_mode import GradMode, no_grad, recording
from opkit.variants.function import Function

__all__ = [
    "as_tensor",
    "broadcast_shapes",
    "broadcast_tensors",
    "cross",
    "device",
    "dist",
    "einsum",
    "empty",
    "finfo",
    "get_default_dtype",
    "iinfo",
    "inference_mode",
    "is_complex",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "meshgrid",
    "nonzero",
    "norm",
    "normalize",
    "numel",
    "promote_types",
    "set_grad_enabled",
    "split",
    "tensor",
    "tensordot",
    "unique",
    "unique_consecutive",
]

Axes: TypeAlias = int | Sequence[int]
Decorated = TypeVar("Decorated", bound=Callable[..., object])

_aten: Callable[[str], Function] = functools.cache(Function)


@overload
def inference_mode(mode: bool = True) -> GradMode: ...
@overload
def inference_mode(mode: Decorated) -> Decorated: ...
def inference_mode(mode: bool | Decorated = True) -> GradMode | Decorated:
    """`no_grad`, or `enable_grad` for False. PyTorch's also skips some bookkeeping."""
    return GradMode(not mode) if isinstance(mode, bool) else no_grad(mode)


class _SetGradMode(GradMode):
    """It switches as soon as it is made. A `with` block or a decorator takes that back first."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(enabled)
        self._before: bool | None = recording.enabled
        recording.enabled = enabled

    def __enter__(self) -> None:
        self._take_back()
        super().__enter__()

    def __call__(self, function: Decorated) -> Decorated:
        self._take_back()
        return super().__call__(function)

    def _take_back(self) -> None:
        if self._before is not None:
            recording.enabled, self._before = self._before, None


def set_grad_enabled(mode: bool) -> GradMode:
    """Switch recording on or off: from now on, in a `with` block, or in a decorated function."""
    return _SetGradMode(bool(mode))


def tensor(
    data: Any, dtype: object = None, device: str | None = "cpu", *, requires_grad: bool = False
) -> Tensor:
    """A contiguous copy of `data`. Arrays keep their dtype; Python floats become float32."""
    with GradMode(False):  # a copy of a tensor is a new leaf
        result = creation.tensor(data, dtype, "cpu" if device is None else device)
    return requires_grad_(result, requires_grad)


def as_tensor(data: object, dtype: object = None, device: str | None = None) -> Tensor:
    """A tensor of `data` that shares the memory of a tensor or an array, unless it must convert."""
    if isinstance(data, np.ndarray):
        data = creation.from_numpy(data)
    if isinstance(data, Tensor):
        return data.to(dtype=dtype, device=device)
    return tensor(data, dtype, device)


def _empty(
    shape: Sequence[Dim | str] | Dim,
    dtype: object = "float32",
    device: str | None = "cpu",
    *,
    dynamism: str = "unbound",
    layout: str | None = None,
    memory_format: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """An uninitialised tensor. Lengths may be given apart, and on "meta" one may be a name."""
    dtype, device = "float32" if dtype is None else dtype, "cpu" if device is None else device
    layout = None if layout == "strided" else layout
    if memory_format is None:
        result = creation.empty(shape, dtype, device, dynamism=dynamism, layout=layout)
    elif layout is None:
        result = _aten("empty")(shape, dtype=dtype, device=device, memory_format=memory_format)
        set_dynamism(result, dynamism)
    else:
        raise InvalidValueError("empty: give 'layout' or 'memory_format', and not both.")
    return result if requires_grad is False else requires_grad_(result, requires_grad)


@overload
def empty(
    shape: Sequence[Dim | str] | Dim,
    dtype: DType | str | type | None = "float32",
    device: str | None = "cpu",
    *,
    dynamism: str = "unbound",
    layout: str | None = None,
    memory_format: str | None = None,
    requires_grad: bool = False,
) -> Tensor: ...
@overload
def empty(
    *shape: Dim,
    dtype: object = "float32",
    device: str | None = "cpu",
    dynamism: str = "unbound",
    layout: str | None = None,
    memory_format: str | None = None,
    requires_grad: bool = False,
) -> Tensor: ...
@functools.wraps(_empty, assigned=["__doc__"])
def empty(*args: Any, **kwargs: Any) -> Tensor:
    if len(args) > 1 and all(isinstance(arg, int | np.integer | SymDim | Tensor) for arg in args):
        args = ([operator.index(arg) if isinstance(arg, Tensor) else arg for arg in args],)
    elif "size" in kwargs:  # PyTorch's name for it
        args = (kwargs.pop("size"), *args)
    return _empty(*args, **kwargs)


def _listed(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
    """Tensors that were given apart, or as one list."""
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums of products, by a formula such as "bij,bjk->bik"."""
    result: Tensor = _aten("einsum")(equation, _listed(operands))
    return result


def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """Each 1-D tensor, expanded to the grid of them all."""
    return tuple(_aten("meshgrid")(_listed(tensors), indexing=indexing or "ij"))


def broadcast_tensors(*tensors: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each tensor, expanded to their common shape."""
    return tuple(_aten("broadcast_tensors")(_listed(tensors)))


def broadcast_shapes(*shapes: Sequence[Dim] | int) -> Shape:
    """The shape that tensors of these shapes would broadcast to."""
    return broadcast(*((shape,) if isinstance(shape, int) else tuple(shape) for shape in shapes))


def split(
    tensor: Tensor, split_size_or_sections: Dim | Sequence[Dim], dim: int = 0
) -> tuple[Tensor, ...]:
    """Views along `dim`, all of one length or of the lengths in a list."""
    return tuple(_aten("split")(tensor, split_size_or_sections, dim))


@overload
def nonzero(
    input: Tensor, *, as_tuple: Literal[False] = False, out: Tensor | None = None
) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False, out: Tensor | None = None) -> Any:
    """The indices of the elements that are not 0: a row for each, or a tensor for each axis."""
    return _aten("nonzero_numpy" if as_tuple else "nonzero")(input, out=out)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Axes | None = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: object = None,
) -> Tensor:
    """The p-norm of the elements along `dim`, taken as one vector. "fro" is the 2-norm."""
    if isinstance(p, str) and p != "fro":
        raise InvalidValueError(f"norm: 'p' must be a number or 'fro', found {p!r}.")
    order = 2 if p is None or isinstance(p, str) else p
    result: Tensor = _aten("linalg_vector_norm")(input, order, dim, keepdim, dtype=dtype, out=out)
    return result


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of the difference."""
    return norm(input - other, p)


def normalize(input: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """Divided by its p-norm along `dim`, or by `eps` where that is larger."""
    return input / norm(input, p, dim, True).clamp_min(eps)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross products of the 3-vectors along `dim`, which defaults to the first such axis."""
    if dim is None:
        dim = next((axis for axis, length in enumerate(input.shape) if length == 3), -1)
    if input.ndim != other.ndim or (input.size(dim), other.size(dim)) != (3, 3):
        raise ShapeError(
            f"cross: both tensors need the same rank and length 3 along axis {dim}; "
            f"found shapes {input.shape} and {other.shape}."
        )
    return (input.roll(1, dim) * other - input * other.roll(1, dim)).roll(1, dim)


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Axes] = 2) -> Tensor:
    """Contract the last `dims` axes of `a` with the first of `b`, or two lists of axes."""
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            most = min(a.ndim, b.ndim)
            raise InvalidValueError(f"tensordot: 'dims' must be from 0 to {most}, found {dims}.")
        dims = range(-dims, 0), range(dims)
    if len(dims) != 2:
        raise ArgumentError(f"tensordot: 'dims' must be an int or two lists, found {dims}.")
    result: Tensor = _aten("tensordot")(a, b, *([d] if isinstance(d, int) else d for d in dims))
    return result


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements in order, then each element's place among them and their counts."""
    name, axes = ("_unique2", ()) if dim is None else ("unique_dim", (dim,))
    results = _aten(name)(input, *axes, sorted, return_inverse, return_counts)
    return _asked_for(results, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but it joins only equal elements that stand next to each other."""
    results = _aten("unique_consecutive")(input, return_inverse, return_counts, dim)
    return _asked_for(results, return_inverse, return_counts)


def _asked_for(results: Sequence[Tensor], inverse: bool, counts: bool) -> object:
    extras = [results[1]] * inverse + [results[2]] * counts
    return (results[0], *extras) if extras else results[0]


def is_complex(input: Tensor) -> bool:
    """False, since opkit has no complex dtypes."""
    return False


def is_tensor(value: object) -> bool:
    """Whether it is an opkit tensor."""
    return isinstance(value, Tensor)


def numel(input: Tensor) -> Dim:
    """How many elements it has."""
    return input.numel()


def is_floating_point(input: Tensor) -> bool:
    """Whether its dtype is one of the four floats."""
    return input.is_floating_point()


def is_grad_enabled() -> bool:
    """False inside `no_grad`."""
    return recording.enabled


def device(name: str, index: int | None = None) -> str:
    """The device of that name, as `Tensor.device` gives it."""
    return as_device(name if index is None else f"{name}:{index}").name


def get_default_dtype() -> DType:
    """The dtype that Python's floats become. It is always float32."""
    return dtypes.float32


def promote_types(type1: object, type2: object) -> DType:
    """The dtype in which tensors of these two meet."""
    return promotion.promote_types(dtypes.tensor_dtype(type1), dtypes.tensor_dtype(type2))


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    min: float
    max: float
    tiny: float
    smallest_normal: float
    resolution: float


class IntInfo(NamedTuple):
    bits: int
    min: int
    max: int


def finfo(dtype: object = "float32") -> FloatInfo:
    """The limits of a floating dtype, as Python numbers."""
    if (dtype := dtypes.tensor_dtype(dtype)) not in dtypes.FLOATS:
        raise DTypeError(f"finfo takes {dtypes.names(dtypes.FLOATS)}, found {dtype}. Use iinfo.")
    info = ml_dtypes.finfo(dtype)
    limits = map(float, (info.eps, info.min, info.max, info.tiny, info.tiny))
    return FloatInfo._make([info.bits, *limits, math.pow(10, -info.precision)])


def iinfo(dtype: object) -> IntInfo:
    """The limits of an integer dtype."""
    if (found := dtypes.tensor_dtype(dtype)) not in dtypes.INTEGERS:
        raise DTypeError(f"iinfo takes {dtypes.names(dtypes.INTEGERS)}, found {found}.")
    info = np.iinfo(found)
    return IntInfo(info.bits, info.min, info.max)
