"""PyTorch's functions that are no operator, or whose Python form differs from the schema's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import ml_dtypes
import numpy as np

from opkit.core import creation, dtypes, promotion
from opkit.core.conditions import broadcast
from opkit.core.devices import as_device
from opkit.core.dims import Dim, Shape, SymDim
from opkit.core.dtypes import DType
from opkit.core.dynamism import set_dynamism
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.transforms.autograd.attributes import requires_grad_
from opkit.transforms.autograd.grad_mode import GradMode, no_grad, recording
from opkit.variants.function import Function

__all__ = [
    "as_tensor",
    "broadcast_shapes",
    "broadcast_tensors",
    "device",
    "einsum",
    "empty",
    "finfo",
    "get_default_dtype",
    "iinfo",
    "inference_mode",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "meshgrid",
    "nonzero",
    "norm",
    "numel",
    "promote_types",
    "split",
    "tensor",
    "tensordot",
    "unique",
]

Axes: TypeAlias = int | Sequence[int]

_aten: Callable[[str], Function] = functools.cache(Function)
inference_mode = no_grad  # PyTorch's also skips bookkeeping that only saves time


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
    if len(args) > 1 and all(isinstance(arg, int | np.integer | SymDim) for arg in args):
        args = (args,)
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
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """The distinct elements in order, then each element's place among them and their counts."""
    values, inverse, counts = _aten("_unique2")(input, sorted, return_inverse, return_counts)
    extras = [inverse] * return_inverse + [counts] * return_counts
    return (values, *extras) if extras else values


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


def device(name: str) -> str:
    """The device of that name, as `Tensor.device` gives it."""
    return as_device(name).name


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
