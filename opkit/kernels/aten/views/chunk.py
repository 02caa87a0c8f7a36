"""More ways to cut an axis into pieces, written over `split_with_sizes` and `slice`."""

from itertools import pairwise

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.dims import Dim, total
from opkit.core.dtypes import int64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels.aten.views.slice import require_an_axis, result_range
from opkit.kernels.aten.views.views import composite_view
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten


def _cutting(name: str, argument: str) -> str:
    return f"{name}(Tensor(a -> *) self, {argument}, int dim=0) -> Tensor(a)[]"


def _length(self: Tensor, dim: int) -> Dim:
    require_an_axis(self.descriptor)
    return self.shape[wrap_axis(dim, self.ndim)]


@composite_view(_cutting("split.sizes", "SymInt[] split_size"))
def split(self: Tensor, split_size: list[Dim], dim: int) -> list[Tensor]:
    return aten.split_with_sizes(self, split_size, dim)


@composite_view(_cutting("chunk", "int chunks"))
def chunk(self: Tensor, chunks: int, dim: int) -> list[Tensor]:
    """Equal pieces, but for the last. There may be fewer than asked: 5 in 4 is 2, 2 and 1."""
    length = _length(self, dim)
    if chunks <= 0:
        raise InvalidValueError(f"'chunks' must be positive, found {chunks}.")
    if known(length % chunks == 0):
        return aten.split_with_sizes(self, [length // chunks] * chunks, dim)
    size = (length + chunks - 1) // chunks
    if isinstance(length, int):
        return aten.split(self, size, dim)
    last = length - size * (chunks - 1)
    require((last > 0) | (length == 0), f"a length of {length} makes fewer than {chunks} chunks.")
    return aten.split_with_sizes(self, [*[size] * (chunks - 1), last], dim)


@composite_view(_cutting("tensor_split.sections", "SymInt sections"))
def into_sections(self: Tensor, sections: Dim, dim: int) -> list[Tensor]:
    """Exactly that many pieces, the longer ones first: 5 in 4 is 2, 1, 1 and 1."""
    length = _length(self, dim)
    if known(sections <= 0):
        raise InvalidValueError(f"'sections' must be positive, found {sections}.")
    sizes = [(length + sections - 1 - piece) // sections for piece in result_range(sections - 1)]
    return aten.split_with_sizes(self, [*sizes, length - total(sizes)], dim)


@composite_view(_cutting("tensor_split.indices", "SymInt[] indices"))
def at_indices(self: Tensor, indices: list[Dim], dim: int) -> list[Tensor]:
    return [aten.slice(self, dim, start, end) for start, end in pairwise([0, *indices, None])]


@composite_view(
    _cutting("tensor_split.tensor_indices_or_sections", "Tensor tensor_indices_or_sections")
)
def by_tensor(self: Tensor, tensor_indices_or_sections: Tensor, dim: int) -> list[Tensor]:
    where = tensor_indices_or_sections
    require_dtype((int64,), tensor_indices_or_sections=where)
    require(
        where.ndim <= 1,
        f"'tensor_indices_or_sections' may have one axis at most, found shape {where.shape}.",
    )
    return (at_indices if where.ndim else into_sections)(self, where.tolist(), dim)
