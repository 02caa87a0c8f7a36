"""Fake tensors, which have a shape and a dtype but no memory, and ways to read their elements.

Inference runs each node on fake "meta" tensors. In ONNX a shape often arrives as a tensor, so a
small fake tensor also holds those of its elements that are known. The functions here that read
elements take real tensors too, so that an operator needs only one version.

The compiler runs each node on fake CPU tensors, which show the strides of every result and which
results are views of which. A small one that is computed from lengths alone holds its elements too.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim
from opkit.core.creation import from_numpy
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META
from opkit.core.dims import Dim, Shape, SymDim, Truth
from opkit.core.dtypes import Array
from opkit.core.errors import OpkitError, UndecidedError
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor
from opkit.graph.ir.nodes import Constant, Value
from opkit.graph.ir.shapes import Contents, Element, Ends, Ratio, TensorShape

_MOST_ELEMENTS = 64  # enough for any shape, list of axes or pads
_LONGEST_RANGE = 1 << 15  # elements of a constant that is read to see if it holds positions
_MOST_AXES = 64  # as in NumPy. A Gather can double their number


class DataDependent(Exception):
    """Code asked for a fake CPU tensor's memory. Operators catch OpkitErrors, so it is not one."""


class Uncountable(Exception):
    """The work of a node depends on data, so its calls on "meta" are not those of a run."""


_is_counting = ContextVar("is_counting", default=False)


@contextmanager
def counting_work() -> Iterator[None]:
    """In this block, an operator on "meta" makes all its calls, so that they can be counted."""
    token = _is_counting.set(True)
    try:
        yield
    finally:
        _is_counting.reset(token)


def wants_only_shapes(device: str) -> bool:
    """Whether an operator may skip the calls that compute its elements."""
    return device == META.name and not _is_counting.get()


class FakeStorage(Storage):
    """CPU memory that does not exist."""

    def __init__(self, nbytes: Dim) -> None:
        self.device, self.nbytes, self.writable, self.version = CPU, nbytes, True, 0

    @property
    def buffer(self) -> NoReturn:
        raise DataDependent


class FakeTensor(Tensor):
    """A tensor without memory. The constructor makes one on "meta", and `on_cpu` one on the CPU.

    While the compiler traces a node, `value` is the value of the new graph that the tensor stands
    for. If that depends on constants alone, `constant` is a function that computes the real tensor.
    """

    __slots__ = ("_contents", "_ends", "_version", "constant", "value")

    def __init__(
        self, dims: Shape, dtype: object, contents: Contents | None = None, ends: Ends | None = None
    ) -> None:
        descriptor = TensorDescriptor(dtype, dims)
        super().__init__(descriptor, allocate(META, descriptor.nbytes), 0, "static")
        self._know(contents, ends)

    @classmethod
    def like(
        cls, tensor: Tensor, contents: Contents | None = None, ends: Ends | None = None
    ) -> Self:
        """The same view of the same storage."""
        self = cls.__new__(cls)
        Tensor.__init__(self, tensor.descriptor, tensor.storage, tensor.offset, tensor.dynamism)
        self._know(contents, ends)
        return self

    @classmethod
    def on_cpu(cls, descriptor: TensorDescriptor) -> Self:
        storage = FakeStorage(descriptor.nbytes)
        return cls.like(Tensor(descriptor, storage, -descriptor.lowest_offset, "unbound"))

    def _know(self, contents: Contents | None, ends: Ends | None) -> None:
        self._contents, self._ends, self._version = contents, ends, self.storage.version
        self.value: Value | None = None
        self.constant: Callable[[], Tensor] | None = None

    @property
    def contents(self) -> Contents | None:
        """The known elements. They are forgotten once anything writes to the storage."""
        return self._contents if self._version == self.storage.version else None

    def numpy(self) -> Array:
        return self.constant().numpy() if self.constant else super().numpy()


def has_memory(tensor: Tensor) -> bool:
    """False for a fake CPU tensor, and for any view of one."""
    return not isinstance(tensor.storage, FakeStorage)


