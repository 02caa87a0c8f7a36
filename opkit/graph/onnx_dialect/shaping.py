"""Operators that make tensors, or rearrange them."""

from collections.abc import Sequence
from typing import Any

from opkit.core.conditions import known, require, wrap_axes, wrap_axis
from opkit.core.dims import Dim, Shape, product
from opkit.core.tensor import Tensor
from opkit.graph.constants import Constant
from opkit.graph.contents import elements
from opkit.graph.onnx_dialect.table import aten, operator


def _listed(tensor: Tensor, name: str) -> Shape:
    require(tensor.ndim == 1, f"{name!r} must have one axis, found shape {tensor.shape}.")
    return elements(tensor, name)


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Constant | None = None) -> Any:
    number, dtype = (0, "float32") if value is None else (value.tensor.item(), value.tensor.dtype)
    return aten.full(_listed(shape, "input"), number, dtype=dtype, device=shape.device)


@operator("Reshape", since=5)
def reshape(data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Any:
    lens = list(_listed(shape, "shape"))
    for axis, length in enumerate(lens):
        if known(length == 0) and not allowzero:  # 0 means "as it was"
            require(axis < data.ndim, f"the 0 on axis {axis} copies no length of {data.shape}.")
            lens[axis] = data.shape[axis]
    return aten.reshape(data, lens)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Any:
    require(-x.ndim <= axis <= x.ndim, f"'axis' is {axis}, but the input has shape {x.shape}.")
    return aten.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Unsqueeze")
def unsqueeze(data: Tensor, *, axes: Sequence[Dim]) -> Any:
    for axis in sorted(wrap_axes(map(int, axes), data.ndim + len(axes), "axes")):
        data = aten.unsqueeze(data, axis)
    return data


@operator("Unsqueeze", since=13)
def unsqueeze_by_input(data: Tensor, axes: Tensor) -> Any:
    return unsqueeze(data, axes=elements(axes, "axes"))


@operator("Transpose")
def transpose(data: Tensor, *, perm: list[int] | None = None) -> Any:
    return aten.permute(data, list(reversed(range(data.ndim))) if perm is None else perm)


@operator("Concat", since=4)
def concat(*inputs: Tensor, axis: int) -> Any:
    shapes = [tensor.shape for tensor in inputs]
    require(len(set(map(len, shapes))) == 1, f"shapes {shapes} must all have the same rank.")
    return aten.cat(list(inputs), wrap_axis(axis, inputs[0].ndim, "axis"))
