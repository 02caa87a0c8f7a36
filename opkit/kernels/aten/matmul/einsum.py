"""`einsum`, and the products that are special cases of it.

Each axis has a label. Two operands are multiplied by one `bmm`: the labels that both have are its
batch if they are needed later, and otherwise its inner axis. The rest are its rows and columns.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.conditions import broadcast, known, require, require_equal, wrap_axes
from opkit.core.dims import Dim, product
from opkit.core.dtypes import NUMBERS
from opkit.core.errors import InvalidValueError, ShapeError
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.aten import function_only, library
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten

Label: TypeAlias = str | int  # a letter, or for an axis under "...", its place from the end

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Labelled(NamedTuple):
    """A tensor, and a different label for each of its axes."""

    tensor: Tensor
    labels: list[Label]

    def lens(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """A view with its axes in this order, and one of length 1 for each label that it lacks."""
        tensor = aten.permute(
            self.tensor, [self.labels.index(x) for x in labels if x in self.labels]
        )
        for axis, label in enumerate(labels):
            tensor = tensor if label in self.labels else aten.unsqueeze(tensor, axis)
        return tensor

    def grouped(self, *groups: list[Label]) -> Tensor:
        """One axis for each group of labels."""
        shape = [product(self.lens(group)) for group in groups]
        return aten.reshape(self.arranged([*itertools.chain(*groups)]), shape)

    def summed(self, kept: Collection[Label], keeps_dtype: bool) -> "Labelled":
        """Summed over all other labels. Integers become int64, unless it `keeps_dtype`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        tensor = aten.sum(self.tensor, axes, dtype=self.tensor.dtype if keeps_dtype else None)
        return Labelled(tensor, [label for label in self.labels if label in kept])


def _product(left: Labelled, right: Labelled, kept: Collection[Label]) -> Labelled:
    """The product, summed over the labels that are not `kept`."""
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    left, right = (side.summed({*kept, *shared}, bool(inner)) for side in (left, right))
    rows, columns = ([x for x in side.labels if x not in shared] for side in (left, right))
    labels = [*batch, *rows, *columns]
    if not inner:
        return Labelled(left.arranged(labels) * right.arranged(labels), labels)
    result = aten.bmm(left.grouped(batch, rows, inner), right.grouped(batch, inner, columns))
    return Labelled(aten.view(result, [*left.lens([*batch, *rows]), *right.lens(columns)]), labels)


def _split(subscripts: str) -> tuple[str, bool, str]:
    """The letters before "...", whether it is there, and the letters after it."""
    found = _SUBSCRIPTS.fullmatch(subscripts)
    if found is None:
        raise InvalidValueError(
            f"subscripts are letters and at most one '...', found {subscripts!r} in 'equation'."
        )
    return found[1], bool(found[2]), found[3]


def _input_labels(subscripts: str, tensor: Tensor, place: int) -> list[Label]:
    before, has_ellipsis, after = _split(subscripts)
    unnamed = tensor.ndim - len(before) - len(after)
    require(
        unnamed >= 0 if has_ellipsis else unnamed == 0,
        f"the subscripts {subscripts!r} do not fit operand {place}, of shape {tensor.shape}.",
    )
    return [*before, *range(-unnamed, 0), *after]


def _output_labels(subscripts: str | None, inputs: list[list[Label]]) -> list[Label]:
    """With no subscripts: the axes under "...", then each letter that occurs once, in order."""
    every = [*itertools.chain(*inputs)]
    unnamed = sorted({label for label in every if isinstance(label, int)})
    if subscripts is None:
        return [*unnamed, *sorted(x for x in every if isinstance(x, str) and every.count(x) == 1)]
    before, has_ellipsis, after = _split(subscripts)
    for letter in before + after:
        if letter not in every or subscripts.count(letter) > 1:
            problem = "occurs twice" if letter in every else "is in no operand"
            raise InvalidValueError(f"the output's subscript {letter!r} {problem}.")
    return [*before, *(unnamed if has_ellipsis else ()), *after]