def is_from_constants(tensor: Tensor) -> bool:
    """Whether it is a fake CPU tensor whose elements can be computed while compiling."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def ends_of(tensor: object) -> Ends | None:
    """The least and the greatest element of a non-empty tensor that stems from a range."""
    if isinstance(tensor, FakeTensor) and tensor._version == tensor.storage.version:
        return tensor._ends
    return None


def ends_of_elements(found: Sequence[Element], dims: Shape) -> Ends | None:
    """If they are one integer or expression, or evenly spaced integers along one axis."""
    first = found[0] if found else None
    if len(found) == 1 and isinstance(first, int | SymDim):
        return Ends(first, first, (0,) * len(dims))
    whole = [each for each in found if isinstance(each, int)]
    if not whole or len(whole) < len(found):
        return None
    gaps = {b - a for a, b in itertools.pairwise(whole)}
    is_even = gaps == {0} or (len(gaps) == 1 and len(whole) in dims)
    steps = tuple(min(gaps) if n == len(whole) else 0 for n in dims) if is_even else None
    return Ends(min(whole), max(whole), steps)


def is_small(dims: Sequence[Any] | None) -> bool:
    """Whether data propagation keeps track of the elements of a tensor of this shape."""
    if dims is None or len(dims) > _MOST_AXES or not all(isinstance(dim, int) for dim in dims):
        return False
    return bool(math.prod(dims) <= _MOST_ELEMENTS)


def is_complete(shape: TensorShape) -> bool:
    """Whether all its elements are known."""
    return shape.contents is not None and all(element is not None for element in shape.contents)


def contents_of(tensor: Tensor, name: str = "it") -> Contents:
    """Every element in row-major order, with None for each that is unknown."""
    if isinstance(tensor, FakeTensor) and tensor.contents is not None:
        return tensor.contents
    if tensor.storage.device is not META:
        array = tensor.numpy()
        return tuple(array.astype(float if tensor.dtype in dtypes.FLOATS else int).ravel().tolist())
    if not is_small(tensor.shape):
        raise UndecidedError(f"{name!r} has shape {tensor.shape}, so its elements are not known.")
    return (None,) * int(tensor.descriptor.numel)


def partial_elements(tensor: Tensor, name: str) -> tuple[Dim | None, ...]:
    """The elements as integers or expressions, with None for each that is unknown."""
    return tuple(map(_whole, contents_of(tensor, name)))


def _whole(element: Element) -> Dim | None:
    if isinstance(element, Ratio):
        return element.top if element.bottom == 1 else None
    if isinstance(element, float):
        return int(element) if math.isfinite(element) else None
    return element


def lengths(tensor: Tensor, name: str) -> Shape:
    """Elements that become lengths. Each that is unknown gets a fresh symbol."""
    found = partial_elements(tensor, name)
    return tuple(unknown_length(name) if element is None else element for element in found)


def numbers(tensor: Tensor, name: str) -> tuple[float | None, ...]:
    """The elements as Python numbers, with None for each that is unknown or symbolic."""
    found = tuple(n if isinstance(n, int | float) else None for n in contents_of(tensor, name))
    if None in found and tensor.storage.device is not META:  # so more than a shape depends on it
        raise UndecidedError(f"{name!r} must be known as numbers.")
    return found


def truth(tensor: Tensor, name: str) -> Truth | None:
    """The only element of a bool tensor: a bool, a condition on lengths, or None if unknown."""
    found = partial_elements(tensor, name)
    if len(found) != 1 or found[0] is None:
        return None
    return found[0] != 0 if tensor.storage.device is META else bool(found[0])


def not_known(name: str) -> str:
    return f"the elements of {name!r} are not known until the graph runs."


def unknown_length(name: str) -> SymDim:
    """A fresh symbol, for a length that the elements of the operand `name` decide."""
    return fresh_dim(not_known(name))


def tensor_of(contents: Sequence[Any], dims: Shape, dtype: object, device: str) -> Tensor:
    """A tensor of these elements. On "meta" they may be symbolic, or None."""
    dtype = dtypes.tensor_dtype(dtype)
    if device == META.name:
        if dtype in dtypes.FLOATS:
            contents = [_floating(element, dtype) for element in contents]
        return FakeTensor(dims, dtype, tuple(contents) if is_small(dims) else None)
    if not all(isinstance(element, int | float | np.generic) for element in contents):
        return _of_lengths(tuple(contents), dims, dtype)
    array = np.array(contents, dtype).reshape([int(dim) for dim in dims])
    return from_numpy(array).to(device=device)


def _of_lengths(contents: Contents, dims: Shape, dtype: dtypes.DType) -> FakeTensor:
    """For the compiler: a CPU tensor whose elements are expressions."""
    are_whole = dtype not in dtypes.FLOATS and all(isinstance(n, int | SymDim) for n in contents)
    if not (are_whole and is_small(dims)):
        raise UndecidedError("its elements must be known as numbers.")
    return FakeTensor.like(FakeTensor.on_cpu(TensorDescriptor(dtype, dims)), contents)


def _floating(element: Element, dtype: dtypes.DType) -> Element:
    if isinstance(element, SymDim):
        return Ratio(element, 1) if dtype.itemsize >= 4 else None
    return float(dtype.type(element)) if isinstance(element, int | float) else element


def shape_of(tensor: Tensor) -> TensorShape:
    """All that can be known about a tensor."""
    if tensor.ndim > _MOST_AXES:
        raise UndecidedError(f"it has {tensor.ndim} axes, and inference stops at {_MOST_AXES}.")
    found = contents_of(tensor) if is_small(tensor.shape) else None
    if found and all(element is None for element in found):
        found = None
    shape = TensorShape(tensor.shape, tensor.dtype, contents=found)
    shape.ends = ends_of(tensor)
    return shape


def constant_shape(constant: Constant) -> TensorShape:
    """Its shape. If it is small, the elements are read and added, once.

    So are the ends of a row of integers, as a model may keep its positions in a buffer.
    """
    if constant.shape.contents is None and is_small(constant.shape.dims):
        with suppress(OpkitError):  # a missing file matters only to a node that needs the elements
            constant.shape = shape_of(constant.tensor)
    elif constant.shape.ends is None and _may_be_positions(constant.shape):
        with suppress(OpkitError):
            row = constant.read()
            constant.shape = TensorShape(row.shape, row.dtype)
            constant.shape.ends = ends_of_elements(contents_of(row), row.shape)
    return constant.shape


def _may_be_positions(shape: TensorShape) -> bool:
    lens = [n for n in shape.dims or () if isinstance(n, int) and n != 1]
    is_row = len(lens) == 1 and _MOST_ELEMENTS < lens[0] <= _LONGEST_RANGE
    return is_row and shape.dtype == dtypes.int64


def fake_of(tensor: Tensor) -> FakeTensor:
    """A fake meta tensor of the same shape and dtype, with the elements if there are few."""
    return FakeTensor(tensor.shape, tensor.dtype, shape_of(tensor).contents)
