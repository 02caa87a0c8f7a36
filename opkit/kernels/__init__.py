"""Define an operator in one place. opkit's own, in `opkit.kernels.aten`, are written with these.

A pattern takes a schema, rules and a NumPy kernel, and derives the rest: the `out=` and in-place
overloads, the Meta kernel and, for `pointwise`, the optimized C++ kernel.
"""

from opkit.core.conditions import broadcast, fresh_dim, known, require, require_equal, wrap_axis
from opkit.core.dims import maximum, minimum, select
from opkit.core.dtypes import FLOATS, INTEGERS, NUMBERS
from opkit.kernels.patterns.composite import composite
from opkit.kernels.patterns.dtype_rules import INT_TO_FLOAT, PROMOTE, TO_BOOL, DtypeRule, same
from opkit.kernels.patterns.general import general
from opkit.kernels.patterns.outputs import resize_out
from opkit.kernels.patterns.pointwise import generated_source, pointwise
from opkit.kernels.patterns.reduction import reduction
from opkit.kernels.patterns.view import view

__all__ = [
    "FLOATS",
    "INTEGERS",
    "INT_TO_FLOAT",
    "NUMBERS",
    "PROMOTE",
    "TO_BOOL",
    "DtypeRule",
    "broadcast",
    "composite",
    "fresh_dim",
    "general",
    "generated_source",
    "known",
    "maximum",
    "minimum",
    "pointwise",
    "reduction",
    "require",
    "require_equal",
    "resize_out",
    "same",
    "select",
    "view",
    "wrap_axis",
]
