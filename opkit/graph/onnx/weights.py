"""Reading a binary model's large weights straight from its file into their tensors' memory.

Protobuf would copy each of them three times on the way, and keep one of the copies. So this
walks the file's fields, takes the weights out, and lets protobuf parse the rest.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from opkit.core.devices import HostMemory
from opkit.core.dtypes import Array

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_LARGE = 1 << 14  # bytes


class _Field(NamedTuple):
    """It lies from `start` to `end`. If it holds bytes or a message, they begin at `contents`."""

    number: int
    start: int
    contents: int | None
    end: int


def read_apart(path: Path) -> tuple[onnx.ModelProto, dict[int, Array]] | None:
    """The model without its large initializers' bytes, and those by the initializers' places.

    None if the file is no whole binary model. `files.read` then reads it, or says what is wrong.
    """
    try:
        if not path.is_file() or (size := path.stat().st_size) > onnx.checker.MAXIMUM_PROTOBUF:
            return None
        with path.open("rb") as file:
            model, places = _parsed(file, size)
            if not (model.HasField("graph") and model.opset_import):
                return None
            return model, {index: _array(file, span) for index, span in places.items()}
    except (OSError, MemoryError, DecodeError):
        return None


def _parsed(file: io.BufferedReader, size: int) -> tuple[onnx.ModelProto, dict[int, range]]:
    """Protobuf lets a message be read in pieces, each of which is a whole field."""
    model, places = onnx.ModelProto(), {}
    for graph in _others_merged(file, range(size), model, _GRAPH):
        for initializer in _others_merged(file, graph, model.graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            for data in _others_merged(file, initializer, tensor, _RAW_DATA):
                places[len(model.graph.initializer) - 1] = data
            if tensor.HasField("raw_data") and len(model.graph.initializer) - 1 in places:
                raise DecodeError  # the field comes twice, and protobuf knows which one counts
    return model, places


def _others_merged(
    file: io.BufferedReader,
    span: range,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    number: int,
) -> Iterator[range]:
    """Where the contents of each large field of that number lie. All else goes into `message`."""
    done = span.start
    for field in _fields(file, span):
        if field.number == number and field.contents and field.end - field.contents >= _LARGE:
            message.MergeFromString(_bytes(file, done, field.start))
            yield range(field.contents, field.end)
            done = field.end
    message.MergeFromString(_bytes(file, done, span.stop))


def _fields(file: io.BufferedReader, span: range) -> Iterator[_Field]:
    start = span.start
    while start < span.stop:
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError
        length = _FIXED_BYTES.get(kind) or _varint(file)
        here = file.tell()
        if (end := here + (0 if kind == _VARINT else length)) > span.stop:
            raise DecodeError
        yield _Field(number, start, here if kind == _SIZED else None, end)
        start = end


def _varint(file: io.BufferedReader) -> int:
    """Seven bits to a byte, lowest first. The top bit says that another byte follows."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _bytes(file: io.BufferedReader, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _array(file: io.BufferedReader, span: range) -> Array:
    memory = HostMemory().allocate(len(span))
    file.seek(span.start)
    if file.readinto(memory.data) != len(span):
        raise DecodeError
    return memory
