"""The operators on sequences.

Where the tensors are known one by one, each operator is one on a tuple, and the compiler sees
through it. On "meta" they may not be, and then it works on what they have in common.
"""

from collections.abc import Container, Sequence

from opkit.core.conditions import known, require, require_equal, wrap_axis
from opkit.core.devices import META
from opkit.core.dims import Dim, SymDim
from opkit.core.dtypes import int64
from opkit.core.errors import DTypeError, GraphError, IndexingError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body, only_element, symbols_in
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    is_small,
    lengths,
    partial_elements,
    tensor_of,
)
from opkit.graph.ir.sequences import Common, TensorSequence, either
from opkit.graph.onnx.ops.common import axis_of, shape_operand
from opkit.graph.onnx.schemas import code_of, dtype_of
from opkit.graph.onnx.table import OnnxOp, operator
from opkit.kernels.typed import aten

_MOST_TRACKED = 256  # tensors of one sequence that inference follows one by one


@operator("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[TensorSequence]:
    return [TensorSequence.of([], dtype_of(dtype, "dtype"))]


@operator("SequenceConstruct", since=11)
def sequence_construct(*tensors: Tensor) -> list[TensorSequence]:
    return [TensorSequence.of(tensors, tensors[0].dtype)]


@operator("SequenceLength", since=11)
def sequence_length(sequence: TensorSequence, *, device: str) -> Tensor:
    return tensor_of([sequence.length], (), int64, device)


def _place(position: Tensor | None, length: Dim, last: Dim) -> int | None:
    """The index that a position means, at most `last`, which is the default. None if unknown."""
    index: Dim | None = last
    if position is not None:
        (index,) = partial_elements(only_element(position, "position"), "position")
    if index is None:
        require(last >= 0, "the sequence is empty.")
        return None
    fits, problem = (index >= -length) & (index <= last), f"a sequence of {length} tensors"
    if fits is False:
        raise IndexingError(f"position {index} is out of range for {problem}.")
    require(fits, f"position {index} is out of range for {problem}.")
    if isinstance(index, int) and isinstance(length, int):
        return index + length * (index < 0)
    if position is not None and not position.is_meta:  # while compiling
        raise UndecidedError("'position' must be known as a number.")
    return None


@operator("SequenceAt", since=11)
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor:
    place = _place(position, sequence.length, sequence.length - 1)
    return sequence.any_item() if place is None or not sequence.items else sequence.items[place]


@operator("SequenceInsert", since=11)
def sequence_insert(
    sequence: TensorSequence, tensor: Tensor, position: Tensor | None = None
) -> list[TensorSequence]:
    if tensor.dtype != sequence.dtype:
        raise DTypeError(f"a sequence of {sequence.dtype} cannot take a tensor of {tensor.dtype}.")
    items, place = sequence.items, _place(position, sequence.length, sequence.length)
    if items is None or place is None:
        return [either(sequence, TensorSequence.of([tensor], tensor.dtype), sequence.length + 1)]
    return [TensorSequence.of((*items[:place], tensor, *items[place:]), sequence.dtype)]


@operator("SequenceErase", since=11)
def sequence_erase(
    sequence: TensorSequence, position: Tensor | None = None
) -> list[TensorSequence]:
    items, place = sequence.items, _place(position, sequence.length, sequence.length - 1)
    if items is None or place is None:
        return [either(sequence, sequence, sequence.length - 1)]
    return [TensorSequence.of(items[:place] + items[place + 1 :], sequence.dtype)]


@operator("SplitToSequence", since=11)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[TensorSequence]:
    axis = axis_of(x, axis)
    length, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if split is not None and split.ndim:
        require(split.ndim == 1, f"'split' must have at most one axis, found {split.shape}.")
        if x.is_meta and not is_small(split.shape):
            return [TensorSequence(x.dtype, split.shape[0], None, (*before, None, *after))]
        parts = aten.split_with_sizes(x, shape_operand(split, "split"), axis)
        return [TensorSequence.of(parts, x.dtype)]
    (size,) = (1,) if split is None else lengths(split, "split")
    require(size > 0, f"'split' must be positive, found {size}.")
    if not keepdims and not isinstance(size, int):
        raise UndecidedError("the rank of its tensors depends on 'split'.")
    # ONNX's text ignores `keepdims` beside a `split`. PyTorch's `unbind` counts on it with a 1.
    count, drops_axis = (length + size - 1) // size, not keepdims and size == 1
    if isinstance(count, int) and not (x.is_meta and count > _MOST_TRACKED):
        if drops_axis or not count:
            return [TensorSequence.of(aten.unbind(x, axis) if count else [], x.dtype)]
        sizes = [*[size] * (count - 1), length - size * (count - 1)]
        return [TensorSequence.of(aten.split_with_sizes(x, sizes, axis), x.dtype)]
    if not x.is_meta:  # no program is unrolled for one symbolic count
        raise UndecidedError("the number of its tensors is not a constant.")
    own = () if drops_axis else (size if known(length % size == 0) else None,)
    return [TensorSequence(x.dtype, count, None, (*before, *own, *after))]


@operator("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    require(sequence.length > 0, "the sequence is empty.")
    if sequence.items is not None:
        ranks = {item.ndim for item in sequence.items}
        require(len(ranks) == 1, f"its tensors must have one rank, found {sorted(ranks)}.")
        return (aten.stack if new_axis else aten.cat)(list(sequence.items), axis)
    item = sequence.any_item()
    dims = list(item.shape)
    if new_axis:
        dims.insert(wrap_axis(axis, item.ndim + 1, "axis"), sequence.length)
    elif (sequence.common or ())[axis_of(item, axis)] is not None:
        dims[axis] *= sequence.length
    return FakeTensor(tuple(dims), item.dtype)


@operator("SequenceMap", since=17)
def sequence_map(
    first: TensorSequence, *others: Tensor | TensorSequence, body: Body, outputs: int
) -> list[TensorSequence]:
    """The body gets one tensor of each sequence at a time, and each other input whole."""
    if len(body.graph.pushes) != outputs:
        raise GraphError(f"it has {outputs} outputs, but its body gives {len(body.graph.pushes)}.")
    inputs = first, *others
    sequences = [each for each in inputs if isinstance(each, TensorSequence)]
    for each in sequences:
        require_equal(first.length, each.length, "the lengths of its sequences")
    if first.items and all(each.items for each in sequences):
        rows = [body(*(_item(each, i) for each in inputs)) for i in range(len(first.items))]
        return [TensorSequence.of(column, column[0].dtype) for column in zip(*rows, strict=True)]
    if body.device != META.name or first.items == ():
        return [TensorSequence.of([], dtype) for dtype in body.output_dtypes()]
    steady = symbols_in([*inputs, *body.captured.values()])
    given = [each.any_item() if isinstance(each, TensorSequence) else each for each in inputs]
    return [
        TensorSequence(result.dtype, first.length, None, only_steady(result.shape, steady))
        for result in body(*given, when=first.length > 0)
    ]


def _item(value: Tensor | TensorSequence, index: int) -> Tensor:
    return value if isinstance(value, Tensor) else (value.items or ())[index]


def only_steady(dims: Sequence[Dim | None] | None, steady: Container[str]) -> Common:
    """With None for each length that has another symbol, which is new in each call of a body."""
    if dims is None:
        return None
    varies = (isinstance(n, SymDim) and any(s not in steady for s in n.symbols) for n in dims)
    return tuple(None if is_varying else n for n, is_varying in zip(dims, varies, strict=True))


def construction(sequence: TensorSequence) -> tuple[OnnxOp, dict[str, int]]:
    """The operator that makes this sequence from its tensors, and its attributes."""
    if sequence.items:
        return OnnxOp("SequenceConstruct", 11), {}
    return OnnxOp("SequenceEmpty", 11), {"dtype": code_of(sequence.dtype)}
