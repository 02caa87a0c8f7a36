"""The launcher: it checks a launch, converts its arguments and hands it to a driver."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex, TypeAlias

import numpy as np

from opkit.backends.cuda import files, sources
from opkit.backends.cuda.cards import Card, get_simulated_card
from opkit.backends.cuda.devices import (
    CUDA_DEVICES,
    Argument,
    Launch,
    Pointer,
    Program,
    Variables,
    driver,
)
from opkit.backends.faults import Dim3, KernelFault
from opkit.backends.launch import call_launch_hooks
from opkit.backends.parameters import (
    Parameter,
    as_number,
    check_pointer,
    check_source,
    parameter_count,
    read_parameters,
)
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, DeviceError, InvalidValueError, OpkitError
from opkit.core.tensor import Tensor

if TYPE_CHECKING:
    from opkit.backends.cuda.profile import Profile

Size: TypeAlias = SupportsIndex | Sequence[SupportsIndex]  # so that a tensor's length fits

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
MOST_THREADS = (1024, 1024, 64)
MOST_SHARED_BYTES = 48 * 1024  # what every GPU gives a block without being asked for more


class BlockSizeError(InvalidValueError):
    """A launch asks for a block that CUDA does not allow."""


class Kernel:
    """A `__global__` function of `source`. A template is named with its arguments: "f<float, 4>".

    `source` is text or a `pathlib.Path`. It may be a whole file, whose host code is ignored.

    A kernel gets only a tensor's address, so tensors must be contiguous, unless `strided` says
    that the kernel applies strides itself. It is compiled when first launched on a device.

    `max_dynamic_shared_bytes` is CUDA's cudaFuncAttributeMaxDynamicSharedMemorySize: the most that
    a launch may give as `shared_bytes`. A block needs it to have over 48 KiB. It can be set later.
    """

    def __init__(
        self,
        source: str | Path,
        name: str,
        *,
        strided: bool = False,
        max_dynamic_shared_bytes: int | None = None,
    ) -> None:
        text, self._folder = text_and_folder(source)
        self.source, self.name = check_source(text, name)
        self.strided, self.max_dynamic_shared_bytes = strided, max_dynamic_shared_bytes

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def launch(
        self,
        grid: Size,
        block: Size,
        *arguments: object,
        shared_bytes: int = 0,
        device: str | None = None,
        timeout: float = 10.0,
        keep_going: bool = False,
        cooperative: bool = False,
    ) -> list[KernelFault] | None:
        """Run `grid` blocks of `block` threads where the tensors are; with none, on `device`.

        An empty grid or block runs nothing. On "sim", a block may take `timeout` seconds.
        With `keep_going`, a fault does not end the launch: each distinct one is printed to stderr,
        and the list of them is returned. A GPU looks for no faults, so there it returns None.
        A `cooperative` launch may synchronise its whole grid, which must fit on the card at once.
        """
        device = self._device(arguments, device)
        program, launch = self._prepare(device, grid, block, arguments, shared_bytes, timeout)
        faults: list[KernelFault] = []
        if 0 not in launch.grid + launch.block:  # CuPy would make that a 1, and run the kernel
            launch = launch._replace(keep_going=bool(keep_going), cooperative=bool(cooperative))
            faults = driver(device).launch(program, launch)
            call_launch_hooks(self)
        return faults if keep_going and device == "sim" else None

    def profile(
        self,
        grid: Size,
        block: Size,
        *arguments: object,
        shared_bytes: int = 0,
        timeout: float = 10.0,
        cooperative: bool = False,
    ) -> "Profile":
        """Launch on the simulator, and count how each line uses memory.

        Tensors on "cuda" are copied to the simulator for it, and keep their values.
        """
        from opkit.backends.cuda.profile import profile

        device = self._device(arguments, None if _tensors(arguments) else "sim")
        program, launch = self._prepare("sim", grid, block, arguments, shared_bytes, timeout)
        return profile(program, launch._replace(cooperative=bool(cooperative)), driver(device))

    def _dry_run(
        self, grid: Size, block: Size, arguments: Sequence[object], shared: int, timeout: float
    ) -> "Profile":
        """The explorer's profile, which changes no argument and keeps a fault."""
        from opkit.backends.cuda.profile import dry_run

        owner = driver(self._device(arguments, None))
        return dry_run(*self._prepare("sim", grid, block, arguments, shared, timeout), owner)

    def _device(self, arguments: Sequence[object], named: str | None) -> str:
        found: set[str] = {tensor.device for tensor in _tensors(arguments)}
        if named is not None:
            found.add(str(named))
        if len(found) == 1 and found <= CUDA_DEVICES.keys():
            return found.pop()
        if not found:
            return self._default_device
        names = sources.parameter_names(self.source, self.name, len(arguments))
        places = [
            f"{name!r} on {tensor.device!r}"
            for name, value in zip(names, arguments, strict=True)
            for tensor in _tensors([value])
        ] + [f"device={named!r}"] * (named is not None)
        raise DeviceError(
            f"{self.name}: a kernel's tensors must all be on 'sim' or all on 'cuda'; found "
            f"{', '.join(places)}.\nMove them with .to('sim') or .to('cuda')."
        )

    @property
    def _default_device(self) -> str:
        return "sim"

    def _program(self, device: str) -> tuple[Program, list[Parameter]]:
        included = sources.header_fingerprint(self.source)
        card = get_simulated_card() if device == "sim" else None
        whole = files.Files(self.source, None, ())
        if included or self._folder:
            whole = files.gather(self.source, self._folder)
        return _compiled(device, whole, self.name, included, card)

    def _variables(self, device: str) -> Variables | None:
        """Those that it shares with the other kernels of a module."""
        return None

    def _prepare(
        self,
        device: str,
        grid: Size,
        block: Size,
        values: Sequence[object],
        shared: int,
        timeout: float,
    ) -> tuple[Program, Launch]:
        program, parameters = self._program(device)
        variables = each.pointers() if (each := self._variables(device)) else []
        try:
            if len(values) != len(parameters):
                raise ArgumentError(
                    f"expected {len(parameters)} arguments after grid and block, found "
                    f"{len(values)}.\nIt takes ({', '.join(map(str, parameters))})."
                )
            if not (isinstance(timeout, int | float) and timeout > 0):
                raise InvalidValueError(f"'timeout' must be seconds above 0, found {timeout!r}.")
            shape = _dim3("grid", grid, MOST_BLOCKS), _block(block, program)
            arguments, members = _arguments(parameters, values, self.strided)
            launch = Launch(
                *shape,
                [*arguments, *members.values(), *variables],
                _shared_bytes(shared, self.max_dynamic_shared_bytes, program, device),
                timeout,
                members=list(members),
                variable_count=len(variables),
            )
        except OpkitError as error:
            raise error.within(self.name) from None
        return program, launch


