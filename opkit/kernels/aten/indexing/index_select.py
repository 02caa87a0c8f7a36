"""`index_select` copies whole slices by their indices, and `embedding` copies rows of a table."""

from pathlib import Path

import numpy as np

from opkit.backends.iterator import coordinate
from opkit.backends.launch import Buffer, CheckLaunch, Declined, Schedule
from opkit.core.conditions import require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, int64
from opkit.core.tensor import Tensor, host_array
from opkit.dispatch.definition import Tag
from opkit.kernels import elementwise, general, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.indexing.gather_scatter import (
    INDEX_DTYPES,
    check_on_cuda,
    launch_gather,
    require_inside,
)
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.cpu.copy import OF_SIZE
from opkit.kernels.patterns.gradients import wide, zeros
from opkit.kernels.typed import aten


def _selected_shape(self: TensorDescriptor, dim: int, index: TensorDescriptor) -> Shape:
    axis = wrap_axis(dim, len(self.lens))
    require(len(index.lens) <= 1, f"'index' may have one axis at most, found shape {index.lens}.")
    if not self.lens:
        require(index.numel == 1, f"a 0-dim 'self' takes one index, found shape {index.lens}.")
        return ()
    return (*self.lens[:axis], index.numel, *self.lens[axis + 1 :])


def _selected_gradient(grad: Tensor, self_shape: Shape, dim: int, index: Tensor) -> Tensor:
    if not self_shape:
        return grad
    indices = [*[None] * (dim % len(self_shape)), aten.reshape(index, [index.descriptor.numel])]
    return aten.index_put(zeros(self_shape, grad), indices, grad, True)


def _select_on_cuda(schedule: Schedule, self: Buffer, dim: int, index: Buffer, out: Buffer) -> None:
    axis = dim % max(self.ndim, 1)
    check_on_cuda(schedule, index, (self.lens or (1,))[axis], "index", axis)
    steps = coordinate(axis, out.ndim, index.broadcast_strides(1)[0])
    launch_gather(schedule, out, index, steps, self, axis)


def _take_on_cpu(
    schedule: Schedule, source: Buffer, axis: int, index: Buffer, out: Buffer, name: str
) -> None:
    """Check the indices, and copy a slice of `source` for each."""
    table = source.flatten(axis, 1, source.ndim - axis - 1) if source.lens else None
    if table is None:  # a copy of it all might cost far more than the slices
        raise Declined("the optimized kernel needs the axes on each side of 'dim' to be dense")
    outer, _, inner = table.lens
    unsigned, half = np.dtype(f"u{index.dtype.itemsize}"), 1 << 8 * index.dtype.itemsize - 1

    def check(index: Tensor, source: Tensor) -> None:
        length = int(source.shape[axis])
        # Read as unsigned, a negative index is too large, so one pass finds both kinds.
        if np.maximum.reduce(host_array(index).view(unsigned), None) >= min(length, half):
            require_inside(host_array(index), length, name, axis)

    schedule.add(CheckLaunch("check the indices", (index, source), check))
    if index.dtype != int64:
        narrow, index = index, schedule.scratch(int64, index.lens)
        elementwise.copy(schedule, narrow, index)
    index = elementwise.flattened(schedule, index, index.ndim)
    kernel = cpu.kernel(Path(__file__).with_suffix(".cpp"), "take", OF_SIZE[out.dtype.itemsize])
    # The thread count follows from the buffers' sizes, so this view is as large as the part that is
    # read.
    read = table.view(out.lens, (0,) * out.ndim)
    settings = index.numel, inner, (*table.strides, *index.strides)
    cpu.launch(schedule, kernel, outer * index.numel, read, index, out, *settings, cost=2)


def _select_on_cpu(schedule: Schedule, self: Buffer, dim: int, index: Buffer, out: Buffer) -> None:
    _take_on_cpu(schedule, self, dim % max(self.ndim, 1), index, out, "index")


@general(
    library,
    "index_select(Tensor self, int dim, Tensor index) -> Tensor",
    same(fixed={"index": INDEX_DTYPES}),
    _selected_shape,
    widens=False,
    grad={"self": _selected_gradient},
    cuda=_select_on_cuda,
    optimized=_select_on_cpu,
    tags=[Tag.data_movement],
)
def index_select(self: Array, dim: int, index: Array, result: ConcreteDescriptor) -> Array:
    self = np.atleast_1d(self)
    require_inside(index, self.shape[dim], "index", dim % self.ndim)
    return np.take(self, index.ravel(), dim).reshape(result.lens)


def _embedded_shape(weight: TensorDescriptor, indices: TensorDescriptor) -> Shape:
    require(len(weight.lens) == 2, f"'weight' must have 2 axes, found shape {weight.lens}.")
    return (*indices.lens, weight.lens[1])


def _embedding_gradient(
    grad: Tensor, weight_shape: Shape, indices: Tensor, padding_idx: Dim, scale_grad_by_freq: bool
) -> Tensor:
    """The gradient is dense, whatever `sparse` says, because opkit has no sparse tensors."""
    if scale_grad_by_freq:
        counts = aten.zeros(weight_shape[:1], dtype=int64, device=grad.device)
        one = aten.ones([], dtype=int64, device=grad.device)
        counts = aten.index_put(counts, [indices], one, True)
        grad = aten.div(wide(grad), aten.unsqueeze(aten.index(counts, [indices]), -1))
    grad = aten.where(aten.unsqueeze(indices == padding_idx, -1), zeros((), grad), grad)
    return aten.index_put(zeros(weight_shape, grad), [indices], grad, True)


def _embed_on_cuda(schedule: Schedule, weight: Buffer, indices: Buffer, out: Buffer) -> None:
    """It is `gather` on a view of the table that repeats it for each axis of the indices."""
    check_on_cuda(schedule, indices, weight.lens[0], "indices", 0)
    (count, width), (row, column) = weight.lens, weight.strides
    if not indices.ndim:
        indices, out = indices.view((1,), (0,)), out.view((1, width), (0, *out.strides))
    repeats = (1,) * (indices.ndim - 1)
    table = weight.view((count, *repeats, width), (row, *repeats, column))
    launch_gather(schedule, out, indices, (*indices.strides, 0), table, 0)


def _embed_on_cpu(schedule: Schedule, weight: Buffer, indices: Buffer, out: Buffer) -> None:
    _take_on_cpu(schedule, weight, 0, indices, out, "indices")


@general(
    library,
    "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1,"
    " bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
    same(fixed={"indices": INDEX_DTYPES}),
    _embedded_shape,
    widens=False,
    grad={"weight": _embedding_gradient},
    cuda=_embed_on_cuda,
    optimized=_embed_on_cpu,
)
def embedding(weight: Array, indices: Array) -> Array:
    """The other arguments change only the gradient."""
    require_inside(indices, len(weight), "indices", 0)
    return weight[indices]
