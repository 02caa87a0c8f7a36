"""A mode that counts floating-point operations as `torch.utils.flop_counter` does.

Only products and convolutions count, at 2 for each multiply-add. Shapes are all that it reads, so
on "meta" it costs no memory, and symbolic lengths give a formula.
"""

from collections.abc import Callable
from typing import Any

from opkit.core.dims import Dim, product
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.transforms.modes import DispatchMode


def _product(left: Tensor, right: Tensor) -> Dim:
    return 2 * left.descriptor.numel * right.shape[-1]


def _convolution(input: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> Dim:
    """Every weight is used once at each position: the output's, or the input's if transposed."""
    batch, _, *positions = (input if transposed else output).shape
    return 2 * batch * product(positions) * weight.descriptor.numel


def _convolution_backward(args: tuple[Any, ...], result: Any) -> Any:
    output, input, weight, *_, transposed, _, groups, wanted = args
    # PyTorch counts the weight's gradient as if there were one group.
    return _convolution(input, weight, output, transposed) * (wanted[0] + wanted[1] * groups)


_FORMULAS: dict[str, Callable[[tuple[Any, ...], Any], Dim]] = {
    "aten::mm": lambda args, result: _product(args[0], args[1]),
    "aten::bmm": lambda args, result: _product(args[0], args[1]),
    "aten::addmm": lambda args, result: _product(args[1], args[2]),
    "aten::addmm_": lambda args, result: _product(args[1], args[2]),
    "aten::convolution": lambda args, result: _convolution(args[0], args[1], result, args[6]),
    "aten::convolution_backward": _convolution_backward,
}


class FlopCounterMode(DispatchMode):
    """Adds up the operations of each operator in `counts`, and of all in `total`."""

    def __init__(self) -> None:
        self.counts: dict[str, Dim] = {}

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = op.schema.name
        if name in _FORMULAS:
            self.counts[name] = self.counts.get(name, 0) + _FORMULAS[name](args, result)
        return result

    @property
    def total(self) -> Dim:
        """The operations counted so far."""
        return sum(self.counts.values())

    def __repr__(self) -> str:
        rows = [*self.counts.items(), ("total", self.total)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {count} FLOPs" for name, count in rows)
