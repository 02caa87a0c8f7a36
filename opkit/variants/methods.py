"""The tensor's methods that call operators or autograd, which core does not know.

Most are derived: `x.name(...)` is `ok.name(x, ...)`. Here are the others, such as `a + b`, `x[1:]`
and `x.to(...)`. All go onto `TensorBase`, so nothing that `Tensor` itself defines is replaced.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from opkit.core import creation, display, dtypes
from opkit.core.devices import DEVICES, as_device
from opkit.core.dims import Dim, SymDim
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor, export_checks, untracked
from opkit.core.tensor_base import TensorBase
from opkit.dispatch.lookup import ops
from opkit.dispatch.tracing import summary
from opkit.kernels import indexing
from opkit.kernels.typed import aten
from opkit.transforms.autograd import attributes, engine
from opkit.variants import constants, functional
from opkit.variants.aten import METHODS
from opkit.variants.function import Function
from opkit.variants.missing import not_of_a_tensor

_OPERANDS = (Tensor, int, float, complex, np.generic, SymDim)
# Python's name for an operation, and aten's.
_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "div",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}
_CASTS = ("bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double")


def _derived(name: str) -> Callable[..., object]:
    function = Function(name)

    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return function(self, *args, **kwargs)  # type: ignore[no-any-return]

    method.__doc__ = f"`ok.ops.aten.{name}` of this tensor, with PyTorch's argument forms."
    return method


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return getattr(ops.aten, name)(self)  # type: ignore[no-any-return]

    return method


def _binary(name: str, reflected: bool = False, **options: str) -> Callable[..., Tensor]:
    def method(self: Tensor, other: object, /) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented  # type: ignore[no-any-return]
            other = functional.tensor(other)
        operands = (other, self) if reflected else (self, other)
        return getattr(ops.aten, name)(*operands, **options)  # type: ignore[no-any-return]

    return method


def _cast(target: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *, non_blocking: bool = False) -> Tensor:
        return to(self, target)

    method.__doc__ = f"`to({target!r})`."
    return method


def to(
    self: Tensor,
    *targets: object,
    dtype: object = None,
    device: str | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: str | None = None,
) -> Tensor:
    """On another device, in another dtype, or like another tensor; `self` if nothing changes."""
    flags = [target for target in targets[1:] if isinstance(target, bool)]
    copy = copy or any(flags[1:])  # the first is `non_blocking`
    for target in targets[: len(targets) - len(flags)]:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, str) and target.removesuffix(":0") in DEVICES:
            device = target
        elif target is not None:
            dtype = _dtype_to_convert_to(target)
    same_dtype = dtype is None or dtypes.tensor_dtype(dtype) == self.dtype
    same_device = device is None or as_device(device) is self.storage.device
    same_format = memory_format in (None, "preserve") or self.is_contiguous(memory_format)
    if same_dtype and same_device and same_format and not copy:
        return self
    return aten._to_copy(self, dtype=dtype, device=device, memory_format=memory_format)


def _dtype_to_convert_to(target: object) -> dtypes.DType:
    try:
        return dtypes.tensor_dtype(target)
    except DTypeError:
        raise DTypeError(
            f"to: {target!r} is no dtype, and no device either.\n"
            f"The dtypes are {', '.join(map(str, dtypes.REAL))}.\n"
            f"The devices are {', '.join(map(repr, DEVICES))}."
        ) from None


def _type(self: Tensor, dtype: object = None) -> Tensor:
    """In another dtype."""
    if dtype is None:
        raise ArgumentError("type: it needs a dtype to convert to. To read the dtype, use .dtype.")
    return to(self, dtype=dtype)


def _new_tensor(
    self: Tensor,
    data: object,
    *,
    dtype: object = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`ok.tensor(data)`, with this tensor's dtype and device unless others are given."""
    dtype = self.dtype if dtype is None else dtype
    return functional.tensor(data, dtype, device or self.device, requires_grad=requires_grad)


def _where(self: Tensor, condition: Tensor, other: Tensor | float) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return aten.where(condition, self, other)


def _split(self: Tensor, split_size: Dim | Sequence[Dim], dim: int = 0) -> tuple[Tensor, ...]:
    """Views along `dim`, all of one length or of the lengths in a list."""
    return functional.split(self, split_size, dim)


def _nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the elements that are not 0: a row for each, or a tensor for each axis."""
    return functional.nonzero(self, as_tuple=True) if as_tuple else functional.nonzero(self)


def _norm(
    self: Tensor,
    p: float | str | None = "fro",
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Tensor:
    """The p-norm of the elements along `dim`, taken as one vector."""
    return functional.norm(self, p, dim, keepdim, dtype=dtype)


def _fill_diagonal(self: Tensor, fill_value: float) -> Tensor:
    """Fill a matrix's main diagonal in place."""
    if self.ndim != 2:
        raise ShapeError(f"fill_diagonal_: it takes a matrix, found shape {self.shape}.")
    self.diagonal().fill_(fill_value)
    return self


def _layout(self: Tensor) -> str:
    """Always `ok.strided`, since there are no sparse tensors."""
    return constants.strided


