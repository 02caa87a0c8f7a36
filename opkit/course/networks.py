"""Models that work offline: nine that the onnx package carries, an encoder, and a .pte file."""

import math
from collections.abc import Callable, MutableSequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError, did_you_mean

if TYPE_CHECKING:
    import onnx

_Item = TypeVar("_Item")

# A transformer's embedding and attention, as an exporter writes it: what was `x.shape[1]` in Python
# has become nodes.
_ENCODER = """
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


def network_files() -> dict[str, Path]:
    """Each network's file, by name."""
    import onnx

    folder = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
    return {file.stem.removeprefix("light_"): file for file in sorted(folder.glob("*.onnx"))}


def pte_file() -> Path:
    """A small ExecuTorch program, which tells whether points lie inside the unit circle.

    Its method "smooth" calls the custom operator `circle::squareplus` in place of `relu`.
    """
    return Path(__file__).with_name("circle.pte")


def network(name: str) -> "onnx.ModelProto":
    """An untrained ONNX model, such as "resnet50" or "encoder". Its random weights never change.

    "encoder" is a transformer's embedding and attention. The others are the image classifiers of
    the `onnx` package, and the error for an unknown name lists them.
    """
    files = network_files()
    names = sorted([*files, "encoder"])
    if name not in names:
        raise InvalidValueError(
            f"no network {name!r}; there are {', '.join(names)}.{did_you_mean(str(name), names)}"
        )
    return encoder() if name == "encoder" else _with_random_weights(files[name])


def _with_random_weights(file: Path) -> "onnx.ModelProto":
    """To keep the files small, each large weight is stored as "fill this shape with one number".

    That makes all channels alike, and would hide a kernel that mixes them up.
    """
    import onnx
    from onnx import helper, numpy_helper

    model = onnx.load(file)
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    scales = _scales(graph)
    for node in fills:
        weight, shape = node.output[0], stored[node.input[0]].tolist()
        values = _weights(random, shape, weight in scales)
        graph.initializer.append(numpy_helper.from_array(values, weight))
        graph.input.append(helper.make_tensor_value_info(weight, onnx.TensorProto.FLOAT, shape))
    _keep(graph.node, lambda node: node.op_type != "ConstantOfShape")
    used = {name for node in graph.node for name in node.input}
    _keep(graph.initializer, lambda tensor: tensor.name in used)
    _keep(graph.input, lambda info: info.name in used)
    return model


def _scales(graph: "onnx.GraphProto") -> set[str]:
    """The weights that multiply or divide whole channels, and so must stay near 1."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "BatchNormalization":
            names.update((node.input[1], node.input[4]))
        elif node.op_type == "Mul" or (node.op_type == "Unsqueeze" and node.output[0] in names):
            names.update(node.input)
    return names


def _weights(random: np.random.Generator, shape: list[int], is_scale: bool) -> Array:
    """Uniform, and so scaled that values neither die out nor blow up from layer to layer."""
    values = random.random(shape, np.float32)
    if is_scale:
        return values / 2 + 0.75
    fan_in = math.prod(shape) // next((length for length in shape if length > 1), 1)
    values -= 0.5
    values *= math.sqrt(16 / fan_in) if len(shape) > 1 else 0.2
    return values


def _keep(items: MutableSequence[_Item], wanted: Callable[[_Item], bool]) -> None:
    for place in reversed(range(len(items))):
        if not wanted(items[place]):
            del items[place]


def encoder() -> "onnx.ModelProto":
    """It takes `ids[batch, seq]`, knows 100 words and 512 places, and has random weights."""
    from onnx import numpy_helper, parser

    model, random = parser.parse_model(_ENCODER), np.random.default_rng(0)
    for name, rows in (("word_table", 100), ("place_table", 512)):
        table = random.standard_normal((rows, 8), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(table, name))
    return model
