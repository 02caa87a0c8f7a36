"""Reading an ONNX file, binary or text, and writing one whole or not at all."""

import os
import uuid
import warnings
from pathlib import Path

import onnx
from onnx import serialization

from opkit.core.errors import GraphError

_BINARY = "protobuf"
_TEXT_FORMATS = ("onnxtxt", "textproto", "json")
# What people mistake for a model, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as PyTorch checkpoints are. Use torch.onnx.export",
    b"\x80": "it is a pickle, as old PyTorch checkpoints are. Use torch.onnx.export",
    b"<!DOCTYPE": "it is a web page. Download the file that it shows",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
}
_DEEPEST_TEXT = 200  # brackets; ONNX's parser recurses in C++, and would overflow the stack


def read(path: Path) -> onnx.ModelProto:
    """The model, without its external weights. The contents tell its format, whatever its name."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}.") from None
    complaints = {}
    for form in (_BINARY, *(_TEXT_FORMATS if _is_plain_text(data) else ())):
        try:
            with warnings.catch_warnings(action="ignore"):  # that the text format is experimental
                model = serialization.registry.get(form).deserialize_proto(data, onnx.ModelProto())
        except Exception as error:  # each parser raises errors of its own
            complaints[form] = error
        else:
            if model.HasField("graph") and model.opset_import:
                return model
    complaint = complaints.get(_format_of(path)) if _format_of(path) != _BINARY else None
    raise GraphError(f"{path} is not an ONNX model: {_cause(data, complaint)}.")


def _is_plain_text(data: bytes) -> bool:
    if b"\0" in data or not data[:1].isascii():
        return False
    depth = 0
    for bracket in data.translate(None, bytes(set(range(256)) - set(b"{}()"))):
        depth = max(depth + (1 if bracket in b"{(" else -1), 0)
        if depth > _DEEPEST_TEXT:
            return False
    return True


def _cause(data: bytes, complaint: Exception | None) -> str:
    if not data:
        return "it is empty"
    if data[8:10] == b'{"':
        return "it is a safetensors file, which holds weights but no graph"
    for start, cause in _LOOKALIKES.items():
        if data.startswith(start):
            return cause
    if complaint is None:
        return "it is cut short (truncated), damaged or of another format"
    said = complaint.args[0] if complaint.args else ""
    text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    return f"its text does not parse: {' '.join(text.split())[:300].rstrip('.')}"


def _format_of(path: Path) -> str:
    return serialization.registry.get_format_from_file_extension(path.suffix) or _BINARY


def write(model: onnx.ModelProto, path: Path) -> None:
    """In the format that the name calls for. Written aside and renamed, so never left half done."""
    data = serialization.registry.get(_format_of(path)).serialize_proto(model)
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if target.exists() and not target.is_file():
            raise GraphError(f"cannot write {path}: it is not a regular file.")
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise GraphError(f"cannot write {path}: {error.strerror}.") from None