def _transposed(self: Tensor) -> Tensor:
    """A view with the axes in reverse order."""
    return aten.permute(self, list(reversed(range(self.ndim))))


def _matrix_transposed(self: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    return aten.mT(self)


def _data(self: Tensor) -> Tensor:
    """The same memory with no history, as `detach()` gives it."""
    return aten.detach(self)


def _set_data(self: Tensor, data: Tensor) -> None:
    """Take the memory of `data`. `p.data -= step` ends with this call too."""
    if not isinstance(data, Tensor):
        raise ArgumentError(f".data must be a Tensor, found {type(data).__name__}.")
    if (data.shape, data.dtype, data.device) != (self.shape, self.dtype, self.device):
        raise InvalidValueError(f".data must be {summary(self)}, found {summary(data)}.")
    if (data.storage, data.offset, data.strides) == (self.storage, self.offset, self.strides):
        return
    if type(self) is not Tensor or type(data) is not Tensor or not self.is_leaf:
        raise InvalidValueError(
            "only a leaf can take other memory as its .data, and not during a capture.\n"
            "Use .copy_(data) to take the values."
        )
    self.descriptor, self.storage, self.offset = data.descriptor, data.storage, data.offset
    self.dynamism, self.bound, self._array_source = "static", None, None


def _positive(self: Tensor) -> Tensor:
    return self


def _length(self: Tensor) -> int:
    if not self.shape:
        raise ArgumentError("a 0-dim tensor has no length; use .item() for its value.")
    return int(self.shape[0])


def _rows(self: Tensor) -> Iterator[Tensor]:
    return (indexing.get_item(self, row) for row in range(_length(self)))


def _contains(self: Tensor, value: object, /) -> bool:
    matches = self == value
    return isinstance(matches, Tensor) and bool(matches.sum())


def _index(self: Tensor) -> int:
    if self.dtype in dtypes.FLOATS or self.descriptor.numel != 1:
        raise ArgumentError(f"only a single integer can be an index, found {summary(self)}.")
    return int(self)


def _get_item(self: Tensor, index: object, /) -> Tensor:
    return indexing.get_item(self, index)  # type: ignore[no-any-return]


def _set_item(self: Tensor, index: object, value: object, /) -> None:
    if isinstance(value, np.ndarray | list | tuple):
        value = creation.tensor(value, self.dtype)
    indexing.set_item(self, index, value)


def _text(self: Tensor) -> str:
    return display.tensor_text(untracked(self), attributes.repr_facts(self))


def _missing(self: Tensor, name: str) -> NoReturn:
    raise not_of_a_tensor(name, Tensor)


def _operators() -> dict[str, Callable[..., Tensor]]:
    methods = {
        "__matmul__": _binary("matmul"),
        "__rmatmul__": _binary("matmul", reflected=True),
        "__pos__": _positive,
    }
    for python, name in _ARITHMETIC.items():
        options: Any = {"rounding_mode": "floor"} if python == "floordiv" else {}
        methods[f"__{python}__"] = _binary(name, **options)
        methods[f"__r{python}__"] = _binary(name, reflected=True, **options)
        methods[f"__i{python}__"] = _binary(f"{name}_", **options)
    methods |= {f"__{name}__": _binary(name) for name in _COMPARISONS}
    return methods | {f"__{python}__": _unary(name) for python, name in _UNARY.items()}


WRITTEN: dict[str, Callable[..., object] | property] = {
    **_operators(),
    "__len__": _length,
    "__iter__": _rows,
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "__contains__": _contains,
    "__index__": _index,
    "__repr__": _text,
    "__copy__": attributes.shallow_copy,
    "__deepcopy__": attributes.deep_copy,
    "to": to,
    "type": _type,
    **{target: _cast(target) for target in (*_CASTS, "cpu", "cuda")},
    "new_tensor": _new_tensor,
    "where": _where,
    "split": _split,
    "nonzero": _nonzero,
    "norm": _norm,
    "unique": functional.unique,
    "unique_consecutive": functional.unique_consecutive,
    "dist": functional.dist,
    "cross": functional.cross,
    "is_complex": functional.is_complex,
    "fill_diagonal_": _fill_diagonal,
    "layout": property(_layout),
    "T": property(_transposed),
    "mT": property(_matrix_transposed),
    "data": property(_data, _set_data),
    "requires_grad": property(attributes.requires_grad, attributes.set_requires_grad),
    "requires_grad_": attributes.requires_grad_,
    "grad": property(attributes.get_grad, attributes.set_grad),
    "grad_fn": property(attributes.grad_fn),
    "is_leaf": property(attributes.is_leaf),
    "backward": engine.backward,
}


def _attach() -> None:
    # Set after the class was made, `__eq__` leaves the hash by identity in place, as in PyTorch.
    derived = {name: _derived(name) for name in METHODS}
    for name, method in (derived | WRITTEN | {"__getattr__": _missing}).items():
        if callable(method) and "<locals>" in method.__qualname__:  # name it, for help() and errors
            method.__name__, method.__qualname__ = name, f"Tensor.{name}"
        setattr(TensorBase, name, method)


_attach()
export_checks.append(attributes.check_exportable)
