"""Putting the weights into a model, or into a file beside it, and writing both whole or not at all.

Two files cannot be replaced in one step. So the weights go into a file under a new name, and
replacing the model is the one step that switches from the old pair to the new one.
"""

import itertools
import math
import mmap
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import onnx
from onnx import checker, helper, numpy_helper, serialization

from opkit.core.dtypes import Array, DType
from opkit.core.errors import GraphError, OpkitError, why_not_written
from opkit.graph.export.onnx_nodes import all_nodes
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Constant
from opkit.graph.onnx import external_data, files
from opkit.graph.onnx.narrow_types import packed_bytes

_SMALL = 1024  # bytes. Such tensors stay in the model, where shape inference can read them
_ALIGNMENT = 4096  # a page, so that a runtime can map each tensor
_PER_TENSOR = 64  # bytes of a tensor's other fields, at most, apart from its name


class Weight(NamedTuple):
    constant: Constant
    narrow: DType | None  # the type of 4 or 2 bits that its bytes stand for

    @property
    def nbytes(self) -> int:
        dims, dtype = cast(tuple[int, ...], self.constant.shape.dims), self.constant.shape.dtype
        if self.narrow is not None:
            return packed_bytes(self.narrow, dims)
        return math.prod(dims) * cast(DType, dtype).itemsize


def embed(model: onnx.ModelProto, weights: Mapping[str, Weight]) -> None:
    if not _fits(model, weights):
        raise GraphError(
            "with its weights the model has more than the 2 GB that a ModelProto can hold.\n"
            "Give to_onnx a path, and it writes them to a file beside the model."
        )
    for name, weight in weights.items():
        _initializer(model, name, weight).raw_data = _bytes(name, weight).tobytes()


def save(
    model: onnx.ModelProto, weights: Mapping[str, Weight], path: Path, most: int, source: Graph
) -> None:
    """Weights of more than `most` bytes in all go into a file of their own."""
    try:
        target = Path(os.path.realpath(path))
        if old := _own_data_files(target):
            _load_constants(source)
        if _fits(model, weights) and sum(each.nbytes for each in weights.values()) <= most:
            embed(model, weights)
            _write(model, path)
            _remove_unshared(old, target)
        else:
            _save_apart(model, weights, path, old)
    except OSError as error:
        raise GraphError(f"cannot write {path}: {why_not_written(error)}.") from None


def _load_constants(graph: Graph) -> None:
    """They may lie in a file that is about to go. Once mapped or read, they outlive it."""
    for node in all_nodes(graph.nodes):
        for constant in (each for each in node.attributes.values() if isinstance(each, Constant)):
            with suppress(OpkitError):  # it is raised again if the model needs this one
                _ = constant.tensor


def _save_apart(
    model: onnx.ModelProto, weights: Mapping[str, Weight], path: Path, old: list[Path]
) -> None:
    target = Path(os.path.realpath(path))
    if not files.is_same_file(target.parent, path.parent):
        raise GraphError(
            f"cannot write {path}: it is a link into another folder, and the weights can lie "
            f"beside only one of the two.\nWrite to {target}, or to a new file."
        )
    usual = target.with_name(f"{target.name}.data")
    numbered = (target.with_name(f"{target.name}.{n}.data") for n in itertools.count(1))
    data = next(each for each in itertools.chain([usual], numbered) if not os.path.lexists(each))
    file = data.open("xb")
    try:
        with file:
            if target.is_file():  # first, so that a private model's weights are never open
                shutil.copymode(target, data)
            for name, weight in weights.items():
                tensor, content = _initializer(model, name, weight), _bytes(name, weight)
                if len(content) < _SMALL:
                    tensor.raw_data = content.tobytes()
                    continue
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor.data_location = tensor.EXTERNAL
                place = {"location": data.name, "offset": file.tell(), "length": len(content)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(content.data)
            file.flush()
            os.fsync(file.fileno())
        _write(model, path)
    finally:
        if not (is_in_use := data in _own_data_files(target)):
            data.unlink(missing_ok=True)
    _remove_unshared(old, target)
    if is_in_use and not os.path.lexists(usual):
        _rename_data(model, path, data, usual)


def _rename_data(model: onnx.ModelProto, path: Path, data: Path, usual: Path) -> None:
    """The weights have both names while the model changes. If that fails, they keep the first."""
    with suppress(OSError):
        os.link(data, usual)
        try:
            _point_at(model, usual)
            _write(model, path)
        except GraphError:
            _point_at(model, data)
            usual.unlink()
        else:
            data.unlink()


def _point_at(model: onnx.ModelProto, data: Path) -> None:
    for tensor in model.graph.initializer:
        if tensor.external_data:
            tensor.external_data[0].value = data.name


def _write(model: onnx.ModelProto, path: Path) -> None:
    form = serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf"
    files.write(files.ModelFile(path, model, form), path)


def _own_data_files(target: Path) -> list[Path]:
    """The files of weights that the model at `target` uses, and that are named after it."""
    own = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data")
    if not target.is_file() or not any(own.fullmatch(p.name) for p in target.parent.iterdir()):
        return []
    try:
        tensors = files.descendants(files.read(target), onnx.TensorProto)
    except GraphError:
        return []
    locations = {external_data.entries(tensor)["location"] for tensor in tensors}
    return [target.with_name(name) for name in locations if own.fullmatch(name)]


def _remove_unshared(data_files: list[Path], target: Path) -> None:
    """Another model in the folder may use the same weights, as a copy of the old one does."""
    for data in data_files:
        with suppress(OSError):  # Windows keeps a file that is mapped
            others = (each for each in target.parent.iterdir() if each.suffix != ".data")
            if not any(_mentions(each, data.name) for each in others if each != target):
                data.unlink()


def _mentions(path: Path, name: str) -> bool:
    """Whether it may be a model that names this file."""
    if not path.is_file() or not 0 < path.stat().st_size <= checker.MAXIMUM_PROTOBUF:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        has_suffix = serialization.registry.get_format_from_file_extension(path.suffix)
        is_model = has_suffix or content[0] == 8  # a binary one starts with its IR version
        return bool(is_model) and content.find(name.encode()) >= 0


def _fits(model: onnx.ModelProto, weights: Mapping[str, Weight]) -> bool:
    sizes = (each.nbytes + len(name.encode()) + _PER_TENSOR for name, each in weights.items())
    return bool(model.ByteSize() + sum(sizes) <= checker.MAXIMUM_PROTOBUF)


def _initializer(model: onnx.ModelProto, name: str, weight: Weight) -> onnx.TensorProto:
    shape = weight.constant.shape
    kind = helper.np_dtype_to_tensor_dtype(shape.dtype if weight.narrow is None else weight.narrow)
    tensor: onnx.TensorProto = model.graph.initializer.add(
        name=name, data_type=kind, dims=shape.dims
    )
    return tensor


def _bytes(name: str, weight: Weight) -> Array:
    try:
        array = weight.constant.read().numpy()
    except OpkitError as error:
        raise error.within(f"constant {name!r}") from None
    if weight.narrow is not None:
        return np.frombuffer(
            numpy_helper.from_array(array.astype(weight.narrow)).raw_data, np.uint8
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
