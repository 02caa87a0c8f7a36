"""The bodies of the methods that `Tensor` only declares: `a + b`, `x[1:]`, `x.grad`, its repr.

The class itself is in core, which knows no operator. Nothing that it defines is replaced here.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkit.core import creation, display, dtypes
from opkit.core.devices import DEVICES, as_device
from opkit.core.dims import SymDim
from opkit.core.errors import ArgumentError, DTypeError
from opkit.core.tensor import Tensor, export_checks, untracked
from opkit.dispatch.lookup import ops
from opkit.dispatch.tracing import summary
from opkit.kernels import indexing
from opkit.transforms.autograd import attributes, engine
from opkit.transforms.autograd.grad_mode import GradMode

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
# x.name(...) is aten.name(x, ...). Any other operator is reached through ok.ops.
_METHODS = (
    *("t", "transpose", "squeeze", "unsqueeze", "as_strided", "contiguous", "clone", "detach"),
    *("exp", "log", "sqrt", "tanh", "sigmoid", "relu", "abs", "isinf", "isnan", "sum", "mean"),
    *("add", "sub", "mul", "div", "pow", "neg", "amax", "mm", "bmm", "matmul"),
    *("copy_", "fill_", "add_", "sub_", "mul_", "div_", "exp_", "relu_"),
)
_METHODS_OF_A_SHAPE = ("view", "reshape", "permute", "expand")


def tensor(
    data: Any, dtype: object = None, device: str = "cpu", *, requires_grad: bool = False
) -> Tensor:
    """A contiguous copy of `data`. Arrays keep their dtype; Python floats become float32."""
    with GradMode(False):  # a copy of a tensor is a new leaf
        result = creation.tensor(data, dtype, device)
    return attributes.requires_grad_(result, requires_grad)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(ops.aten, name)(self, *args, **kwargs)

    method.__doc__ = f"`ok.ops.aten.{name}` of this tensor."
    return method


def _method_of_a_shape(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *shape: Any, **kwargs: Any) -> Any:
        is_sequence = len(shape) == 1 and isinstance(shape[0], list | tuple | range | np.ndarray)
        args = shape if is_sequence or (kwargs and not shape) else (shape,)
        return getattr(ops.aten, name)(self, *args, **kwargs)

    method.__doc__ = f"`ok.ops.aten.{name}` of this tensor. Give the ints apart, or as one list."
    return method


def _binary(name: str, reflected: bool = False, **options: Any) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = tensor(other)
        return getattr(ops.aten, name)(*((other, self) if reflected else (self, other)), **options)

    return method


def to(self: Tensor, *targets: Any, dtype: Any = None, device: str | None = None) -> Any:
    """On another device, in another dtype, or like another tensor; `self` if nothing changes."""
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
            continue
        if isinstance(target, str) and target.removesuffix(":0") in DEVICES:
            device = target
            continue
        try:
            dtype = dtypes.tensor_dtype(target)
        except DTypeError:
            raise DTypeError(
                f"to: {target!r} is no dtype, and no device either.\n"
                f"The dtypes are {', '.join(map(str, dtypes.REAL))}.\n"
                f"The devices are {', '.join(map(repr, DEVICES))}."
            ) from None
    same_dtype = dtype is None or dtypes.tensor_dtype(dtype) == self.dtype
    if same_dtype and (device is None or as_device(device) is self.storage.device):
        return self
    return ops.aten._to_copy(self, dtype=dtype, device=device)


def _length(self: Tensor) -> int:
    if not self.shape:
        raise ArgumentError("a 0-dim tensor has no length; use .item() for its value.")
    return int(self.shape[0])


def _rows(self: Tensor) -> Iterator[Tensor]:
    return (indexing.get_item(self, row) for row in range(_length(self)))


def _contains(self: Tensor, value: Any) -> bool:
    matches = self == value
    return isinstance(matches, Tensor) and bool(matches.sum())


def _index(self: Tensor) -> int:
    if self.dtype in dtypes.FLOATS or self.descriptor.numel != 1:
        raise ArgumentError(f"only a single integer can be an index, found {summary(self)}.")
    return int(self)


def _set_item(self: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, np.ndarray | list | tuple):
        value = creation.tensor(value, self.dtype)
    indexing.set_item(self, index, value)


def _transposed(self: Tensor) -> Any:
    """A view with the axes in reverse order."""
    return ops.aten.permute(self, list(reversed(range(self.ndim))))


def _zero(self: Tensor) -> Any:
    """Set every element to 0."""
    return ops.aten.fill_(self, 0)


def _text(self: Tensor) -> str:
    return display.tensor_text(untracked(self), attributes.repr_facts(self))


def _attach() -> None:
    methods: dict[str, Any] = {
        "to": to,
        "T": property(_transposed),
        "zero_": _zero,
        "__len__": _length,
        "__iter__": _rows,
        "__getitem__": indexing.get_item,
        "__setitem__": _set_item,
        "__contains__": _contains,
        "__index__": _index,
        "__rmatmul__": _binary("matmul", reflected=True),
        "__matmul__": _binary("matmul"),
        "__pos__": lambda self: self,
        "__repr__": _text,
        "requires_grad": property(attributes.requires_grad, attributes.set_requires_grad),
        "requires_grad_": attributes.requires_grad_,
        "grad": property(attributes.get_grad, attributes.set_grad),
        "grad_fn": property(attributes.grad_fn),
        "is_leaf": property(attributes.is_leaf),
        "__copy__": attributes.shallow_copy,
        "__deepcopy__": attributes.deep_copy,
        "backward": engine.backward,
    }
    for python, aten in _ARITHMETIC.items():
        options: Any = {"rounding_mode": "floor"} if python == "floordiv" else {}
        methods[f"__{python}__"] = _binary(aten, **options)
        methods[f"__r{python}__"] = _binary(aten, reflected=True, **options)
        methods[f"__i{python}__"] = _binary(f"{aten}_", **options)
    methods |= {f"__{name}__": _binary(name) for name in _COMPARISONS}
    methods |= {f"__{python}__": _method(aten) for python, aten in _UNARY.items()}
    methods |= {name: _method(name) for name in _METHODS}
    methods |= {name: _method_of_a_shape(name) for name in _METHODS_OF_A_SHAPE}
    # Set after the class was made, `__eq__` leaves the hash by identity in place, as in PyTorch.
    for name, method in methods.items():
        if "<locals>" in getattr(method, "__qualname__", ""):  # name it, for help() and errors
            method.__name__, method.__qualname__ = name, f"Tensor.{name}"
        setattr(Tensor, name, method)


_attach()
export_checks.append(attributes.check_exportable)
