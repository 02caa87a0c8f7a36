"""A C++ function that the thread pool calls on ranges of items: the twin of a CUDA kernel."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, SupportsIndex

import numpy as np

from opkit.backends.cpu import checked, threads
from opkit.backends.cpu.program import Program, compile_kernel
from opkit.backends.faults import KernelFault
from opkit.backends.launch import Buffer, Schedule, call_launch_hooks
from opkit.backends.parameters import Parameter, as_number, check_pointer, check_source
from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Dim, SymDim, total
from opkit.core.dtypes import int64
from opkit.core.errors import ArgumentError, DeviceError, InvalidValueError, OpkitError
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor

_AFTER_A_CRASH = (
    "To find the line, launch it inside `with ok.cpu.checked():`. "
    "If it wrote out of bounds, restart Python first."
)


class Kernel:
    """The function `void name(ok::Range items, ...)` of `source`. A template is named "f<float>".

    It is called on several threads, each time with other items. It may use the prelude's maths
    (`ok::exp`), but no library. It gets only a tensor's address, so tensors must be contiguous,
    unless `strided` says that it applies strides itself. Its addresses are checked only inside
    `ok.cpu.checked()`.
    """

    _is_users = True  # its compiler's warnings are shown, and its loops are never assumed to end

    def __init__(self, source: str, name: str, *, strided: bool = False) -> None:
        self.source, self.name = check_source(source, name)
        self.strided = strided
        self._program: Program | None = None

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def launch(self, count: SupportsIndex, *arguments: object, cost: float = 1.0) -> None:
        """Run it on `count` items. A tuple of ints arrives as `const ok::int64*`.

        `cost` is its work for each byte of its tensors, where a copy's is 1. That decides how many
        threads are worth waking.
        """
        described = [each.descriptor if isinstance(each, Tensor) else each for each in arguments]
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        self.fit(count, *described, cost=cost)(*tensors)

    def fit(
        self, count: SupportsIndex, *arguments: object, cost: float = 1.0
    ) -> Callable[..., None]:
        """`launch` with descriptors in place of tensors. The function it returns takes those."""
        if not isinstance(count, int | np.integer) or not 0 <= count < 2**62:
            found = "a tensor" if isinstance(count, Tensor | TensorDescriptor) else repr(count)
            raise ArgumentError(f"{self.name}: 'count' must be an int, 0 or more; found {found}.")
        if not isinstance(cost, int | float) or not 0 < cost < 2**32:
            raise InvalidValueError(f"{self.name}: 'cost' must be above 0, found {cost!r}.")
        return FittedLaunch(self, int(count), arguments, cost)

    def _compiled(self) -> Program:
        program = compile_kernel(self.source, self.name, self._is_users)
        if program is not self._program and program.library.warnings:
            words = f"the compiler warns about {self.name}:\n{program.library.warnings.rstrip()}"
            warnings.warn(words, RuntimeWarning, stacklevel=1)
        self._program = program
        return program


class BuiltinKernel(Kernel):
    """One of opkit's own."""

    _is_users = False


@dataclass(frozen=True, repr=False)
class CpuLaunch(threads.NativeLaunch):
    """A `Kernel` on `count` items. `cost` is as in `Kernel.launch`."""

    kernel: Kernel
    count: Dim
    cost: float = 1.0

    def job(self) -> threads.Job:
        program = self.kernel._compiled()
        nbytes = total([each.numel * each.dtype.itemsize for each in self.buffers])
        work = nbytes * math.ceil(self.cost * 16) // 16  # in integers, which may be symbolic
        work = min(work, 2**62) if isinstance(work, int) else work
        task = threads.address(program.library.opkit_task)
        return threads.Job(task, self.count, work, self.packed(program)[0])

    def packed(self, program: Program) -> tuple[list[Dim], dict[Parameter, slice]]:
        """The pairs that `argument` in kernel.h reads, then the tuples; and where each tuple is."""
        pairs: list[Dim] = []
        numbers: list[Dim] = []
        places = {}
        try:
            _check_count(program.parameters, self.arguments)
            for parameter, value in zip(program.parameters, self.arguments, strict=True):
                if not parameter.is_pointer:
                    pairs += [-1, _number_bits(parameter, value)]
                elif isinstance(value, Buffer):
                    check_pointer(parameter, value.descriptor, self.kernel.strided)
                    pairs += [value.slot, value.offset * value.dtype.itemsize]
                elif value is None:
                    pairs += [-1, 0]
                else:
                    start = 2 * len(self.arguments) + len(numbers)
                    pairs += [-2, 8 * (start - len(pairs))]
                    numbers += _ints(parameter, value)
                    places[parameter] = slice(start, 2 * len(self.arguments) + len(numbers))
        except OpkitError as error:
            raise error.within(self.name) from None
        return pairs + numbers, places

    def with_numbers(self, number: Callable[[Dim], int]) -> Self:
        return replace(super().with_numbers(number), count=number(self.count))

    def _size(self) -> str:
        return f"[{self.count} item{'s' * (not known(self.count == 1))}]"