@functools.lru_cache(maxsize=4096)
def _compiled(
    device: str, whole: files.Files, name: str, included: str, card: Card | None
) -> tuple[Program, list[Parameter]]:
    """The headers' fingerprint and the simulated card are here only to be in the cache key."""
    program = files.compiled(whole, lambda code: driver(device).compile(code, name))
    return program, parameters_of(program, whole, name)


def parameters_of(program: Program, whole: files.Files, name: str) -> list[Parameter]:
    """With the names that the source or one of its headers gives them."""
    text = "\n".join([whole.source, *(header.text for header in whole.headers)])
    names = sources.parameter_names(text, name, parameter_count(program.signature))
    return read_parameters(program.signature, names)


def text_and_folder(source: str | Path) -> tuple[str, Path | None]:
    """A source's text, and where its headers are if it is a file."""
    if isinstance(source, Path):
        return files.read(source), source.absolute().parent
    return source, None


def _tensors(arguments: Sequence[object]) -> list[Tensor]:
    """Those in structs too."""
    found = []
    for value in arguments:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, dict):
            found += _tensors(list(value.values()))
    return found


def _is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _dim3(label: str, size: Size, limits: Dim3) -> Dim3:
    sizes = tuple(size) if isinstance(size, tuple | list) else (size,)
    if not (1 <= len(sizes) <= 3 and all(map(_is_int, sizes))):
        found = "a tensor" if isinstance(size, Tensor) else repr(size)
        raise ArgumentError(f"{label!r} must be an int or up to three ints, found {found}.")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    for axis, length, limit in zip("xyz", (x, y, z), limits, strict=True):
        if not 0 <= length <= limit:
            error = BlockSizeError if label == "block" else InvalidValueError
            raise error(f"{label}.{axis} must be from 0 to {limit}, found {length}.")
    return x, y, z


def _block(size: Size, program: Program) -> Dim3:
    block = _dim3("block", size, MOST_THREADS)
    if math.prod(block) > program.most_threads:
        raise BlockSizeError(
            f"a block of this kernel has {program.most_threads} threads at most, found "
            f"{math.prod(block)}.\nUse smaller blocks, and more of them."
        )
    return block


def _shared_bytes(size: int, opted: int | None, program: Program, device: str) -> int:
    if not _is_int(size):
        raise ArgumentError(f"'shared_bytes' must be an int, found {type(size).__name__}.")
    static = program.static_shared_bytes
    if opted is not None:
        _check_opt_in(opted, static, driver(device).most_shared_bytes)
        if not 0 <= size <= opted:
            raise InvalidValueError(
                f"'shared_bytes' must be from 0 to max_dynamic_shared_bytes={opted}, found {size}."
            )
    elif size < 0 or size + static > MOST_SHARED_BYTES:
        remedy = (
            f"\nThis card can give {driver(device).most_shared_bytes}, to a kernel that opts in: "
            "pass max_dynamic_shared_bytes= to Kernel."
        )
        raise InvalidValueError(
            f"a block has from 0 to {MOST_SHARED_BYTES} bytes of shared memory; found "
            f"{static} in __shared__ variables and shared_bytes={size}.{remedy if size > 0 else ''}"
        )
    return int(size)


