"""Following the two ends of a range of integers that is too long to follow element by element.

Positions 0 to `sequence - 1` that index a table of 1,024 rows say how long a sequence may be.
"""

from typing import Any

from opkit.core import dtypes
from opkit.core.dims import SymDim
from opkit.core.tensor import Tensor
from opkit.graph.contents import Ends, contents_of, ends_of, is_followed

_KEEPING_ALL = {
    "_to",
    "alias",
    "clone",
    "expand",
    "permute",
    "repeat",
    "squeeze",
    "unsqueeze",
    "view",
}


def ends_after(name: str, given: dict[str, Any], result: Tensor) -> Ends:
    """The ends of the result of the aten operator `name`, or None."""
    if result.dtype not in (dtypes.int32, dtypes.int64):
        return None
    if name == "arange" and "start" not in given:
        return 0, result.shape[0] - 1
    ends, other = ends_of(given.get("self")), given.get("other")
    if name in _KEEPING_ALL:
        return ends
    if ends is None and name in ("add", "mul"):
        ends, other = ends_of(other), given["self"]
    number, alpha = _only_element(other), given.get("alpha", 1)
    if ends is None or number is None or not (isinstance(alpha, int) and alpha == 1):
        return None
    if name in ("add", "sub"):
        shift = number if name == "add" else -number
        return ends[0] + shift, ends[1] + shift
    if name == "mul" and isinstance(number, int):
        low, high = ends if number >= 0 else ends[::-1]
        return low * number, high * number
    return None


def _only_element(operand: Any) -> Any:
    if isinstance(operand, Tensor) and is_followed(operand.shape):
        operand = contents_of(operand)[0] if operand.descriptor.numel == 1 else None
    return operand if isinstance(operand, int | SymDim) else None
