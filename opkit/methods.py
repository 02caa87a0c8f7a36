"""Everything that is attached to Tensor from above: `a + b`, `x[1:]`, `x.view(2, 3)`, its display.

The class itself is in core, which knows no operator.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkit.core import display, dtypes
from opkit.core.devices import DEVICES, as_device
from opkit.core.dims import SymDim
from opkit.core.errors import ArgumentError, DTypeError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.kernels import indexing

_OPERANDS = (Tensor, int, float, complex, np.generic, np.ndarray, SymDim)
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
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}
# x.name(...) is aten.name(x, ...). Any other operator is reached through ok.ops.
_METHODS = (
    *("t", "transpose", "squeeze", "unsqueeze", "as_strided", "contiguous", "clone", "detach"),
    *("exp", "log", "sqrt", "tanh", "sigmoid", "relu", "abs", "isinf", "isnan", "sum", "mean"),
    *("copy_", "fill_", "add_", "sub_", "mul_", "div_"),
)
_METHODS_OF_A_SHAPE = ("view", "reshape", "permute", "expand")


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(ops.aten, name)(self, *args, **kwargs)


def _method_of_a_shape(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *shape: Any) -> Any:
        is_sequence = len(shape) == 1 and isinstance(shape[0], list | tuple)
        return getattr(ops.aten, name)(self, shape[0] if is_sequence else shape)

    return method


def _binary(name: str, reflected: bool = False, **options: Any) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return getattr(ops.aten, name)(*((other, self) if reflected else (self, other)), **options)

    return method


def to(self: Tensor, *targets: Any, dtype: Any = None, device: str | None = None) -> Any:
    """On another device, in another dtype, or both. It is `self` if nothing changes."""
    for target in targets:
        if isinstance(target, str) and target in DEVICES:
            device = target
            continue
        try:
            dtype = dtypes.tensor_dtype(target)
        except DTypeError as error:
            known = ", ".join(map(repr, DEVICES))
            raise DTypeError(f"{target!r} is no device either ({known}): {error}") from None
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


def _attach() -> None:
    methods: dict[str, Any] = {
        "to": to,
        "__len__": _length,
        "__iter__": _rows,
        "__getitem__": indexing.get_item,
        "__setitem__": indexing.set_item,
        "__matmul__": _binary("matmul"),
        "__pos__": lambda self: self,
        "__repr__": lambda self: display.tensor_text(self, []),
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
    for name, method in methods.items():
        setattr(Tensor, name, method)


_attach()
