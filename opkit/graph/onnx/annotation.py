"""Saving inferred shapes into a copy of an ONNX model, and changing nothing else in it."""

import re
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import TypeAlias

import onnx
from onnx import helper

from opkit.core.dims import SymDim
from opkit.core.errors import GraphError
from opkit.graph.ir.shapes import SEQUENCE, TensorShape, symbols
from opkit.graph.onnx import external_data, files
from opkit.graph.onnx.files import descendants
from opkit.graph.onnx.importer import Importer, is_length_name
from opkit.graph.onnx.narrow_types import NARROW

Shapes: TypeAlias = Mapping[str, TensorShape | None]
Info: TypeAlias = onnx.ValueInfoProto
Dimension: TypeAlias = onnx.TensorShapeProto.Dimension


def write_shapes(source: Path, shapes: Shapes, target: Path, resized: Collection[str]) -> None:
    """`resized` names the inputs whose shapes were given anew. The others stay as declared."""
    file = files.load(source)
    _check_weights(file.model, source, target)
    graph = file.model.graph
    narrow = Importer(file.model, source).graph({})._signature.narrow if _has_narrow(graph) else {}
    shapes = {
        name: each for name, each in shapes.items() if _is_stored(each) and name not in narrow
    }
    if resized:
        _forget_lengths(file.model, shapes, resized)
    declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    produced = (name for node in graph.node for name in node.output)
    graph.value_info.extend(
        Info(name=name)
        for name in produced
        if name not in declared and getattr(shapes.get(name), "dtype", None) is not None
    )
    new_inputs = [info for info in graph.input if info.name in resized]
    labels = _Labels(graph, shapes, resized)
    for info in (*new_inputs, *graph.output, *graph.value_info):
        if (shape := shapes.get(info.name)) is not None:
            _store(shape, info, labels)
    files.write(file, target)


def _is_stored(shape: TensorShape | None) -> bool:
    """What the file says of a sequence stays as it is. A shape on trust must not look computed."""
    return shape is not None and shape.domain != SEQUENCE and not shape.on_trust


def _has_narrow(graph: onnx.GraphProto) -> bool:
    codes = {each.data_type for each in descendants(graph, onnx.TensorProto)}
    codes.update(info.type.tensor_type.elem_type for info in graph.input)
    codes.update(a.i for node in graph.node for a in node.attribute if a.name == "output_dtype")
    return not codes.isdisjoint(NARROW)


def _check_weights(model: onnx.ModelProto, source: Path, target: Path) -> None:
    """The copy must find the same external weights, and must not take their place."""
    tensors = (each for each in descendants(model, onnx.TensorProto) if each.external_data)
    for location in {external_data.entries(tensor)["location"] for tensor in tensors}:
        weights = external_data.real_path(source, location)
        if files.is_same_file(target, weights):
            raise GraphError(f"{target} holds the model's weights; choose another name.")
        if not files.is_same_file(external_data.real_path(target, location), weights):
            raise GraphError(f"the weights lie beside {source}, so write the copy there too.")
        if external_data.is_allowed(source, location) > external_data.is_allowed(target, location):
            raise GraphError(
                f"{location!r} is a link out of the folder, which {target} could not follow.\n"
                "Copy the model and its weights into a folder of their own first."
            )


def _forget_lengths(model: onnx.ModelProto, shapes: Shapes, resized: Container[str]) -> None:
    """Clear the stored lengths, which held for other input sizes. Names of other lengths stay."""
    graph = model.graph
    of_inputs = {dim.dim_param for info in graph.input for dim in descendants(info, Dimension)}
    of_inputs.update(name for info in graph.input for name in symbols(shapes.get(info.name)))
    new_inputs = [info for info in graph.input if info.name in resized]
    inner = (each for part in (*graph.node, *model.functions) for each in descendants(part, Info))
    for info in (*new_inputs, *graph.output, *graph.value_info, *inner):
        for dim in descendants(info, Dimension):
            if dim.dim_param in of_inputs or not re.fullmatch(r"[\w ]+", dim.dim_param):
                dim.ClearField("value")


class _Labels:
    """The text to store for a length: the model's own name, such as "batch size", or ours."""

    def __init__(self, graph: onnx.GraphProto, shapes: Shapes, resized: Container[str]) -> None:
        self.inputs = {name for info in graph.input for name in symbols(shapes.get(info.name))}
        self._theirs: dict[str, str] = {}
        self._taken: set[str] = set()
        for info in (info for info in graph.input if info.name not in resized):
            self._adopt(info, shapes, is_input=True)
        for info in (*graph.output, *graph.value_info):
            self._adopt(info, shapes, is_input=False)

    def _adopt(self, info: Info, shapes: Shapes, is_input: bool) -> None:
        dims = getattr(shapes.get(info.name), "dims", None) or ()
        for ours, theirs in zip(dims, info.type.tensor_type.shape.dim, strict=False):
            name = theirs.dim_param
            if not isinstance(ours, SymDim) or not is_length_name(name):
                continue
            if is_input or (self.depends_on_data(ours) and name not in self._taken):
                self._theirs.setdefault(str(ours), name)
                self._taken.add(name)

    def depends_on_data(self, length: SymDim) -> bool:
        return not length.symbols <= self.inputs

    def text(self, length: SymDim) -> str:
        """A runtime takes equal names for equal lengths, so ours must differ from the model's."""
        text = str(length)
        return self._theirs.get(text, f"({text})" if text in self._taken else text)


def _store(shape: TensorShape, info: Info, labels: _Labels) -> None:
    """Write a shape. A stored length that depends on data stays, since its author knew more."""
    stored = info.type.tensor_type
    if shape.dtype is not None:
        stored.elem_type = helper.np_dtype_to_tensor_dtype(shape.dtype)
    if shape.dims is None:
        return
    if len(stored.shape.dim) != len(shape.dims):
        stored.ClearField("shape")
    stored.shape.SetInParent()
    for axis, length in enumerate(shape.dims):
        dim = stored.shape.dim[axis] if axis < len(stored.shape.dim) else stored.shape.dim.add()
        is_stated = (
            dim.dim_value >= 0 if dim.HasField("dim_value") else is_length_name(dim.dim_param)
        )
        if isinstance(length, int):
            dim.dim_value = length
        elif length is not None and not (is_stated and labels.depends_on_data(length)):
            dim.dim_param = labels.text(length)