def _check_count(parameters: Sequence[Parameter], arguments: Sequence[object]) -> None:
    if len(arguments) != len(parameters):
        raise ArgumentError(
            f"expected {len(parameters)} arguments after the count, found {len(arguments)}.\n"
            f"It takes ({', '.join(map(str, parameters))})."
        )


def _number_bits(parameter: Parameter, value: object) -> Dim:
    if parameter.kind == "s" or parameter.size > 8:
        raise ArgumentError(f"'{parameter}' must be a number or a pointer.")
    if isinstance(value, SymDim) and (parameter.kind, parameter.size) == ("i", 8):
        return value
    number = as_number(parameter, value.descriptor if isinstance(value, Buffer) else value)
    return int.from_bytes(number.tobytes(), "little", signed=True)


def _ints(parameter: Parameter, value: object) -> list[Dim]:
    takes_ints = parameter.is_const and (parameter.kind, parameter.size) in (("i", 8), ("v", 1))
    if not (takes_ints and isinstance(value, tuple | list)):
        raise ArgumentError(
            f"'{parameter}' needs a tensor, found {type(value).__name__}.\n"
            "Check the order of the arguments. `fit` takes a tensor's descriptor."
        )
    item = parameter._replace(kind=int64.kind, size=int64.itemsize)
    return [n if isinstance(n, SymDim) else int(as_number(item, n)) for n in value]


class FittedLaunch:
    """What `Kernel.fit` returns: a schedule of one launch, and checks of the tensors it gets."""

    def __init__(
        self, kernel: Kernel, count: int, arguments: Sequence[object], cost: float
    ) -> None:
        self.__name__ = kernel.name
        self._descriptors = [each for each in arguments if isinstance(each, TensorDescriptor)]
        self._schedule = Schedule(CPU)
        values = [
            self._schedule.operand(each) if isinstance(each, TensorDescriptor) else each
            for each in arguments
        ]
        self.launch = CpuLaunch(kernel.name, tuple(values), kernel, count, cost)
        self._schedule.add(self.launch)

    @cached_property
    def _pointers(self) -> list[Parameter]:
        """The parameter that each tensor is passed to."""
        program = self.launch.kernel._compiled()
        self.launch.packed(program)  # for its checks
        pairs = zip(program.parameters, self.launch.arguments, strict=True)
        return [parameter for parameter, value in pairs if isinstance(value, Buffer)]

    def __call__(self, *tensors: Tensor) -> None:
        launch, operands = self.launch, self._checked(tensors)
        try:
            if checked.local.timeout is None:
                self._schedule.run([*tensors])
            else:
                program = launch.kernel._compiled()
                checked.run(program, int(launch.count), *launch.packed(program), operands)
        except KernelFault as fault:
            if checked.local.timeout is None:
                fault.args = (f"{fault}\n{_AFTER_A_CRASH}",)
            raise fault.within(launch.name) from None
        if launch.count:
            call_launch_hooks(launch.kernel)

    def _checked(self, tensors: Sequence[Tensor]) -> list[tuple[Parameter, Tensor]]:
        pointers = self._pointers
        found = [each.descriptor if isinstance(each, Tensor) else type(each) for each in tensors]
        if found != self._descriptors:
            raise ArgumentError(
                f"{self.__name__} was fitted to {self._descriptors},\nfound {found}.\n"
                "Pass a tensor for each descriptor, in the same order."
            )
        operands = list(zip(pointers, tensors, strict=True))
        for parameter, tensor in operands:
            if tensor.storage.device is not CPU:
                raise DeviceError(f"a CPU kernel cannot reach a tensor on {tensor.device!r}.")
            if not (parameter.is_const or tensor.storage.writable):
                raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
        return operands
