"""The general pattern: any operator that has a shape rule and a NumPy kernel."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META, Device
from opkit.core.dims import Shape
from opkit.core.errors import AllocationError, ShapeError
from opkit.core.layouts import dense_strides
from opkit.core.tensor import Tensor, host_array
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.library import Library
from opkit.dispatch.tracing import note_library
from opkit.kernels.patterns import handwritten
from opkit.kernels.patterns.by_name import ByName
from opkit.kernels.patterns.definition import Gradients, Plan
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.ordering import Order, is_laid_out_as
from opkit.kernels.patterns.outputs import Destination, OutDtype
from opkit.kernels.patterns.overloads import Computation, register
from opkit.kernels.patterns.shortcuts import Fitted

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
OUTS = ("out", "strided_out")


class General(Computation):
    cuda: ByName | None = None
    optimized: ByName | None = None

    def __init__(
        self,
        schema: str,
        dtype: DtypeRule | Callable[..., DtypeRule],
        shape: Callable[..., Any],
        kernel: Callable[..., Any],
        order: Callable[..., Order] | None,
        grad: Gradients | None,
    ) -> None:
        super().__init__(schema, grad)
        self.dtype = self.by_name(dtype if callable(dtype) else lambda: dtype, "dtype rule")
        self.shape = self.by_name(shape, "shape rule")
        self.order = order and self.by_name(order, "order rule")
        self.kernel = self.by_name(kernel, "kernel", "result")
        self.widens = True

    def rule(self, values: list[Any]) -> Plan:
        found = self.shape(values)
        shapes = [found] if len(self.schema.returns) == 1 else list(found)
        masked = tuple(place for place, shape in enumerate(shapes) if shape is None)
        shapes = [(0,) if shape is None else shape for shape in shapes]
        rule = self.dtype(values)
        common, why = rule.common(self.schema, values)
        order = self.order(values) if self.order else ()
        open_axes = tuple(axis for axis, length in enumerate(shapes[0]) if length is None)
        shapes[0] = [0 if length is None else length for length in shapes[0]]
        results = tuple(
            _dense(rule.result(place, common), tuple(shape), order)
            for place, shape in enumerate(shapes)
        )
        return Plan(results, common, why, {"order": order}, open_axes, masked=masked)

    def settle(self, plan: Plan, args: Stack, device: Device) -> Plan:
        """Only the kernel can tell, so it runs now. With no data, each gets a new symbol."""
        first, *rest = plan.results
        try:
            arrays = None if device is META else self._compute(plan, args)
        except MemoryError:
            raise AllocationError("there is too little memory for the result.") from None
        lens = list(first.lens)
        for axis in plan.open_axes:
            lens[axis] = fresh_dim() if arrays is None else arrays[0].shape[axis]
        results = (_dense(first.dtype, tuple(lens), plan.notes["order"]), *rest)
        return Plan(results, plan.common, plan.why, {"arrays": arrays})

    def library(self, plan: Plan, args: Stack) -> tuple[str, str]:
        if self.optimized is None:
            return super().library(plan, args)
        return handwritten.library(self.optimized, plan, args)

    def fitted(self, plan: Plan, args: Stack, outs: Sequence[TensorDescriptor]) -> Fitted | None:
        if self.optimized is None or self.library(plan, args)[0] != "optimized":
            return None
        return handwritten.fitted(self.optimized, plan, args, outs)

    @np.errstate(all="ignore")  # overflow and NaN are results here, as in PyTorch, not warnings
    def run(self, plan: Plan, args: Stack, to: Destination, device: Device) -> Sequence[Tensor]:
        if self.optimized and device is CPU and self.library(plan, args)[0] == "optimized":
            note_library("optimized")
            return handwritten.run(self.optimized, plan, args, to)
        note_library("portable")
        arrays = plan.notes.get("arrays") or self._compute(plan, args)
        shapes, wanted = [array.shape for array in arrays], [r.lens for r in plan.results]
        if shapes != wanted:
            raise ShapeError(f"its kernel gave shapes {shapes}, but its shape rule says {wanted}.")
        if len(to.outs) > 1:  # one may be a view of an input that storing another overwrites
            arrays = [array.copy() for array in arrays]
        return to.store(arrays, device)

    def why_not_cuda(self, plan: Plan, args: Stack, device: Device) -> str | None:
        for tensor in self._read_by_cuda(args) if self.crosses_devices else ():
            is_number = tensor.storage.device is CPU and not tensor.ndim
            if tensor.storage.device is not device and not (
                is_number and plan.results[0].numel != 1
            ):
                return "data goes from one device to another by way of the host"
        return super().why_not_cuda(plan, args, device)

    @np.errstate(all="ignore")
    def run_cuda(
        self, plan: Plan, args: Stack, to: Destination, device: Device
    ) -> Sequence[Tensor]:
        from opkit.kernels.patterns import on_device

        cuda, read = self.cuda, self._read_by_cuda(args)
        assert cuda is not None
        wanted = cuda.places.values()
        values = [on_device.placed(v, device) if i in wanted else v for i, v in enumerate(args)]

        def kernel(outs: Sequence[Tensor]) -> None:
            cuda([*values, *[outs[0] if len(outs) == 1 else tuple(outs)] * 2])

        def can_write(out: Tensor, result: TensorDescriptor) -> bool:
            fits = "strided_out" in cuda.places or is_laid_out_as(out.descriptor, result)
            is_apart = not any(on_device.may_meet(out, tensor) for tensor in read)
            return fits and is_apart and out.dtype == result.dtype

        return on_device.deliver(to, device, kernel, can_write)

    def _read_by_cuda(self, args: Stack) -> list[Tensor]:
        places = self.cuda.places.values() if self.cuda else ()
        return tensors_in([value for place, value in enumerate(args) if place in places])

    @np.errstate(all="ignore")
    def _compute(self, plan: Plan, args: Stack) -> list[dtypes.Array]:
        values = [
            self._array(v) if i in self.kernel.places.values() else v for i, v in enumerate(args)
        ]
        found = self.kernel([*values, plan.results[0]])
        arrays = [found] if len(plan.results) == 1 else found
        return [np.asarray(() if i in plan.masked else array) for i, array in enumerate(arrays)]

    def _array(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._array(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        array = host_array(value) if value.storage.device is CPU else value.numpy()
        return dtypes.cast(array, dtypes.widened(array.dtype)) if self.widens else array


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
    optimized: Callable[..., Callable[..., object] | None] | None = None,
    cuda: Callable[..., object] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Decorate a NumPy kernel to define an operator.

    Each function names the arguments that it wants. `shape` gets descriptors for tensors and
    returns a shape, or one for each return; in the first, None is a length that depends on data.
    A return whose shape is None is masked: it is None, and its `out` tensor is left alone.
    `dtype` may be a function that picks the rule. `order` gives the result's axes from outermost
    to innermost; the default is contiguous. The kernel gets arrays, 16-bit floats widened to
    float32 unless `widens` is False, and returns arrays. It may ask for `result`, the descriptor
    of the first result. No gradient flows through the returns whose places are `constant_results`.

    `optimized` fits a fast CPU kernel to a call, once. It gets descriptors for tensors and for
    `out`, and returns None to decline, or else a function, such as `ok.cpu.Kernel.fit` makes. That
    is called each time with the tensors that `optimized` asked for, in the same order.

    `cuda` launches the CUDA kernel. It gets tensors on the device, with any strides, and `out`, the
    result or a tuple of them, to fill. For both, `out` is dense in the rule's order and overlaps no
    input; by asking for `strided_out` instead, they take any strides. They must refuse before
    they write.
    """

    def define(kernel: Kernel) -> Kernel:
        definition = General(schema, dtype, shape, kernel, order, grad)
        definition.out_dtype = out_dtype
        definition.widens = widens
        definition.crosses_devices = crosses_devices
        definition.constant_results = constant_results
        if optimized is not None:
            definition.optimized = definition.by_name(optimized, "optimized kernel", *OUTS)
        if cuda is not None:
            definition.cuda = definition.by_name(cuda, "CUDA kernel", *OUTS)
            definition.has_cuda = True
        register(library, definition, out, in_place)
        return kernel

    return define
