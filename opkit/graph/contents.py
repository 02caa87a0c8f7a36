"""Meta tensors that know their elements. In ONNX, a shape often comes as a tensor."""

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import META
from opkit.core.dims import Shape, product
from opkit.core.errors import UndecidedError
from opkit.core.storage import allocate
from opkit.core.tensor import Tensor
from opkit.graph.shapes import TensorShape

_MOST_ELEMENTS = 64  # enough for any shape, list of axes or pads


class StandIn(Tensor):
    """A meta tensor made from a value's shape."""

    __slots__ = ("contents",)

    def __init__(self, dims: Shape, dtype: object, contents: Shape | None) -> None:
        descriptor = TensorDescriptor(dtype, dims)
        super().__init__(descriptor, allocate(META, descriptor.nbytes), 0, "static")
        self.contents = contents


def is_followed(shape: TensorShape) -> bool:
    """Whether inference keeps track of the elements of a tensor like this."""
    lengths = [dim for dim in shape.dims or () if isinstance(dim, int)]
    is_sized = shape.dims is not None and len(lengths) == len(shape.dims)
    return is_sized and shape.dtype not in dtypes.FLOATS and product([*lengths]) <= _MOST_ELEMENTS


def elements(tensor: Tensor, name: str) -> Shape:
    """The elements in row-major order, whether the graph is running or being inferred."""
    if tensor.storage.device is not META:
        return tuple(map(int, tensor.numpy().flat))
    if isinstance(tensor, StandIn) and tensor.contents is not None:
        return tensor.contents
    raise UndecidedError(f"the elements of {name!r} are not known until the graph runs.")


def shape_of(tensor: Tensor) -> TensorShape:
    """All that can be known about a tensor."""
    shape = TensorShape(tensor.shape, tensor.dtype)
    if isinstance(tensor, StandIn):
        shape.contents = tensor.contents
    elif tensor.storage.device is not META and is_followed(shape):
        shape.contents = elements(tensor, "")
    return shape