def _check_opt_in(opted: int, static: int, most: int) -> None:
    if not _is_int(opted):
        found = type(opted).__name__
        raise ArgumentError(f"'max_dynamic_shared_bytes' must be an int, found {found}.")
    if opted < 0 or opted + static > most:
        raise InvalidValueError(
            f"this card gives a block from 0 to {most} bytes of shared memory; found {static} in "
            f"__shared__ variables and max_dynamic_shared_bytes={opted}."
        )


def _arguments(
    parameters: Sequence[Parameter], values: Sequence[object], strided: bool
) -> tuple[list[Argument], dict[tuple[int, int], Pointer]]:
    """The arguments, and the pointers that belong in structs, by argument and by offset."""
    arguments: list[Argument] = []
    members: dict[tuple[int, int], Pointer] = {}
    for i, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        if isinstance(value, dict) and parameter.kind == "s" and not parameter.is_pointer:
            value, _, pointers = _laid_out(parameter.name, value, strided)
            members |= {(i, at): pointer for at, pointer in pointers.items()}
        arguments.append(_convert(parameter, value, strided))
    return arguments, members


def _laid_out(name: str, value: object, strided: bool) -> tuple[bytes, int, dict[int, Pointer]]:
    """A struct or a member of one as C lays it out: its bytes, its alignment and its pointers."""
    if value is None:
        return bytes(8), 8, {}
    if isinstance(value, Tensor):
        parameter = Parameter(name, "v", 1, 1, True, not value.storage.writable)
        return bytes(8), 8, {0: _pointer(parameter, value, strided)}
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes(), value.dtype.alignment, {}
    if not isinstance(value, dict):
        raise ArgumentError(
            f"{name!r} needs a tensor, None, a dict or a NumPy value, found "
            f"{type(value).__name__}.\nGive a number its member's type, as in np.int32(3)."
        )
    data, alignment = b"", 1
    pointers: dict[int, Pointer] = {}
    for key, member in value.items():
        part, step, inner = _laid_out(f"{name}.{key}", member, strided)
        data += bytes(-len(data) % step)
        pointers |= {len(data) + at: pointer for at, pointer in inner.items()}
        data, alignment = data + part, max(alignment, step)
    return data + bytes(-len(data) % alignment), alignment, pointers


def _convert(parameter: Parameter, value: object, strided: bool) -> Argument:
    """A Python value as exactly the bytes that the parameter takes.

    CuPy would pass any float as a double and any int as 64 bits, whatever the kernel reads.
    """
    if parameter.is_pointer:
        return None if value is None else _pointer(parameter, value, strided)
    if isinstance(value, Tensor):
        raise ArgumentError(
            f"'{parameter}' is passed by value, found a tensor.\n"
            "Check the order of the arguments, or pass tensor.item()."
        )
    if parameter.kind == "s":
        return _struct(parameter, value)
    if parameter.lanes == 1:
        return as_number(parameter, value)
    if not isinstance(value, tuple | list) or len(value) != parameter.lanes:
        raise ArgumentError(f"'{parameter}' needs {parameter.lanes} numbers, found {value!r}.")
    return _packed(b"".join(as_number(parameter, lane).tobytes() for lane in value))


def _pointer(parameter: Parameter, value: object, strided: bool) -> Pointer:
    if not isinstance(value, Tensor):
        raise ArgumentError(
            f"'{parameter}' needs a tensor, found {type(value).__name__}.\n"
            "Check the order of the arguments, or make one with ok.tensor(data, device=...)."
        )
    descriptor = value.descriptor
    check_pointer(parameter, descriptor, strided)
    if not (parameter.is_const or value.storage.writable):
        raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
    offset = int(value.offset) * value.dtype.itemsize
    return Pointer(value.storage.buffer, offset, descriptor, parameter.name, parameter.is_const)


def _struct(parameter: Parameter, value: object) -> Array:
    data = value.tobytes() if isinstance(value, np.ndarray | np.void) else value
    if not isinstance(data, bytes) or len(data) != parameter.size:
        found = f"{len(data)} bytes" if isinstance(data, bytes) else type(value).__name__
        raise ArgumentError(
            f"'{parameter}' needs {parameter.size} bytes, found {found}.\n"
            "Pass a dict of all its members in order, or bytes or a NumPy array laid out as it is "
            "(np.dtype(..., align=True))."
        )
    return _packed(data)


def _packed(data: bytes) -> Array:
    return np.frombuffer(data, f"V{len(data)}").reshape(())
