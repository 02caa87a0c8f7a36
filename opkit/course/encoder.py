"""A transformer's embedding and attention, small enough to read whole, as an ONNX model."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnx

# As an exporter writes it: what was `x.shape[1]` in Python has become nodes.
_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
encoder (int64[batch, seq] ids) => (float[batch, seq, 8] y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[2] two_heads = {2, -1}>
{
    size = Shape(ids)
    batch_size = Gather(size, zero)
    seq_size = Gather(size, one)

    words = Gather(word_table, ids)
    places = Slice(place_table, zero, seq_size)
    x = Add(words, places)

    target = Concat<axis = 0>(batch_size, seq_size, two_heads)
    heads = Reshape(x, target)
    queries = Transpose<perm = [0, 2, 1, 3]>(heads)
    keys = Transpose<perm = [0, 2, 3, 1]>(heads)
    scores = MatMul(queries, keys)
    attention = Softmax(scores)
    mixed = MatMul(attention, queries)
    joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
    x_size = Shape(x)
    y = Reshape(joined, x_size)
}
"""


def encoder() -> "onnx.ModelProto":
    """It takes `ids[batch, seq]`, knows 100 words and 512 places, and has random weights."""
    from onnx import numpy_helper, parser

    model, random = parser.parse_model(_TEXT), np.random.default_rng(0)
    for name, rows in (("word_table", 100), ("place_table", 512)):
        table = random.standard_normal((rows, 8), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(table, name))
    return model
