"""ONNX's integers of 4 and 2 bits. Tensors have no such dtype, so each element is held in a byte.

That is exact wherever an operator only moves elements, or reads them as numbers. The importer
follows which values are narrow, lets only such operators have them, and leaves the true dtypes in
`Signature.narrow`.
"""

import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from opkit.core.dtypes import Array, DType, int8, uint8

# By the values of ONNX's `TensorProto.DataType`, which cannot be imported without loading onnx.
_NAMES = {21: "uint4", 22: "int4", 25: "uint2", 26: "int2"}
NARROW: dict[int, DType] = {
    code: np.dtype(getattr(ml_dtypes, name))
    for code, name in _NAMES.items()
    if hasattr(ml_dtypes, name)
}
_CODES = {dtype: code for code, dtype in NARROW.items()}

_QUANTIZERS = "QuantizeLinear", "com.microsoft.QuantizeLinear"
MOVERS = frozenset({"Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
READERS = frozenset({"Cast", "DequantizeLinear", "QuantizeLinear", "Shape", "Size"})


def held_in(dtype: DType) -> DType:
    return int8 if ml_dtypes.iinfo(dtype).min else uint8


def code_of_narrow(dtype: DType | None) -> int:
    """0, which ONNX reads as no type, for None."""
    return 0 if dtype is None else _CODES[dtype]


def packed_bytes(dtype: DType, dims: Sequence[int]) -> int:
    return -(-math.prod(dims) * int(ml_dtypes.iinfo(dtype).bits) // 8)


def unpacked(data: Array, dtype: DType, dims: Sequence[int]) -> Array:
    """A byte for each element. In a file they lie without gaps, the first in the lowest bits."""
    bits = ml_dtypes.iinfo(dtype).bits
    found = np.empty((len(data), 8 // bits), held_in(dtype))
    for place in range(8 // bits):  # to the top of the byte and back, which extends a sign
        found[:, place] = (data << (8 - bits * (place + 1))).view(found.dtype) >> (8 - bits)
    return found.ravel()[: math.prod(dims)].reshape(dims)


def result_code(name: str, inputs: Sequence[DType | None], attributes: Mapping[str, object]) -> int:
    """The narrow type of an operator's result, or 0. `inputs` has those of its inputs."""
    if name == "QuantizeLinear" and (asked := attributes.get("output_dtype")) in NARROW:
        return int(str(asked))
    source = inputs[2:] if name in _QUANTIZERS else inputs if name in MOVERS else ()
    return code_of_narrow(source[0]) if source else 0


def can_take(name: str, inputs: Sequence[DType | None]) -> bool:
    """Whether one of ONNX's operators gives the right result on these inputs' bytes."""
    checked = inputs[1:] if name == "CastLike" else () if name in MOVERS | READERS else inputs
    return all(dtype is None for dtype in checked)
