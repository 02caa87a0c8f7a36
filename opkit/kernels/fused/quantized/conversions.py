"""From floats to integers and back. Both operators are pointwise, so they fuse into loops."""

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, Array, float32, int8, int16, int32, uint8
from opkit.core.errors import DTypeError
from opkit.kernels import DtypeRule, pointwise
from opkit.kernels.fused import library


def _saturated_dtype(zero_point: TensorDescriptor) -> DtypeRule:
    if zero_point.dtype not in (uint8, int8, int16):
        raise DTypeError(f"'zero_point' must be uint8, int8 or int16, found {zero_point.dtype}.")
    return DtypeRule(FLOATS, operands=("scaled",), results=(zero_point.dtype,))


def _saturate(scaled: Array, zero_point: Array, *, result: TensorDescriptor) -> Array:
    limits = np.iinfo(result.dtype)
    raised: Array = np.fmax(np.rint(scaled) + zero_point, limits.min)  # fmax passes over NaN
    return raised.clip(None, limits.max)


def _saturate_in_c(result: TensorDescriptor) -> str:
    limits = np.iinfo(result.dtype)
    low, high, shifted = limits.min, limits.max, "ok::round(scaled) + zero_point"
    return f"ok::int32({shifted} > {high} ? {high} : {shifted} > {low} ? {shifted} : {low})"


# Round, halves to even, and shift into the range of the zero point's dtype. NaN becomes its lowest.
pointwise(
    library,
    "saturate(Tensor scaled, Tensor zero_point) -> Tensor",
    _saturated_dtype,
    _saturate,
    _saturate_in_c,
    in_place=False,
)

pointwise(
    library,
    "dequantize(Tensor codes, Tensor scale, Tensor zero_point) -> Tensor",
    DtypeRule((float32,), operands=("scale",)),
    lambda codes, scale, zero_point: (codes - zero_point) * scale,
    "(codes - zero_point) * scale",
    grad={"scale": lambda grad, codes, zero_point: grad * (codes.to(int32) - zero_point)},
    in_place=False,
)
