"""Reading an ONNX file, binary or text, and writing one atomically."""

import io
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import onnx
from google.protobuf import json_format, text_format, unknown_fields
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import checker, helper, numpy_helper, parser, serialization

from opkit.core.errors import GraphError, why_not_written

Part = TypeVar("Part", bound=Message)

_BINARY, _ONNX_TEXT, _TEXTPROTO, _JSON = "protobuf", "onnxtxt", "textproto", "json"
# What people mistake for a model, by its first bytes.
_LOOKALIKES = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    rb'....\0\0\0\0\{"': "it is a safetensors file, which holds weights but no graph",
    rb"GGUF": "it is a GGUF file, which holds weights but no graph",
    rb"\x93NUMPY": "it is a NumPy array",
    rb"PK\x03\x04": "it is a zip archive, as PyTorch checkpoints are. Use torch.onnx.export",
    rb"\x80[\x02-\x05]": "it is a pickle, as old PyTorch checkpoints are. Use torch.onnx.export",
    rb"\s*<(?i:!DOCTYPE|html)": "it is a web page. Download the file that it shows",
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "it is text in UTF-32. Save it as UTF-8",
    rb"\xff\xfe|\xfe\xff": "it is text in UTF-16. Save it as UTF-8",
}
_DAMAGED = "it is cut short (truncated), damaged, or neither binary ONNX nor text in UTF-8"
_HEAD = 4096  # bytes that are looked at before the rest is read
_DEEPEST_TEXT = 200  # brackets; ONNX's parser recurses in C++, and would overflow the stack
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|#.*""")
# ONNX's parser passes on what C++ throws at a number that is malformed or too large.
_PARSE_ERRORS = (parser.ParseError, text_format.Error, json_format.Error)
_NUMBER_ERRORS = (ValueError, IndexError, RuntimeError)


class ModelFile(NamedTuple):
    """A model without its external weights, and the file that it came from."""

    path: Path
    model: onnx.ModelProto
    format: str
    has_comments: bool = False


def read(path: Path) -> onnx.ModelProto:
    """The model, without its external weights."""
    return load(path).model


def load(path: Path) -> ModelFile:
    """The contents tell the file's format, whatever its name."""
    try:
        return _parsed(path, _contents(path))
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise GraphError(f"cannot read {path}: it does not fit into memory.") from None
    except GraphError as error:
        raise error.within(f"{path} is not an ONNX model") from None


def _contents(path: Path) -> bytes:
    """A file of weights may be huge, so it is refused by its size or its first bytes."""
    with io.BufferedReader(io.FileIO(path), _HEAD) as file:
        head, size = file.peek(), os.fstat(file.fileno()).st_size
        for start, cause in _LOOKALIKES.items():
            if re.match(start, head, re.DOTALL):
                raise GraphError(f"{cause}.")
        if size > checker.MAXIMUM_PROTOBUF:
            raise GraphError(
                f"it has {size:,} bytes, and a model has at most 2 GB.\n"
                "If it holds a model's external weights, give the .onnx file beside it."
            )
        if b"\0" in head and not _starts_a_field(head[0]):
            raise GraphError(f"{_DAMAGED}.")
        return file.read()


def _starts_a_field(tag: int) -> bool:
    """Whether a binary model can start with this byte: a field's number, then its wire type."""
    field = onnx.ModelProto.DESCRIPTOR.fields_by_number.get(tag >> 3)
    return field is not None and tag & 7 == (0 if field.type == field.TYPE_INT64 else 2)


def _parsed(path: Path, data: bytes) -> ModelFile:
    with suppress(DecodeError):
        model = onnx.ModelProto.FromString(data)
        if model.HasField("graph") and model.opset_import:
            return ModelFile(path, model, _BINARY)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise GraphError(f"{_DAMAGED}.") from None
    if "\0" in text or text.startswith("\x08"):  # as a binary model does
        raise GraphError(f"{_DAMAGED}.")
    code = _STRING_OR_COMMENT.sub(lambda found: "\0" if found[0][0] == "#" else '""', text)
    form = _format_of_text(code)
    model = _from_text(text, form)
    if not (model.HasField("graph") and model.opset_import):
        raise GraphError("it needs both a graph and an opset_import.")
    return ModelFile(path, model, form, has_comments="\0" in code)