def _diagonals(tensor: Tensor, labels: list[Label]) -> Labelled:
    """A label that an operand repeats stands for the diagonal of those axes."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) != second:
            what = f"the lengths of the repeated subscript {label!r}"
            require_equal(tensor.shape[first], tensor.shape[second], what)
            others = [x for axis, x in enumerate(labels) if axis not in (first, second)]
            return _diagonals(aten.diagonal(tensor, 0, first, second), [*others, label])
    return Labelled(tensor, labels)


def _broadcast(operands: list[Labelled]) -> list[Labelled]:
    """Give each label one length. An axis of length 1 that would be stretched is dropped."""
    lens: dict[Label, Dim] = {}
    for tensor, labels in operands:
        for label, length in zip(labels, tensor.shape, strict=True):
            try:
                (lens[label],) = broadcast((lens.get(label, 1),), (length,))
            except ShapeError:
                name = label if isinstance(label, str) else "..."
                raise ShapeError(
                    f"the subscript {name!r} has lengths {lens[label]} and {length}, which do "
                    "not broadcast."
                ) from None

    def fitted(tensor: Tensor, labels: list[Label]) -> Labelled:
        pairs = enumerate(zip(labels, tensor.shape, strict=True))
        ones = [axis for axis, (x, n) in pairs if known(n == 1) and not known(lens[x] == 1)]
        labels = [label for axis, label in enumerate(labels) if axis not in ones]
        tensor = aten.squeeze(tensor, ones) if ones else tensor
        if tensor.descriptor.is_symbolic:  # a named length may turn out to be 1
            tensor = aten.expand(tensor, [lens[label] for label in labels])
        return Labelled(tensor, labels)

    return [fitted(*operand) for operand in operands]


def _pairs(path: list[int] | None, count: int) -> list[tuple[int, int]]:
    """Which two operands to multiply at each step. Their product goes to the end of the list."""
    if path is None:  # from left to right
        return [(0, 1), *((last, 0) for last in range(count - 2, 0, -1))][: count - 1]
    pairs = list(zip(path[::2], path[1::2], strict=False))
    are_valid = (a != b and {a, b} <= {*range(count - step)} for step, (a, b) in enumerate(pairs))
    if count > 1 and (len(path) != 2 * count - 2 or not all(are_valid)):
        raise InvalidValueError(
            f"'path' must hold {count - 1} pairs of places among the operands that are left, "
            f"found {path}."
        )
    return pairs[: count - 1]


@composite(
    library, "einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor", out=None
)
def einsum(equation: str, tensors: list[Tensor], path: list[int] | None) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise InvalidValueError(
            f"'equation' {equation!r} is for {len(terms)} operands, found {len(tensors)}."
        )
    inputs = list(map(_input_labels, terms, tensors, itertools.count()))
    output = _output_labels(right if arrow else None, inputs)
    operands = _broadcast(list(map(_diagonals, tensors, inputs)))
    for pair in _pairs(path, len(tensors)):
        rest = [operand for place, operand in enumerate(operands) if place not in pair]
        kept = {*output, *(label for operand in rest for label in operand.labels)}
        operands = [*rest, _product(operands[pair[0]], operands[pair[1]], kept)]
    result = operands[0].summed(output, keeps_dtype=False).arranged(output)
    return aten.clone(result) if result.storage is tensors[0].storage else result


@composite(
    library, "tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor"
)
def tensordot(self: Tensor, other: Tensor, dims_self: list[int], dims_other: list[int]) -> Tensor:
    """Sum over pairs of axes. The result has the other axes of `self`, then those of `other`."""
    require_dtype(NUMBERS, self=self, other=other)
    require(
        len(dims_self) == len(dims_other) <= min(self.ndim, other.ndim),
        f"'dims_self' {dims_self} and 'dims_other' {dims_other} must pair axes of shapes "
        f"{self.shape} and {other.shape}.",
    )
    ours = wrap_axes(dims_self, self.ndim, "dims_self")
    partners = dict(zip(wrap_axes(dims_other, other.ndim, "dims_other"), ours, strict=True))
    for theirs, axis in partners.items():
        a, b = self.shape[axis], other.shape[theirs]
        problem = f"axis {axis} of 'self' and axis {theirs} of 'other' have lengths {a} and {b}."
        require((a == b) | (a == 1) | (b == 1), problem)
    labels: list[Label] = [partners.get(axis, self.ndim + axis) for axis in range(other.ndim)]
    left, right = _broadcast([Labelled(self, [*range(self.ndim)]), Labelled(other, labels)])
    result = _product(left, right, {*left.labels, *right.labels} - {*ours}).tensor
    return result.to(self.dtype)  # a sum over a broadcast axis made integers int64


@composite(library, "inner(Tensor self, Tensor other) -> Tensor")
def inner(self: Tensor, other: Tensor) -> Tensor:
    if not (self.ndim and other.ndim):
        return self * other
    what = f"the last lengths of 'self' {self.shape} and 'other' {other.shape}"
    require_equal(self.shape[-1], other.shape[-1], what)
    return aten.tensordot(self, other, [-1], [-1])


@composite(library, "outer(Tensor self, Tensor vec2) -> Tensor", out_dtype="castable")
def outer(self: Tensor, vec2: Tensor) -> Tensor:
    for name, vector in (("self", self), ("vec2", vec2)):
        require(vector.ndim == 1, f"'{name}' must have one axis, found shape {vector.shape}.")
    return aten.unsqueeze(self, 1) * vec2


@composite(library, "kron(Tensor self, Tensor other) -> Tensor", out_dtype="castable")
def kron(self: Tensor, other: Tensor) -> Tensor:
    """Each element of `self` becomes a block, which is `other` times that element."""
    rank = max(self.ndim, other.ndim)
    blocks, block = ((1,) * (rank - x.ndim) + x.shape for x in (self, other))
    left = aten.reshape(self, [n for length in blocks for n in (length, 1)])
    right = aten.reshape(other, [n for length in block for n in (1, length)])
    return aten.reshape(left * right, [a * b for a, b in zip(blocks, block, strict=True)])


function_only("tensordot")
