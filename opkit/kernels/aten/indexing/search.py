"""Looking values up: `searchsorted` and `bucketize` in a sorted sequence, and `isin` in any."""

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import NUMBERS, Array, bool_, float64, int32, int64
from opkit.core.errors import InvalidValueError
from opkit.core.promotion import result_type
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, composite, general
from opkit.kernels.aten import Scalar, function_only, library
from opkit.kernels.aten.indexing.gather_scatter import require_inside
from opkit.kernels.typed import aten


def _promoted(a: Array, b: Array) -> list[Array]:
    """In their common dtype, and then in one that NumPy can compare."""
    common = result_type(*(TensorDescriptor(each.dtype, each.shape) for each in (a, b)))
    return [dtypes.cast(dtypes.cast(each, common), dtypes.widened(common)) for each in (a, b)]


def _as_tensor(number: Scalar, other: Tensor) -> Tensor:
    """A 0-dim tensor, in the dtype in which the number would be compared with `other`."""
    exact = aten.full(
        [], number, dtype=float64 if isinstance(number, float) else None, device=other.device
    )
    return exact.to(result_type(other, number))


def _search_shape(
    sorted_sequence: TensorDescriptor,
    self: TensorDescriptor,
    right: bool,
    side: str | None,
    sorter: TensorDescriptor | None,
) -> Shape:
    if side not in (None, "left", "right"):
        raise InvalidValueError(f"'side' must be 'left' or 'right', found {side!r}.")
    if right and side == "left":
        raise InvalidValueError("'right' is True, but 'side' is 'left'; give only one of them.")
    lens = sorted_sequence.lens
    require(bool(lens), "'sorted_sequence' must have an axis, found a 0-dim tensor.")
    if len(lens) > 1:
        problem = f"'self' needs a row for each of 'sorted_sequence' {lens}, found {self.lens}."
        require_same_shape(self.lens[:-1], lens[:-1], problem)
    if sorter is not None:
        problem = f"'sorter' must have shape {lens}, as 'sorted_sequence' has; found {sorter.lens}."
        require_same_shape(sorter.lens, lens, problem)
    return self.lens


_SIDE = "bool out_int32=False, bool right=False"
_SEARCH = f"*, {_SIDE}, str? side=None, Tensor? sorter=None"


@general(
    library,
    f"searchsorted.Tensor(Tensor sorted_sequence, Tensor self, {_SEARCH}) -> Tensor",
    lambda out_int32: DtypeRule(
        NUMBERS, results=(int32 if out_int32 else int64,), fixed={"sorter": (int64,)}
    ),
    _search_shape,
    out="Tensor_out",
    widens=False,
    grad={},
)
def searchsorted(
    sorted_sequence: Array, self: Array, right: bool, side: str | None, sorter: Array | None
) -> Array:
    """A binary search for all the values at once. NumPy's takes only one sequence."""
    rows, values = _promoted(sorted_sequence, self)
    length = rows.shape[-1]
    if sorter is not None:
        require_inside(sorter, length, "sorter", rows.ndim - 1)
        rows = np.take_along_axis(rows, sorter, -1)
    values = values.ravel() if rows.ndim == 1 else values
    is_past = np.greater if right or side == "right" else np.greater_equal
    low, high = np.zeros(values.shape, int64), np.full(values.shape, length)
    for _ in range(length.bit_length()):
        middle = np.minimum((low + high) // 2, length - 1)
        goes_left = is_past(np.take_along_axis(rows, middle, -1), values)
        low = np.where(goes_left | (low == high), low, middle + 1)
        high = np.where(goes_left, np.maximum(middle, low), high)
    return low.reshape(self.shape)


@composite(
    library,
    f"searchsorted.Scalar(Tensor sorted_sequence, Scalar self, {_SEARCH}) -> Tensor",
    out="Scalar_out",
)
def search_for_number(
    sorted_sequence: Tensor,
    self: Scalar,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    value = _as_tensor(self, sorted_sequence)
    return aten.searchsorted(
        sorted_sequence, value, out_int32=out_int32, right=right, side=side, sorter=sorter
    )


def bucketize(self: Tensor | Scalar, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    require(boundaries.ndim == 1, f"'boundaries' must have one axis, found {boundaries.shape}.")
    return aten.searchsorted(boundaries, self, out_int32=out_int32, right=right)


for _kind in ("Tensor", "Scalar"):
    _schema = f"bucketize.{_kind}({_kind} self, Tensor boundaries, *, {_SIDE}) -> Tensor"
    composite(library, _schema, out=f"{_kind}_out")(bucketize)

_ISIN = "*, bool assume_unique=False, bool invert=False"


@general(
    library,
    f"isin.Tensor_Tensor(Tensor elements, Tensor test_elements, {_ISIN}) -> Tensor",
    DtypeRule(results=(bool_,), fixed={"elements": NUMBERS, "test_elements": NUMBERS}),
    lambda elements: elements.lens,
    out="Tensor_Tensor_out",
    widens=False,
    grad={},
)
def isin(elements: Array, test_elements: Array, invert: bool) -> Array:
    values, wanted = _promoted(elements, test_elements)
    return np.isin(values, wanted, invert=invert)


@composite(
    library,
    f"isin.Tensor_Scalar(Tensor elements, Scalar test_element, {_ISIN}) -> Tensor",
    out="Tensor_Scalar_out",
)
def is_number(elements: Tensor, test_element: Scalar, invert: bool) -> Tensor:
    return aten.isin(elements, _as_tensor(test_element, elements), invert=invert)


@composite(
    library,
    f"isin.Scalar_Tensor(Scalar element, Tensor test_elements, {_ISIN}) -> Tensor",
    out="Scalar_Tensor_out",
)
def has_number(element: Scalar, test_elements: Tensor, invert: bool) -> Tensor:
    return aten.isin(_as_tensor(element, test_elements), test_elements, invert=invert)


function_only("bucketize")
