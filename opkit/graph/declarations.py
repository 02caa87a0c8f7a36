"""Comparing what a model's file declares about its values with what inference found."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opkit.core.conditions import known
from opkit.core.dims import Dim, SymDim, evaluated, symbol
from opkit.core.shape_env import ShapeEnv
from opkit.graph.shapes import TensorShape
from opkit.graph.signature import Declared

# For the n-th named length, `first + n*step`. Most models take small sizes or multiples of 32.
_SAMPLES = [(first, step) for first in (2, 3, 4, 7, 12, 64, 96, 224) for step in (0, 1, 32)]


class Disagreement(NamedTuple):
    """A value that is not what its model declares. Both shapes are text."""

    value: str
    declared: str
    computed: str


def disagreements(
    declared: Mapping[str, Declared], values: Mapping[str, TensorShape | None], shape_env: ShapeEnv
) -> Iterator[Disagreement]:
    """Each value with another dtype or rank, or with a length that is shown to differ.

    A name that no input has stands for the length where it first appears.
    """
    samples = list(_allowed_sizes(shape_env)) if declared else []
    lengths: dict[str, Dim] = {name: symbol(name) for name in shape_env.inputs}
    for name, (dtype, dims) in declared.items():
        if (found := values.get(name)) is None:
            continue
        differs = dtype is not None and found.dtype is not None and dtype != found.dtype
        if dims is not None and found.dims is not None:
            differs = differs or len(dims) != len(found.dims)
            for said, length in zip(dims, found.dims, strict=True) if not differs else ():
                if said is not None and length is not None:
                    wanted = lengths.setdefault(said, length) if isinstance(said, str) else said
                    differs = differs or _differ(wanted, length, samples)
        if differs:
            yield Disagreement(name, str(TensorShape(dims, dtype)), str(found))


def _allowed_sizes(shape_env: ShapeEnv) -> Iterator[dict[str, int]]:
    """A few sizes for the inputs at which the conditions hold."""
    conditions = [each for each in shape_env.conditions if each.symbols <= shape_env.inputs.keys()]
    for first, step in _SAMPLES:
        sizes = {name: first + place * step for name, place in shape_env.inputs.items()}
        try:
            if all(evaluated(condition, sizes) for condition in conditions):
                yield sizes
        except ZeroDivisionError:
            continue


def _differ(a: Dim, b: Dim, samples: Sequence[dict[str, int]]) -> bool:
    """Two expressions may be equal beyond proof, so it takes a size at which they are not."""
    if known(a != b):
        return True
    gap = a - b
    if not isinstance(gap, SymDim):
        return False
    try:
        return any(evaluated(gap, sizes) for sizes in samples if gap.symbols <= sizes.keys())
    except ZeroDivisionError:
        return False
