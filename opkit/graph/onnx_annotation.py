"""Saving inferred shapes into a copy of an ONNX model, and changing nothing else in it."""

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from opkit.core.errors import GraphError
from opkit.graph import onnx_files
from opkit.graph.shapes import TensorShape


def write_shapes(
    source: Path, shapes: Mapping[str, TensorShape | None], target: Path, resized: Container[str]
) -> None:
    """`resized` names the inputs whose shapes were given anew. The others stay as declared."""
    model = onnx_files.read(source)
    _check_target(model, source, target)
    graph = model.graph
    kept = [info for info in graph.input if info.name not in resized]
    labels = _labels(kept, shapes)
    declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    produced = (name for node in graph.node for name in node.output)
    graph.value_info.extend(
        onnx.ValueInfoProto(name=name)
        for name in produced
        if name not in declared and getattr(shapes.get(name), "dtype", None) is not None
    )
    new_inputs = [info for info in graph.input if info.name in resized]
    for info in (*new_inputs, *graph.output, *graph.value_info):
        if new_inputs:
            _forget_lengths(info)
        if (shape := shapes.get(info.name)) is not None:
            _store(shape, info, labels)
    for subgraph in _inside(graph, onnx.GraphProto) if new_inputs else ():
        for info in (*subgraph.input, *subgraph.output, *subgraph.value_info):
            _forget_lengths(info)
    onnx_files.write(model, target)


def _check_target(model: onnx.ModelProto, source: Path, target: Path) -> None:
    folder = source.absolute().parent.resolve()
    for tensor in _inside(model, onnx.TensorProto):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            if target.absolute().parent.resolve() != folder:
                raise GraphError(f"the weights lie beside {source}, so write the copy there too.")
            if target.resolve() == (folder / str(entry.value).replace("\0", "")).resolve():
                raise GraphError(f"{target} holds the model's weights; choose another name.")


def _inside(message: Any, kind: type) -> Iterator[Any]:
    """Every message of that kind, at any depth below `message`."""
    for field, value in () if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                if isinstance(child, kind):
                    yield child
                yield from _inside(child, kind)


def _labels(inputs: list[Any], shapes: Mapping[str, TensorShape | None]) -> dict[str, str]:
    """From our name for a length back to the model's own, such as "batch size"."""
    labels = {}
    for info in inputs:
        dims = getattr(shapes.get(info.name), "dims", None) or ()
        for ours, theirs in zip(dims, info.type.tensor_type.shape.dim, strict=False):
            if not isinstance(ours, int) and theirs.dim_param not in ("", "?", "-1"):
                labels[str(ours)] = theirs.dim_param
    return labels


def _forget_lengths(info: onnx.ValueInfoProto) -> None:
    """What was stored held for other input sizes."""
    for dim in info.type.tensor_type.shape.dim:
        dim.ClearField("value")


def _store(shape: TensorShape, info: onnx.ValueInfoProto, labels: Mapping[str, str]) -> None:
    stored = info.type.tensor_type
    if shape.dtype is not None:
        stored.elem_type = helper.np_dtype_to_tensor_dtype(shape.dtype)
    if shape.dims is None:
        return
    stored.shape.SetInParent()
    del stored.shape.dim[len(shape.dims) :]
    for axis, length in enumerate(shape.dims):
        dim = stored.shape.dim[axis] if axis < len(stored.shape.dim) else stored.shape.dim.add()
        text = str(length)
        if isinstance(length, int):
            dim.dim_value = length
        elif length is None:
            dim.ClearField("value")
        elif text in labels:
            dim.dim_param = labels[text]
        else:  # a runtime takes equal texts for equal lengths, so ours must not pose as a label
            dim.dim_param = f"({text})" if text in labels.values() else text
