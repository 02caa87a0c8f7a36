"""A C++ function that the thread pool calls on ranges of items: the twin of a CUDA kernel."""

import array
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from opkit.backends.cpu import checked, threads
from opkit.backends.cpu.calls import NativeCall
from opkit.backends.cpu.program import Program, compile_kernel
from opkit.backends.cuda.faults import KernelFault
from opkit.backends.parameters import Parameter, as_number, check_pointer, check_source
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import int64
from opkit.core.errors import ArgumentError, InvalidValueError, OpkitError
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
    unless `strided` says that it applies strides itself. Its addresses are checked only
    inside `ok.cpu.checked()`.
    """

    _is_users = True  # its compiler's warnings are shown, and its loops are never assumed to end

    def __init__(self, source: str, name: str, *, strided: bool = False) -> None:
        self.source, self.name = check_source(source, name)
        self.strided = strided
        self._program: Program | None = None

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def launch(self, count: SupportsIndex, *arguments: Any, cost: float = 1.0) -> None:
        """Run it on `count` items. A tuple of ints arrives as `const ok::int64*`.

        `cost` is its work for each byte of its tensors, where a copy's is 1. That decides how many
        threads are worth waking.
        """
        described = [each.descriptor if isinstance(each, Tensor) else each for each in arguments]
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        self.fit(count, *described, cost=cost)(*tensors)

    def fit(self, count: SupportsIndex, *arguments: Any, cost: float = 1.0) -> Callable[..., None]:
        """`launch` with descriptors in place of tensors. The function it returns takes those."""
        return functools.partial(_call, Launch(self, count, arguments, cost))

    def _compiled(self) -> Program:
        program = compile_kernel(self.source, self.name, self._is_users)
        if program is not self._program and program.library.warnings:
            words = f"the compiler warns about {self.name}:\n{program.library.warnings.rstrip()}"
            warnings.warn(words, RuntimeWarning, stacklevel=1)
        self._program = program
        return program


class Launch(NativeCall):
    """A kernel with all of its arguments but the tensors."""

    def __init__(self, kernel: Kernel, count: Any, arguments: Sequence[Any], cost: float) -> None:
        if not isinstance(count, int | np.integer) or not 0 <= count < 2**62:
            found = "a tensor" if isinstance(count, Tensor | TensorDescriptor) else repr(count)
            raise ArgumentError(f"{kernel.name}: 'count' must be an int, 0 or more; found {found}.")
        if not isinstance(cost, int | float) or not 0 < cost < 2**32:
            raise InvalidValueError(f"{kernel.name}: 'cost' must be above 0, found {cost!r}.")
        self.kernel, self.count, self.arguments = kernel, int(count), arguments
        self.descriptors = [each for each in arguments if isinstance(each, TensorDescriptor)]
        self._work = cost * sum(int(each.numel) * each.dtype.itemsize for each in self.descriptors)
        super().__init__("q" * len(self.descriptors))
        self.tuples: dict[Parameter, array.array[int]] = {}  # the plan points at these

    @cached_property
    def program(self) -> Program:
        return self.kernel._compiled()

    def _job(self) -> Callable[[bytes], object]:
        task = self.program.library.opkit_task
        try:
            return threads.job(task, self.count, self._work, self.plan)
        except OpkitError as error:
            raise error.within(self.kernel.name) from None

    @cached_property
    def plan(self) -> list[int]:
        """The pairs that `argument` in kernel.h reads."""
        parameters = self.program.parameters
        if len(self.arguments) != len(parameters):
            raise ArgumentError(
                f"expected {len(parameters)} arguments after the count, found "
                f"{len(self.arguments)}.\nIt takes ({', '.join(map(str, parameters))})."
            )
        plan, words = [], iter(range(len(self.descriptors)))
        for parameter, value in zip(parameters, self.arguments, strict=True):
            if parameter.is_pointer and isinstance(value, TensorDescriptor):
                check_pointer(parameter, value, self.kernel.strided)
                plan += [next(words), 0]
            else:
                plan += [-1, self._constant(parameter, value)]
        return plan

    def _constant(self, parameter: Parameter, value: Any) -> int:
        if not parameter.is_pointer:
            if parameter.kind == "s" or parameter.size > 8:
                raise ArgumentError(f"'{parameter}' must be a number or a pointer.")
            return int.from_bytes(as_number(parameter, value).tobytes(), "little", signed=True)
        if value is None:
            return 0
        takes_ints = parameter.is_const and (parameter.kind, parameter.size) in (("i", 8), ("v", 1))
        if not (takes_ints and isinstance(value, tuple | list)):
            raise ArgumentError(
                f"'{parameter}' needs a tensor, found {type(value).__name__}.\n"
                "Check the order of the arguments. `fit` takes a tensor's descriptor."
            )
        item = parameter._replace(kind=int64.kind, size=int64.itemsize)
        ints = self.tuples[parameter] = array.array("q", [int(as_number(item, n)) for n in value])
        return ints.buffer_info()[0]


def _call(launch: Launch, *tensors: Tensor) -> None:
    launch.prepare()  # its checks come first
    found = [each.descriptor if isinstance(each, Tensor) else type(each) for each in tensors]
    if found != launch.descriptors:
        raise ArgumentError(
            f"{launch.kernel.name} was fitted to {launch.descriptors},\nfound {found}.\n"
            "Pass a tensor for each descriptor, in the same order."
        )
    pairs = zip(launch.program.parameters, launch.arguments, strict=True)
    pointers = [parameter for parameter, value in pairs if isinstance(value, TensorDescriptor)]
    operands = list(zip(pointers, tensors, strict=True))
    for parameter, tensor in operands:
        if not (parameter.is_const or tensor.storage.writable):
            raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
    try:
        if checked.local.timeout is None:
            launch(*tensors)
        else:
            checked.run(launch.program, launch.count, launch.plan, operands, launch.tuples)
    except KernelFault as fault:
        if checked.local.timeout is None:
            fault.args = (f"{fault}\n{_AFTER_A_CRASH}",)
        raise fault.within(launch.kernel.name) from None
