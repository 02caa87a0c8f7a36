"""External data: weights that an ONNX model keeps in files beside it. They are mapped, not read."""

import math
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from opkit.core.creation import from_numpy
from opkit.core.dtypes import DType, uint8
from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.narrow_types import NARROW, packed_bytes, unpacked

_MAX_MAPPED = 128  # files of one model. Each map uses one of the process's file descriptors
# Windows lets no program overwrite or delete a mapped file, so a model could not be exported again
# while its graph lives. There, a model's files are read until they pass this many bytes in all.
_MAX_READ = 512 << 20 if os.name == "nt" else 0


def entries(tensor: onnx.TensorProto) -> dict[str, str]:
    """Its "location", and perhaps its "offset" and "length" in bytes."""
    return {"location": ""} | {entry.key: str(entry.value) for entry in tensor.external_data}


def real_path(model: Path, location: str) -> Path:
    """The file that a location means, with all links followed."""
    return Path(os.path.realpath(model.parent / location.replace("\0", "\\0")))


def is_allowed(model: Path, location: str) -> bool:
    """Whether the file lies in the model's folder or, if the model is a link, in its target's.

    The second is ONNX Runtime's rule for Hugging Face's cache, where both are links into blobs/.
    """
    folders = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    is_inside = any(map(real_path(model, location).is_relative_to, folders))
    return is_inside and not Path(location).anchor


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


def _version(path: Path) -> _Version | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


class DataFile:
    """One file of weights, as it was when the model was imported."""

    def __init__(self, model: Path, location: str, is_mapped: bool) -> None:
        self._location, self._path = location, real_path(model, location)
        self._is_allowed, self._is_mapped = is_allowed(model, location), is_mapped
        self._version = _version(self._path)
        self._map: mmap.mmap | None = None

    def check(self) -> None:
        """Raise if the mapped file has changed. Reading past its new end would kill the process."""
        then, now = self._version, self._map is not None and _version(self._path)
        if then and now and now != then and now.inode == then.inode:  # a replaced file stays mapped
            raise self._changed()

    def _changed(self) -> GraphError:
        return GraphError(
            f"the weights in {self._location!r} have changed since the model was imported.\n"
            "Call graph.from_onnx again."
        )

    def tensor(self, proto: onnx.TensorProto, dtype: DType) -> Tensor:
        """The tensor's data. It is read-only if it is mapped."""
        try:
            if (narrow := NARROW.get(proto.data_type)) is not None:
                data = self._array(proto, uint8, packed_bytes(narrow, proto.dims))
                return from_numpy(unpacked(data, narrow, proto.dims))
            return from_numpy(self._array(proto, dtype, math.prod(proto.dims)).reshape(proto.dims))
        except GraphError:
            raise
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise GraphError(f"its data in {self._location!r} cannot be read: {cause}.") from None

    def _array(self, proto: onnx.TensorProto, dtype: DType, count: int) -> np.ndarray:
        given = entries(proto)
        offset, nbytes = int(given.get("offset", 0)), count * dtype.itemsize
        if int(given.get("length", 0)) not in (0, nbytes):
            raise ValueError(
                f"its shape needs {nbytes:,} bytes, but its length is {given['length']}"
            )
        # Kernels need aligned elements, and onnx.save packs tensors of all dtypes without gaps.
        maps = self._is_mapped and count > 0 and offset % dtype.itemsize == 0
        self.check()
        size = len(self._map) if self._map is not None and maps else self._size()
        if not 0 <= offset <= size - nbytes:
            raise ValueError(
                f"it needs {nbytes:,} bytes from byte {offset:,} on, but the file has {size:,}. "
                "It may be cut short (truncated), or be a Git LFS pointer"
            )
        if not maps:
            return np.fromfile(self._path, np.uint8, nbytes, offset=offset).view(dtype)
        if self._map is None:
            with self._path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._map, np.uint8, nbytes, offset).view(dtype)

    def _size(self) -> int:
        if not self._is_allowed:
            raise ValueError("that leads out of the model's folder")
        size = self._path.stat().st_size
        if not self._path.is_file():
            raise ValueError("it is not a regular file")
        self._version = self._version or _version(self._path)
        if self._version != _version(self._path):
            raise self._changed()
        return size


class DataFiles:
    """The files of one model. Tensors that lie in one file share its map."""

    def __init__(self, model: Path) -> None:
        self._model = model.absolute()
        self._files: dict[str, DataFile] = {}
        self._bytes = 0

    def of(self, tensor: onnx.TensorProto) -> DataFile:
        location = entries(tensor)["location"]
        if location not in self._files:
            version = _version(real_path(self._model, location))
            self._bytes += version.size if version else 0
            is_mapped = len(self._files) < _MAX_MAPPED and self._bytes > _MAX_READ
            self._files[location] = DataFile(self._model, location, is_mapped)
        return self._files[location]
