"""PyTorch's names for dtypes, memory formats and a few numbers."""

from math import e, inf, nan, pi

from opkit.core import dtypes
from opkit.core.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)

# fmt: off
__all__ = [  # noqa: RUF022
    "bool", "uint8", "int8", "int16", "int32", "int64", "short", "int", "long",
    "float16", "bfloat16", "float32", "float64", "half", "float", "double",
    "contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "strided",
    "e", "inf", "nan", "pi", "newaxis", "Size",
]
# fmt: on

bool = dtypes.bool_
short, int, long = int16, int32, int64
half, float, double = float16, float32, float64

contiguous_format = "contiguous"
preserve_format = "preserve"
channels_last = "channels_last"
channels_last_3d = "channels_last_3d"
strided = "strided"

newaxis = None
Size = tuple  # type: ignore[type-arg]  # a shape is a plain tuple
