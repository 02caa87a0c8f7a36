"""Reading an ONNX file, and writing a copy that holds the inferred shapes."""

import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
from onnx import external_data_helper, helper

from opkit.core.errors import GraphError
from opkit.graph.shapes import TensorShape

if TYPE_CHECKING:
    from opkit.graph.inference import Report

# What people mistake for a model, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as PyTorch checkpoints are. Use torch.onnx.export",
    b"\x80": "it is a pickle, as old PyTorch checkpoints are. Use torch.onnx.export",
}


def read(path: Path) -> onnx.ModelProto:
    """The model, without its external weights."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}.") from None
    causes = (cause for start, cause in _LOOKALIKES.items() if data.startswith(start))
    cause = next(causes, "it is cut short, damaged or of another format" if data else "it is empty")
    try:
        model = onnx.load_model_from_string(data)
    except Exception:  # protobuf's implementations raise different errors
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.opset_import):
        raise GraphError(f"{path} is not an ONNX model: {cause}.")
    return model


def write_shapes(source: Path, report: "Report", target: Path, inputs_changed: bool) -> None:
    """Save a copy of the model with the report's shapes. `target` is whole, or as it was."""
    model = read(source)
    graph = model.graph
    if target.resolve().parent != source.resolve().parent and any(
        map(external_data_helper.uses_external_data, graph.initializer)
    ):
        raise GraphError(f"the weights lie beside {source}, so write the copy to that folder.")
    declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    produced = (name for node in graph.node for name in node.output)
    graph.value_info.extend(
        onnx.ValueInfoProto(name=name)
        for name in produced
        if name not in declared and report.values.get(name)
    )
    for info in (*graph.input, *graph.output, *graph.value_info):
        if shape := report.values.get(info.name):
            _store(shape, info.type.tensor_type)
        elif inputs_changed:  # what was stored held for other input sizes
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("value")
    _replace(target, model.SerializeToString())


def _store(shape: TensorShape, stored: Any) -> None:
    if shape.dtype is not None:
        stored.elem_type = helper.np_dtype_to_tensor_dtype(shape.dtype)
    if shape.dims is None:
        return
    stored.shape.SetInParent()
    del stored.shape.dim[len(shape.dims) :]
    for axis, length in enumerate(shape.dims):
        dim = stored.shape.dim[axis] if axis < len(stored.shape.dim) else stored.shape.dim.add()
        if isinstance(length, int):
            dim.dim_value = length
        elif length is not None:
            dim.dim_param = str(length)


def _replace(target: Path, data: bytes) -> None:
    partial = target.resolve().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            with partial.open("xb") as file:
                file.write(data)
                os.fsync(file.fileno())
            partial.replace(target.resolve())
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise GraphError(f"cannot write {target}: {error.strerror}.") from None
