"""`ok.ops.aten` and `ok.ops.fused` with the types of their results, for code written over them."""

from typing import Any, Protocol, Self, TypeVar, cast

from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops

Result = TypeVar("Result", covariant=True)


class Returns(Protocol[Result]):
    """An operator, or one of its overloads. The dispatcher checks the arguments."""

    def __call__(self, /, *args: object, **kwargs: object) -> Result: ...
    def __getattr__(self, overload: str) -> Self: ...


class Aten(Protocol):
    """An operator returns one tensor, unless it is listed here."""

    split: Returns[list[Tensor]]
    split_with_sizes: Returns[list[Tensor]]
    unbind: Returns[list[Tensor]]
    broadcast_tensors: Returns[list[Tensor]]
    nonzero_numpy: Returns[list[Tensor]]
    sort: Returns[tuple[Tensor, Tensor]]
    topk: Returns[tuple[Tensor, Tensor]]
    var_mean: Returns[tuple[Tensor, Tensor]]
    native_dropout: Returns[tuple[Tensor, Tensor]]
    max_pool2d_with_indices: Returns[tuple[Tensor, Tensor]]
    native_layer_norm: Returns[tuple[Tensor, Tensor, Tensor]]
    native_group_norm: Returns[tuple[Tensor, Tensor, Tensor]]
    convolution_backward: Returns[tuple[Tensor, Tensor, Tensor]]
    _native_batch_norm_legit: Returns[tuple[Tensor, Tensor, Tensor]]
    _native_batch_norm_legit_no_training: Returns[tuple[Tensor, Tensor, Tensor]]
    _native_batch_norm_legit_functional: Returns[tuple[Tensor, ...]]
    max: Returns[Any]  # a tensor, or with `dim` the values and their indices
    min: Returns[Any]

    def __getattr__(self, name: str) -> Returns[Tensor]: ...


aten = cast(Aten, ops.aten)
fused = cast(Aten, ops.fused)
