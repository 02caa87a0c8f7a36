"""If, and what a value is known to be when it is one of two."""

from typing import Any

from opkit.core.conditions import fresh_dim, known, require
from opkit.core.dims import Dim, SymDim, Truth, negated, select
from opkit.core.dtypes import FLOATS
from opkit.core.errors import (
    DTypeError,
    GraphError,
    IndexingError,
    ShapeError,
    UndecidedError,
    ZeroDivisorError,
)
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body
from opkit.graph.ir.fake_tensor import FakeTensor, is_small, shape_of, truth
from opkit.graph.ir.shapes import Contents, TensorShape
from opkit.graph.onnx.ops.table import operator


def attempt(body: Body, *inputs: Tensor, when: Truth | None) -> list[Tensor] | Exception:
    """The outputs of a subgraph that may not run, or the error if its shapes can never fit.

    The model then works only at sizes at which the subgraph does not run.
    """
    try:
        return body(*inputs, when=when)
    except UndecidedError:
        raise
    except (ShapeError, IndexingError, ZeroDivisorError) as error:
        if when is True:
            raise
        if when is not None:
            require(negated(when), str(error))
        return error


def only_element(tensor: Tensor, name: str) -> Tensor:
    require(tensor.descriptor.numel == 1, f"{name!r} must hold one element, found {tensor.shape}.")
    return tensor


def flag(tensor: Tensor, name: str) -> Truth | None:
    """A bool operand, or None if data decides."""
    return truth(tensor, name) if is_small(only_element(tensor, name).shape) else None


def are_same(a: Any, b: Any) -> bool:
    """Whether two lengths or elements are known to be equal."""
    return a is not None and b is not None and type(a) is type(b) and known(a == b)


def either(when: Truth | None, a: Tensor, b: Tensor, why: str) -> Tensor | TensorShape:
    """`a` when `when` holds, else `b`. If data decides, only what they share is known."""
    if a.dtype != b.dtype:
        raise DTypeError(f"an output must have one dtype, found {a.dtype} and {b.dtype}.")
    if isinstance(when, bool):
        return a if when else b
    if a.ndim != b.ndim:
        return TensorShape(None, a.dtype)

    def length(first: Dim, second: Dim) -> Dim:
        if known(first == second):
            return first
        return fresh_dim(why) if when is None else select(when, first, second)

    return FakeTensor(tuple(map(length, a.shape, b.shape)), a.dtype, shared_contents(a, b, when))


def shared_contents(a: Tensor, b: Tensor, when: Truth | None = None) -> Contents | None:
    first, second = shape_of(a).contents, shape_of(b).contents
    if first is None or second is None or a.shape != b.shape:
        return None

    def element(one: Any, other: Any) -> Any:
        if are_same(one, other):
            return one
        are_whole = a.dtype not in FLOATS and all(isinstance(e, int | SymDim) for e in (one, other))
        return select(when, one, other) if when is not None and are_whole else None

    return tuple(map(element, first, second))


@operator("If")
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body, outputs: int) -> Any:
    for branch in (then_branch, else_branch):
        if (count := len(branch.graph.pushes)) != outputs:
            raise GraphError(f"it has {outputs} outputs, but one of its branches gives {count}.")
    when = flag(cond, "cond")
    if isinstance(when, bool):
        return then_branch() if when else else_branch()
    first = attempt(then_branch, when=when)
    if isinstance(first, Exception):
        return else_branch()
    second = attempt(else_branch, when=None if when is None else negated(when))
    if isinstance(second, Exception):
        return then_branch()  # the only one that can run, so its conditions are the model's
    why = "its branches give different lengths, and data decides between them."
    return [either(when, a, b, why) for a, b in zip(first, second, strict=True)]
