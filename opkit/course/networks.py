"""Networks that work offline: the nine that the onnx package carries for its tests, and ours."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError, did_you_mean
from opkit.course.encoder import encoder

if TYPE_CHECKING:
    import onnx


def network_files() -> dict[str, Path]:
    """Each network's file, by name."""
    import onnx

    folder = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
    return {file.stem.removeprefix("light_"): file for file in sorted(folder.glob("*.onnx"))}


def network(name: str) -> "onnx.ModelProto":
    """An untrained ONNX model, such as "resnet50" or "encoder". Its random weights never change."""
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


def _keep(items: Any, wanted: Any) -> None:
    for place in reversed(range(len(items))):
        if not wanted(items[place]):
            del items[place]
