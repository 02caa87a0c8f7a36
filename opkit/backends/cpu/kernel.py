"""A C++ function that the thread pool calls on ranges of items: the twin of a CUDA kernel."""

import array
import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from opkit.backends.cpu import cache, codegen, threads
from opkit.backends.cpu.calls import NativeCall
from opkit.backends.parameters import (
    Parameter,
    as_number,
    check_pointer,
    check_source,
    parameter_count,
    parameter_names,
    read_parameters,
)
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import int64
from opkit.core.errors import ArgumentError, CompileError, InvalidValueError, OpkitError
from opkit.core.tensor import Tensor

_SIGNATURE_BYTES = 4 + 128 * 20  # `Signature` in kernel.h
_AFTER = "opkit_entry.h"  # what the compiler calls kernel.h


class Kernel:
    """The function `void name(ok::Range items, ...)` of `source`. A template is named "f<float>".

    It is called on several threads, each time with other items. It may use the prelude's maths
    (`ok::exp`), but no library. It gets only a tensor's address, so tensors must be contiguous,
    unless `strided` says that it applies strides itself. Nothing checks where it reads and writes.
    """

    def __init__(self, source: str, name: str, *, strided: bool = False) -> None:
        self.source, self.name = check_source(source, name)
        self.strided = strided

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
        return functools.partial(_checked, Launch(self, count, arguments, cost))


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
        self._tuples: list[array.array[int]] = []  # the plan points at these

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return _compiled(self.kernel.source, self.kernel.name)[1]

    def _job(self) -> Callable[[bytes], object]:
        task, _ = _compiled(self.kernel.source, self.kernel.name)
        try:
            return threads.job(task, self.count, self._work, self._plan())
        except OpkitError as error:
            raise error.within(self.kernel.name) from None

    def _plan(self) -> list[int]:
        """The pairs that `argument` in kernel.h reads."""
        if len(self.arguments) != len(self.parameters):
            raise ArgumentError(
                f"expected {len(self.parameters)} arguments after the count, found "
                f"{len(self.arguments)}.\nIt takes ({', '.join(map(str, self.parameters))})."
            )
        plan, words = [], iter(range(len(self.descriptors)))
        for parameter, value in zip(self.parameters, self.arguments, strict=True):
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
        self._tuples.append(ints := array.array("q", [int(as_number(item, n)) for n in value]))
        return ints.buffer_info()[0]


def _checked(launch: Launch, *tensors: Tensor) -> None:
    launch.prepare()  # its checks come first
    found = [each.descriptor if isinstance(each, Tensor) else type(each) for each in tensors]
    if found != launch.descriptors:
        raise ArgumentError(
            f"{launch.kernel.name} was fitted to {launch.descriptors},\nfound {found}.\n"
            "Pass a tensor for each descriptor, in the same order."
        )
    pairs = zip(launch.parameters, launch.arguments, strict=True)
    pointers = [parameter for parameter, value in pairs if isinstance(value, TensorDescriptor)]
    for parameter, tensor in zip(pointers, tensors, strict=True):
        if not (parameter.is_const or tensor.storage.writable):
            raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
    launch(*tensors)


@functools.cache
def _compiled(source: str, name: str) -> tuple[Any, list[Parameter]]:
    text = (
        f'{codegen.headers()}\n#line 1 "kernel.cpp"\n{source}\n\n'
        f'#line 1 "{_AFTER}"\n#define OK_KERNEL {name}\n{codegen.own_file("kernel.h")}'
    )
    try:
        library = cache.compiled(text)
    except CompileError as error:
        if f"\n{_AFTER}" not in str(error):
            raise error.within(name) from None
        raise CompileError(
            f"the source has no one function `void {name}(ok::Range items, ...)`.\n"
            "Give a template all its arguments, as in 'scale<float>', and close every brace."
        ) from None
    library.opkit_signature.restype = ctypes.c_void_p
    signature = ctypes.string_at(library.opkit_signature(), _SIGNATURE_BYTES)
    bare = re.sub(r".*::", "", name.partition("<")[0]).strip()
    declared = re.search(rf"\bvoid\s+{bare}\s*\(([^{{;]*)\)\s*\{{", source)
    count = parameter_count(signature)
    names = parameter_names(declared[1].partition(",")[2] if declared else "", count)
    return library.opkit_task, read_parameters(signature, names)