def _format_of_text(code: str) -> str:
    """`code` is the text with its strings emptied, and a NUL for each comment."""
    if re.match(r"[\s\0]*\{", code):
        return _JSON
    if re.match(r"[\s\0]*\w+\s*[:{<]", code):
        return _TEXTPROTO
    depth = 0
    for bracket in re.findall(r"[{}()]", code):
        depth = max(depth + (1 if bracket in "{(" else -1), 0)
        if depth > _DEEPEST_TEXT:
            raise GraphError(f"its brackets nest more than {_DEEPEST_TEXT} deep.")
    return _ONNX_TEXT


def _from_text(text: str, form: str) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx warns that its text is experimental
            return serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
    except (*_PARSE_ERRORS, *_NUMBER_ERRORS, DecodeError) as error:
        said = error.args[0] if error.args else ""
        words = (said.decode(errors="replace") if isinstance(said, bytes) else str(said)).split()
        raise GraphError(f"its text does not parse: {' '.join(words)[:300].rstrip('.')}.") from None


def descendants(message: Message, kind: type[Part]) -> Iterator[Part]:
    """Every message of that kind, at any depth below `message`."""
    for field, value in () if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                if isinstance(child, kind):
                    yield child
                yield from descendants(child, kind)


def is_same_file(a: Path, b: Path) -> bool:
    """Whether two paths name one file. This follows links, and the file need not exist."""
    with suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def write(source: ModelFile, path: Path) -> None:
    """Save the model in its own format, or in the one that another file's suffix calls for."""
    form = source.format
    try:
        if not is_same_file(source.path, path):
            form = serialization.registry.get_format_from_file_extension(path.suffix) or form
        elif source.has_comments:
            raise GraphError("its comments would be lost. Write to another file.")
        _replace(Path(os.path.realpath(path)), _serialized(source.model, form))
    except OSError as error:
        raise GraphError(f"cannot write {path}: {why_not_written(error)}.") from None
    except GraphError as error:
        raise error.within(f"cannot write {path}") from None


def _serialized(model: onnx.ModelProto, form: str) -> bytes:
    """The text formats cannot hold everything, so text is read back and compared."""
    try:
        data: bytes = serialization.registry.get(form).serialize_proto(model)
        lost = None if form == _BINARY else _difference(model, _from_text(data.decode(), form))
    except (ValueError, EncodeError, json_format.Error):
        if form == _BINARY:
            raise GraphError("with its shapes, the model has more than 2 GB.") from None
        lost = "all of the model"
    if lost:
        raise GraphError(f"the format {form} cannot hold {lost}. Write to a new .onnx file.")
    return data


def _difference(a: Message, b: Message, place: str = "model") -> str | None:
    """The first field in which `a` and `b` differ. A default value equals an omitted one."""
    if a.SerializeToString() == b.SerializeToString():
        return None
    if len(unknown_fields.UnknownFieldSet(a)):
        return f"the fields of {place} that this version of onnx does not know"
    if isinstance(a, onnx.TensorProto) and isinstance(b, onnx.TensorProto):
        a, b = _with_raw_data(a), _with_raw_data(b)
    for field in dict.fromkeys(field for each in (a, b) for field, _ in each.ListFields()):
        ours, theirs, name = getattr(a, field.name), getattr(b, field.name), f"{place}.{field.name}"
        if field.message_type is None:
            lost = None if ours == theirs or repr(ours) == repr(theirs) else name  # NaN != NaN
        elif isinstance(ours, Message):
            is_kept = a.HasField(field.name) == b.HasField(field.name) or field.name == "type"
            lost = _difference(ours, theirs, name) if is_kept else name
        elif len(ours) == len(theirs):
            pairs = enumerate(zip(ours, theirs, strict=True))
            lost = next(filter(None, (_difference(*two, f"{name}[{i}]") for i, two in pairs)), None)
        else:
            lost = name
        if lost:
            return lost
    return None


def _with_raw_data(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """ONNX has two ways to store the same numbers."""
    if tensor.data_location == tensor.EXTERNAL or tensor.data_type == tensor.STRING:
        return tensor
    raw = onnx.TensorProto()
    raw.CopyFrom(tensor)
    raw.ClearField(helper.tensor_dtype_to_field(tensor.data_type))
    raw.raw_data = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    return raw


def _replace(target: Path, data: bytes) -> None:
    """Write a temporary file and rename it, so that the target is never left half written."""
    if os.path.lexists(target) and not target.is_file():
        raise GraphError("it is not a regular file.")
    old = target.stat() if target.exists() else None
    if old and not (old.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise GraphError("it is read-only.")  # a rename would replace it all the same
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if old:  # first, so that a private model is never open to others
                if hasattr(os, "chown"):
                    with suppress(PermissionError):
                        os.chown(partial, old.st_uid, old.st_gid)
                shutil.copystat(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
