"""The general pattern: any operator that has a shape rule and a NumPy kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import fresh_dim
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META, Device
from opkit.core.dims import Shape, hint
from opkit.core.dtypes import Array
from opkit.core.errors import AllocationError, ArgumentError, OpkitError, ShapeError
from opkit.core.layouts import dense_strides
from opkit.core.tensor import MOST_AXES, Tensor, host_array, new_tensor
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.library import Library
from opkit.dispatch.nested import located
from opkit.kernels import libraries, transfers
from opkit.kernels.libraries import CUDA, OPTIMIZED, PORTABLE
from opkit.kernels.patterns.computation import BY_WAY_OF_THE_HOST, Computation
from opkit.kernels.patterns.definition import ByName, Gradients, Plan
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.ordering import Order
from opkit.kernels.patterns.outputs import OutDtype
from opkit.kernels.patterns.overloads import register

Kernel = TypeVar("Kernel", bound=Callable[..., object])

_EXTRAS = ("out", "strided_out", "schedule")  # what a fast kernel may ask for, besides arguments
_MOST_ELEMENTS = 1 << 40  # no memory holds more, and planning their launches could take long
_NOT_THESE = "the optimized kernel does not take these arguments"


@dataclass(frozen=True)
class GeneralPlan(Plan):
    order: Order = ()  # of the results' axes
    open_in_all: tuple[tuple[int, ...], ...] = ()  # `open_axes`, for each of the results


class General(Computation[GeneralPlan]):
    def __init__(
        self,
        schema: str,
        dtype: DtypeRule | Callable[..., DtypeRule],
        shape: Callable[..., Any],
        kernel: Callable[..., Any],
        order: Callable[..., Order] | None,
        grad: Gradients | None,
        tags: Iterable[Tag] = (),
    ) -> None:
        super().__init__(schema, grad, tags)
        self.dtype = self.by_name(dtype if callable(dtype) else lambda: dtype, "dtype rule")
        self.shape = self.by_name(shape, "shape rule")
        self.order = order and self.by_name(order, "order rule")
        self.kernels = {PORTABLE: self.by_name(kernel, "kernel", "result")}  # by library
        self.widens = True

    def rule(self, values: Stack) -> GeneralPlan:
        found = self.shape(values)
        shapes = [found] if len(self.schema.returns) == 1 else list(found)
        masked = tuple(place for place, shape in enumerate(shapes) if shape is None)
        shapes = [(0,) if shape is None else shape for shape in shapes]
        rule = self.dtype(values)
        common, why = rule.common(self.schema, values)
        order = self.order(values) if self.order else ()
        open_axes = tuple(tuple(a for a, n in enumerate(shape) if n is None) for shape in shapes)
        shapes = [[0 if length is None else length for length in shape] for shape in shapes]
        results = tuple(
            _dense(rule.result(place, common), tuple(shape), order)
            for place, shape in enumerate(shapes)
        )
        return GeneralPlan(results, common, why, open_axes[0], masked, order, open_axes)

    def cpu_library(self, plan: GeneralPlan, args: Stack) -> tuple[str, str]:
        if not self.has_optimized:
            return super().cpu_library(plan, args)
        if plan.open_axes:
            raise Declined("the result's shape depends on data")
        read = tensors_in([args[place] for place in self.operand_places(OPTIMIZED, plan, args)])
        if any(each.storage.device is not CPU for each in read):
            raise Declined(BY_WAY_OF_THE_HOST)
        if any(each.ndim > MOST_AXES for each in read):  # the portable kernel words the error
            raise Declined(f"an input has over {MOST_AXES} axes")
        sizes = [each.numel for each in (*plan.results, *(x.descriptor for x in read))]
        library, why = libraries.choose(max(map(hint, sizes)))
        if library == OPTIMIZED and 0 in (sizes[0], *sizes[len(plan.results) :]):
            raise Declined(f"{_NOT_THESE}: a tensor has no elements")
        if library == OPTIMIZED and hint(sizes[0]) > _MOST_ELEMENTS:
            raise Declined(f"{_NOT_THESE}: no memory holds the result")
        return library, why

    def operand_places(self, library: str, plan: GeneralPlan, args: Stack) -> list[int]:
        asked = [place for place in self.kernels[library].places.values() if place < len(args)]
        return [place for place in asked if any(located(args[place]))]

    def takes_out(self, library: str, out: TensorDescriptor, result: TensorDescriptor) -> bool:
        takes_strides = "strided_out" in self.kernels[library].places
        return library == PORTABLE or (takes_strides and out.dtype == result.dtype)

    def works_in_place(self, library: str) -> bool:
        # NumPy's result may be a view of an input, which storing another result would overwrite.
        return library == PORTABLE and len(self.schema.returns) == 1

    def add_launches(
        self, library: str, schedule: Schedule, plan: GeneralPlan, args: Stack, outs: list[Buffer]
    ) -> None:
        kernel = self.kernels[library]
        if library == PORTABLE:
            _call_with_tensors(schedule, "NumPy", partial(self.run_portable, plan), [args, outs])
            return
        if library == CUDA:
            args = _replaced(args, partial(self._on_device, schedule, plan))
        out = outs[0] if len(outs) == 1 else tuple(outs)
        values = [*args, out, out, schedule]  # the extras: out, strided_out and schedule
        is_specializer = len(values) - 1 in kernel.places.values()  # it asks for the schedule
        if is_specializer:
            kernel(values)
        elif library == CUDA:
            _call_with_tensors(schedule, _name_of(kernel.function), kernel, [values[:-1]])
        else:
            _add_fitted(schedule, kernel, values)

    def _on_device(self, schedule: Schedule, plan: Plan, buffer: Buffer) -> Buffer:
        """A 0-dim CPU tensor is uploaded first. A copy reads any other by way of the host."""
        if buffer.home == "device":
            return buffer
        if buffer.ndim or (self.crosses_devices and plan.results[0].numel == 1):
            raise Declined(BY_WAY_OF_THE_HOST)
        twin = schedule.scratch(buffer.dtype, ())
        schedule.call("upload", lambda x, out: transfers.write(out, x.numpy()), buffer, twin)
        return twin

    @np.errstate(all="ignore")  # overflow and NaN are results here, as in PyTorch, not warnings
    def run_portable(self, plan: GeneralPlan, args: Stack, outs: Sequence[Tensor]) -> None:
        """Call the NumPy kernel, and store what it returns."""
        arrays = self._arrays(plan, args)
        _check_shapes(arrays, plan.results)
        for out, array, result in zip(outs, arrays, plan.results, strict=True):
            # A value is rounded to the result's dtype, and only then to that of `out`.
            transfers.write(out, dtypes.cast(dtypes.cast(array, result.dtype), out.dtype))

    @np.errstate(all="ignore")
    def compute_open(self, plan: GeneralPlan, args: Stack, device: Device) -> list[Tensor]:
        """With no data, each open axis gets a new symbol. Later results share the first's."""
        arrays = [] if device is META else self._arrays(plan, args)
        found = [arrays[0].shape[axis] if arrays else fresh_dim() for axis in plan.open_axes]
        descriptors = []
        for planned, axes in zip(plan.results, plan.open_in_all, strict=True):
            lens = dict(enumerate(planned.lens)) | dict(zip(axes, found, strict=False))
            descriptors.append(_dense(planned.dtype, tuple(lens.values()), plan.order))
        if arrays:
            _check_shapes(arrays, descriptors)
        results = [new_tensor(descriptor, device) for descriptor in descriptors]
        for tensor, array in zip(results, arrays, strict=False):
            transfers.write(tensor, dtypes.cast(array, tensor.dtype))
        return results

    def _arrays(self, plan: Plan, args: Stack) -> list[Array]:
        kernel = self.kernels[PORTABLE]
        asked = kernel.places.values()
        try:
            values = [self.array(v) if place in asked else v for place, v in enumerate(args)]
            found = kernel([*values, plan.results[0]])
        except ValueError as error:  # past 2**63 bytes, NumPy raises this and not MemoryError
            is_memory = str(error).startswith(("array is too big", "Maximum allowed"))
            if isinstance(error, OpkitError) or not is_memory:
                raise
            raise AllocationError("there is too little memory for the call.") from None
        arrays = [found] if len(plan.results) == 1 else found
        return [np.asarray(() if i in plan.masked else array) for i, array in enumerate(arrays)]

    def array(self, value: object) -> Any:
        """An argument as the NumPy kernel gets it."""
        if isinstance(value, list):
            return [self.array(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        array = host_array(value) if value.storage.device is CPU else value.numpy()
        return dtypes.cast(array, dtypes.widened(array.dtype)) if self.widens else array


def _check_shapes(arrays: Sequence[Array], results: Sequence[TensorDescriptor]) -> None:
    shapes, wanted = [array.shape for array in arrays], [each.lens for each in results]
    if shapes != wanted:
        raise ShapeError(f"its kernel gave shapes {shapes}, but its shape rule says {wanted}.")


def _replaced(value: Any, replace: Callable[[Buffer], object]) -> Any:
    """The same lists, tuples and dicts, with `replace` applied to each buffer in them.

    A tensor among them is one that the kernel does not read. It goes, or the cache would keep it.
    """
    if isinstance(value, Buffer):
        return replace(value)
    if isinstance(value, Tensor):
        return None
    if isinstance(value, list | tuple):
        return type(value)([_replaced(item, replace) for item in value])
    if isinstance(value, dict):
        return {key: _replaced(item, replace) for key, item in value.items()}
    return value


def _buffers_in(value: object) -> list[Buffer]:
    found: list[Buffer] = []
    _replaced(value, found.append)
    return found


def _call_with_tensors(
    schedule: Schedule, name: str, function: Callable[..., object], arguments: list[object]
) -> None:
    """Add a launch of `function(*arguments)`, with each buffer replaced by the call's tensor."""
    arguments = _replaced(arguments, lambda buffer: buffer)

    def run(*tensors: Tensor) -> None:
        given = iter(tensors)
        function(*_replaced(arguments, lambda _: next(given)))

    schedule.call(name, run, *_buffers_in(arguments))


def _add_fitted(schedule: Schedule, fit: ByName[object], values: list[object]) -> None:
    """A user's `optimized` gets descriptors, and returns a function of the tensors or None."""
    fill = fit(_replaced(values, lambda buffer: buffer.descriptor))
    if fill is None:
        raise Declined(_NOT_THESE)
    if not callable(fill):
        raise ArgumentError(f"'optimized' must return a function or None, found {fill!r}.")
    schedule.call(_name_of(fill), fill, *_buffers_in([values[p] for p in fit.places.values()]))


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _dense(dtype: dtypes.DType, shape: Shape, order: Order) -> TensorDescriptor:
    strides = dense_strides(shape, order if len(order) == len(shape) else None)
    return TensorDescriptor(dtype, shape, strides=strides)


def general(
    library: Library,
    schema: str,
    dtype: DtypeRule | Callable[..., DtypeRule],
    shape: Callable[..., Any],
    *,
    order: Callable[..., Order] | None = None,
    grad: Gradients | None = None,
    out: str | None = "out",
    out_dtype: OutDtype = "exact",
    in_place: bool | str = False,
    widens: bool = True,
    crosses_devices: bool = False,
    constant_results: tuple[int, ...] = (),
    tags: Iterable[Tag] = (),
    optimized: Callable[..., object] | None = None,
    cuda: Callable[..., object] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Decorate a NumPy kernel to define an operator.

    Each function names the arguments that it wants. `shape` gets descriptors for tensors and
    returns a shape, or one for each return; in the first, None is a length that depends on data,
    and in a later one it is that same length.
    A return whose shape is None is masked: it is None, and its `out` tensor is left alone.
    `dtype` may be a function that picks the rule. `order` gives the result's axes from outermost
    to innermost; the default is contiguous. The kernel gets arrays, 16-bit floats widened to
    float32 unless `widens` is False, and returns arrays. It may ask for `result`, the descriptor
    of the first result. No gradient flows through the returns whose places are `constant_results`.

    `optimized` and `cuda` give the fast kernels. opkit's own are specializers: they ask for
    `schedule`, get a `Buffer` for each tensor, and add launches or raise `Declined`. A function
    that does not ask for `schedule` is used as follows.

    `optimized` fits a fast CPU kernel to a call, once. It gets descriptors for tensors and for
    `out`, and returns None to decline, or else a function, such as `ok.cpu.Kernel.fit` makes. That
    is called each time with the tensors that `optimized` asked for, in the same order.

    `cuda` launches the CUDA kernel. It gets tensors on the device, with any strides, and `out`, the
    result or a tuple of them, to fill. For both, `out` is dense in the rule's order and overlaps no
    input; by asking for `strided_out` instead, they take any strides. They must refuse before
    they write.
    """

    def define(kernel: Kernel) -> Kernel:
        definition = General(schema, dtype, shape, kernel, order, grad, tags)
        definition.out_dtype = out_dtype
        definition.widens = widens
        definition.crosses_devices = crosses_devices
        definition.constant_results = constant_results
        if optimized is not None:
            definition.kernels[OPTIMIZED] = definition.by_name(
                optimized, "optimized kernel", *_EXTRAS
            )
            definition.has_optimized = True
        if cuda is not None:
            definition.kernels[CUDA] = definition.by_name(cuda, "CUDA kernel", *_EXTRAS)
            definition.has_cuda = True
        register(library, definition, out, in_place)
        return kernel

    return define
