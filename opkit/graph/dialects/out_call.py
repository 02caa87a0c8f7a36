"""A call of an operator that has only an `out=` overload, as a kernel written for ExecuTorch may.

Nothing derives the shapes of its results, so the node holds those that the program has planned.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.conditions import fresh_dim
from opkit.core.creation import empty
from opkit.core.devices import META
from opkit.core.dtypes import DType
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.ir.fake_tensor import DataDependent, FakeTensor, has_memory

OUT_CALL = "out_call"


class Out(NamedTuple):
    """If it is dynamic, `sizes` are upper bounds, and the kernel resizes it."""

    dtype: DType | None
    sizes: tuple[int, ...]
    is_dynamic: bool


def out_call(*args: object, op: Operator, outs: Sequence[Out], device: str) -> list[Tensor]:
    """`args` has every argument but the outs, in the schema's order."""
    if device == META.name:
        return [_on_meta(out, op) for out in outs]
    results = [empty(out.sizes, out.dtype, device) for out in outs]
    if not all(map(has_memory, results)):  # the compiler is tracing, and cannot record a write
        raise DataDependent
    given = list(zip(op.schema.arguments, [*args, *results], strict=True))
    positional = [value for argument, value in given if not argument.kwarg_only]
    op(*positional, **{argument.name: value for argument, value in given if argument.kwarg_only})
    return results


def _on_meta(out: Out, op: Operator) -> Tensor:
    why = f"only the kernel of {op.name} knows it."
    return FakeTensor(tuple(fresh_dim(why) if out.is_dynamic else n for n in out.sizes), out.dtype)
