"""Moving, adding and stretching axes, written over `permute`, `unsqueeze` and `expand`."""

from functools import partial

from opkit.core.conditions import broadcast, require, wrap_axes
from opkit.core.dims import Dim, product
from opkit.core.dtypes import REAL
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels.aten import function_only
from opkit.kernels.aten.views.views import composite_view
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.outputs import common_device
from opkit.kernels.typed import aten


@composite_view("movedim.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)")
def move_axes(self: Tensor, source: list[int], destination: list[int]) -> Tensor:
    """The other axes keep their order."""
    require(
        len(source) == len(destination),
        f"'source' and 'destination' must name as many axes, found {source} and {destination}.",
    )
    old = wrap_axes(source, self.ndim, "source")
    moved = dict(zip(wrap_axes(destination, self.ndim, "destination"), old, strict=True))
    others = (axis for axis in range(self.ndim) if axis not in old)
    return aten.permute(self, [moved[a] if a in moved else next(others) for a in range(self.ndim)])


@composite_view("movedim.int(Tensor(a) self, int source, int destination) -> Tensor(a)")
def move_axis(self: Tensor, source: int, destination: int) -> Tensor:
    return move_axes(self, [source], [destination])


@composite_view("swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)")
def swapaxes(self: Tensor, axis0: int, axis1: int) -> Tensor:
    return aten.transpose(self, axis0, axis1)


@composite_view("swapdims(Tensor(a) self, int dim0, int dim1) -> Tensor(a)")
def swapdims(self: Tensor, dim0: int, dim1: int) -> Tensor:
    return aten.transpose(self, dim0, dim1)


@composite_view("numpy_T(Tensor(a) self) -> Tensor(a)")
def reverse_axes(self: Tensor) -> Tensor:
    return aten.permute(self, range(self.ndim)[::-1])


@composite_view("mT(Tensor(a) self) -> Tensor(a)")
def transpose_matrices(self: Tensor) -> Tensor:
    require(self.ndim != 1, f"'self' must be a matrix or a batch of them, found {self.shape}.")
    return aten.transpose(self, -2, -1) if self.ndim else self


@composite_view("expand_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return aten.expand(self, other.shape)


@composite_view("broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)")
def broadcast_to(self: Tensor, size: list[Dim]) -> Tensor:
    return aten.expand(self, size)


# The rest return views too, though PyTorch's schemas do not mark them.


@composite_view("broadcast_tensors(Tensor[] tensors) -> Tensor[]")
def broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    shape = broadcast(*(each.shape for each in tensors))
    return [aten.expand(each, shape) for each in tensors]


def at_least(rank: int, self: Tensor) -> Tensor:
    """With `rank` axes or more. The first two are added in front, and a third behind."""
    while self.ndim < rank:
        self = aten.unsqueeze(self, 0 if self.ndim < 2 else 2)
    return self


def _each_at_least(rank: int, tensors: list[Tensor]) -> list[Tensor]:
    return [at_least(rank, each) for each in tensors]


for _rank in (1, 2, 3):
    composite_view(f"atleast_{_rank}d(Tensor self) -> Tensor")(partial(at_least, _rank))
    composite_view(f"atleast_{_rank}d.Sequence(Tensor[] tensors) -> Tensor[]")(
        partial(_each_at_least, _rank)
    )


@composite_view("meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]")
@composite_view("meshgrid(Tensor[] tensors) -> Tensor[]")
def meshgrid(tensors: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    """Each vector along an axis of its own. With "xy", the first two swap axes."""
    if indexing not in ("ij", "xy"):
        raise InvalidValueError(f"'indexing' must be 'ij' or 'xy', found {indexing!r}.")
    if not tensors:
        raise InvalidValueError("'tensors' must hold at least one tensor.")
    named = {f"tensors[{place}]": each for place, each in enumerate(tensors)}
    require_dtype(REAL, **named)
    common_device([*named.items()], [*named])
    for name, each in named.items():
        require(each.ndim <= 1, f"'{name}' may have one axis at most, found shape {each.shape}.")
    axes = [*range(len(tensors))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [product(tensors[axis].shape) for axis in axes]
    return [
        aten.expand(aten.view(each, [n if a == axis else 1 for a, n in enumerate(shape)]), shape)
        for each, axis in zip(tensors, axes, strict=True)
    ]


function_only("atleast_1d atleast_2d atleast_3d numpy_T")
