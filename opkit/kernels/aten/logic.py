"""Comparisons, bitwise operators and `where`."""

import numpy as np

from opkit.core.dtypes import INTEGERS, bool_, uint8
from opkit.kernels import TO_BOOL, DtypeRule, pointwise
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.arithmetic import binary

binary("eq", TO_BOOL, np.equal, "self == other", grad={})
binary("ne", TO_BOOL, np.not_equal, "self != other", grad={})
binary("lt", TO_BOOL, np.less, "self < other", grad={})
binary("le", TO_BOOL, np.less_equal, "self <= other", grad={})
binary("gt", TO_BOOL, np.greater, "self > other", grad={})
binary("ge", TO_BOOL, np.greater_equal, "self >= other", grad={})

_BITS = DtypeRule((bool_, *INTEGERS))
binary("bitwise_and", _BITS, np.bitwise_and, "self & other")
binary("bitwise_or", _BITS, np.bitwise_or, "self | other")
binary("bitwise_xor", _BITS, np.bitwise_xor, "self ^ other")

pointwise(
    library,
    "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    DtypeRule(fixed={"condition": (bool_, uint8)}),
    numpy=np.where,
    c="condition ? self : other",
    out="self_out",
    out_dtype="exact",
    in_place=False,
    grad={
        "self": lambda grad, condition: aten.where.self(condition, grad, 0),
        "other": lambda grad, condition: aten.where.self(condition, 0, grad),
    },
)
