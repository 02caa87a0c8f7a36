"""A tensor as text."""

import numpy as np

from opkit.core import dtypes
from opkit.core.tensor import Tensor


def tensor_text(tensor: Tensor, extras: list[str]) -> str:
    """The values, the dtype, and whatever about the tensor the values do not show."""
    facts = [f"dtype={tensor.dtype}"]
    has_data = tensor.storage.device.memory is not None
    if not has_data or not 0 < tensor.descriptor.numel <= np.get_printoptions()["threshold"]:
        facts.insert(0, f"shape={tensor.shape}")
    if not tensor.descriptor.is_contiguous:
        facts.append(f"strides={tensor.strides}")
    if tensor.device != "cpu":
        facts.append(f"device={tensor.device!r}")
    return f"tensor({_values(tensor) if has_data else '...'}, {', '.join(facts + extras)})"


def _values(tensor: Tensor) -> str:
    array = tensor.numpy()
    options = np.get_printoptions()
    threshold, edge = options["threshold"], options["edgeitems"]
    if array.ndim and array.size > threshold:
        # Keep what shows, and one more on each axis for "..." to stand for.
        edges = [*range(edge + 1), *range(-edge, 0)]
        array = array[np.ix_(*(edges if n > 2 * edge else range(n) for n in array.shape))]
        threshold = 0
    if array.dtype in dtypes.FLOATS:
        # NumPy does not know bfloat16 for a float, and prints a float16 15000 as 1.5e+04.
        with np.errstate(invalid="ignore"):  # a signalling NaN
            array = array.astype(np.float64)
    return np.array2string(
        array, precision=4, separator=", ", prefix="tensor(", threshold=threshold
    )
