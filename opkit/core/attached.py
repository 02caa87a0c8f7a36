"""What `opkit.methods` attaches to Tensor, declared for type checkers and editors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opkit.core.tensor import Tensor


class Attached:
    """Empty when Python runs: core knows no operator, so the bodies come from above."""

    __slots__ = ()

    if TYPE_CHECKING:

        def _unary(self) -> "Tensor": ...
        def _binary(self, other: object, /) -> "Tensor": ...
        def _aten(self, *args: Any, **kwargs: Any) -> "Tensor": ...

        __neg__ = __pos__ = __abs__ = __invert__ = zero_ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = _binary
        __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _binary

        view = reshape = permute = expand = t = transpose = squeeze = unsqueeze = _aten
        as_strided = contiguous = clone = detach = _aten
        exp = log = sqrt = tanh = sigmoid = relu = abs = isinf = isnan = sum = mean = _aten
        add = sub = mul = div = pow = neg = amax = mm = bmm = matmul = _aten
        copy_ = fill_ = add_ = sub_ = mul_ = div_ = exp_ = relu_ = _aten

        requires_grad: bool
        grad: "Tensor | None"

        @property
        def T(self) -> "Tensor": ...
        @property
        def is_leaf(self) -> bool: ...
        @property
        def grad_fn(self) -> Any: ...
        def requires_grad_(self, requires_grad: bool = True) -> "Tensor": ...
        def backward(
            self, gradient: "Tensor | None" = None, *, retain_graph: bool = False
        ) -> None: ...
        def to(
            self, *targets: object, dtype: object = None, device: str | None = None
        ) -> "Tensor": ...
        def __eq__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __len__(self) -> int: ...
        def __index__(self) -> int: ...
        def __iter__(self) -> Iterator["Tensor"]: ...
        def __contains__(self, value: object, /) -> bool: ...
        def __getitem__(self, index: object, /) -> "Tensor": ...
        def __setitem__(self, index: object, value: object, /) -> None: ...
