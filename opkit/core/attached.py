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

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __rpow__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = _binary

        def __eq__(self, other: object, /) -> Any: ...
        def __ne__(self, other: object, /) -> Any: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator["Tensor"]: ...
        def __getitem__(self, index: object, /) -> "Tensor": ...
        def __setitem__(self, index: object, value: object, /) -> None: ...
        def __getattr__(self, name: str) -> Any: ...  # x.view(2, 3), x.to("sim"), x.grad
