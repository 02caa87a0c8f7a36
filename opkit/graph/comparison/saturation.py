"""How much a quantizer cuts off. A calibrated range may leave out a few of a run's numbers."""

from collections.abc import Mapping

import numpy as np

from opkit.core.creation import from_numpy
from opkit.core.dtypes import Array
from opkit.graph.comparison.recording import array_of
from opkit.graph.ir.dialect import function_of
from opkit.graph.ir.nodes import Node, Value

# The place of the result's scale among a quantizer's arguments. The zero point is the next.
SCALE_PLACES = {
    "qlinearconcat": 0,
    "quantizelinear": 1,
    **dict.fromkeys(("qlinearsigmoid", "qlinearleakyrelu", "qlinearsoftmax"), 3),
    **dict.fromkeys(("qlinearaveragepool", "qlinearglobalaveragepool"), 3),
    **dict.fromkeys(("qlinearconv", "qlinearmatmul", "qlinearadd", "qlinearmul"), 6),
    **dict.fromkeys(("qgemm", "qlinearwhere"), 7),
}


def unclipped_codes(
    node: Node, scale_place: int, ends: tuple[int, int], arrays: Mapping[Value, Array]
) -> Array:
    """The codes that the node would give if they had twice the room. Each may be off by 1.

    It runs with its scale doubled, and its zero point halfway to the middle of the codes.
    """
    arguments = [None if value is None else arrays[value] for value in node.arguments]
    arguments[scale_place] = 2 * arrays[node.arguments[scale_place]]
    offset = 0.0
    if (zero := next(iter(arguments[scale_place + 1 :]), None)) is not None:
        middle = (sum(ends) + 1) // 2
        moved = (zero.astype(np.int32) + middle) // 2
        arguments[scale_place + 1] = moved.astype(zero.dtype)
        offset = float(np.mean(2 * moved - zero))
    tensors = (None if each is None else from_numpy(np.asarray(each)) for each in arguments)
    coarse = array_of(function_of(node)(*tensors, **node.attributes, device="cpu")[0])
    return np.asarray(2 * coarse.astype(np.float32) - offset)
