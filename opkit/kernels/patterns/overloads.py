"""Deriving the functional, `out=` and in-place overloads of a definition, and their kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META, Device, as_device
from opkit.core.errors import AllocationError, OpkitError, ShapeError, UnsupportedError
from opkit.core.keys import BACKEND_BITS, KeySet
from opkit.core.tensor import MOST_AXES, Tensor, new_tensor, require_few_axes
from opkit.dispatch import registry, sites
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.definition import Reasons
from opkit.dispatch.library import Library, derive
from opkit.dispatch.operator import Operator, definition_fallbacks
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Alias, Argument, Schema, Type
from opkit.dispatch.table import EXPLICIT, Kernel
from opkit.dispatch.tracing import note_library
from opkit.kernels import libraries
from opkit.kernels.fallback import cpu_fallback
from opkit.kernels.patterns import express
from opkit.kernels.patterns.definition import Definition, Plan, call_key
from opkit.kernels.patterns.outputs import Destination, OutDtype, common_device, has_driver
from opkit.kernels.patterns.shortcuts import Fitted, Shortcut, Shortcuts

_FALLBACK = "CPU fallback"
_HOT = 32  # calls by a shortcut, after which it is worth generating a function
_CPU_BIT = KeySet.of("CPU") & BACKEND_BITS
definition_fallbacks["CUDA"] = Kernel(
    cpu_fallback, "CUDA", True, sites.site_of(cpu_fallback) or sites.caller(__package__)
)


class Computation(Definition):
    """A definition whose kernel fills new memory. Views are the other kind."""

    out_dtype: OutDtype = "exact"
    crosses_devices = False  # copies do; between two devices, they stage their data on the host
    has_cuda = False

    def library(self, plan: Plan, args: Stack) -> tuple[str, str]:
        """The kernel library that would run, and why."""
        return "portable", "the operator has no optimized kernel"

    def settle(self, plan: Plan, args: Stack, device: Device) -> Plan:
        """The plan with its open axes filled in."""
        raise NotImplementedError

    def run(self, plan: Plan, args: Stack, to: Destination, device: Device) -> Sequence[Tensor]:
        """Compute the results."""
        raise NotImplementedError

    def fitted(self, plan: Plan, args: Stack, outs: Sequence[TensorDescriptor]) -> Fitted | None:
        """What `run` comes to on the CPU, if that can be repeated with other tensors like these."""
        return None

    def why_not_cuda(self, plan: Plan, args: Stack, device: Device) -> str | None:
        """What keeps this call from a CUDA kernel, if anything does."""
        if not self.has_cuda:
            return "the operator has no CUDA kernel"
        return None if has_driver(device) else f"{device.name!r} cannot run CUDA source"

    def run_cuda(
        self, plan: Plan, args: Stack, to: Destination, device: Device
    ) -> Sequence[Tensor]:
        """Compute the results on the device."""
        raise NotImplementedError


class Overload:
    """One schema of a definition. Its methods are the kernels that the dispatcher calls."""

    def __init__(self, definition: Computation, schema: Schema) -> None:
        self.definition = definition
        self.site = definition.site
        self.names = [argument.name for argument in schema.arguments]
        self.written = {a.name: i for i, a in enumerate(schema.arguments) if a.type.is_written}
        self.in_place = 0 in self.written.values() and not schema.arguments[0].kwarg_only
        self.derived: list[Kernel] = []  # its kernels, on every key
        self._shortcuts = Shortcuts(definition, self.names, list(self.written.values()))

    def cpu(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        shortcuts = self._shortcuts
        key = (libraries.local.library, call_key(stack, shortcuts.any_value))
        try:
            shortcut = shortcuts.known.get(key)
            if shortcut and (result := shortcut.run(stack)) is not None:
                shortcut.uses += 1
                if shortcut.uses % _HOT == 0:
                    self._make_express(op, shortcut, stack)
                return result
            plan, args, to = self._prepare(stack, CPU)
            is_new = key not in shortcuts.known and not to.resizes
            results = self._run(plan, args, to, CPU)
            if is_new:
                shortcuts.add(key, self.definition.fitted(plan, args, to.descriptors), plan, stack)
        except OpkitError as error:
            raise error.within(op.name) from None
        except MemoryError:
            raise AllocationError(f"{op.name}: there is too little memory for the call.") from None
        return results[0] if len(results) == 1 else self._several(plan, stack, results)

    def _make_express(self, op: Operator, shortcut: Shortcut, stack: Stack) -> None:
        routes = op.routes  # first, since a registration meanwhile replaces them
        if shortcut.routes is not routes:
            is_plain = express.is_undisturbed(op, self.derived)
            any_value = self._shortcuts.any_value
            shortcut.express = express.express(op, shortcut, stack, any_value) if is_plain else None
            shortcut.routes = routes
        routes.express = shortcut.express

    def bind(self, stack: Stack, outs: Sequence[Tensor]) -> Callable[[], object]:
        """A function that computes `outs` anew from these very CPU tensors, with no dispatch.

        They must have the results' shapes and dtypes, and lie apart from what is read, except that
        a pointwise result may be an input itself.
        """
        plan = self.definition.plan(stack)
        if fitted := self.definition.fitted(plan, stack, [out.descriptor for out in outs]):
            return partial(fitted.fill, *fitted.operands(stack, outs))
        to = Destination(plan.results)
        to.use({f"out{place}": out for place, out in enumerate(outs)}, "exact", in_place=False)
        return partial(self._run, plan, stack, to, CPU)

    def cuda(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        try:
            device = self._device(stack)
            plan, args, to = self._prepare(stack, device)
            declines = self.definition.why_not_cuda(plan, args, device)
            results = () if declines else self._run(plan, args, to, device)
        except OpkitError as error:
            raise error.within(op.name) from None
        if declines:
            note_library(_FALLBACK)
            return cpu_fallback(op, keys, stack)
        return results[0] if len(results) == 1 else self._several(plan, stack, results)

    def meta(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        try:
            self._device(stack)
            plan, _, to = self._prepare(stack, META)
            results = to.tensors(META)
        except OpkitError as error:
            raise error.within(op.name) from None
        return results[0] if len(results) == 1 else self._several(plan, stack, results)

    def across_devices(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        device = stack[self.names.index("device")] if "device" in self.names else None
        if keys & BACKEND_BITS == _CPU_BIT and device in (None, "cpu") and not self._pins(stack):
            return self.cpu(op, keys, stack)
        try:
            device = self._device(stack)
            plan, args, to = self._prepare(stack, device)
            if device is META:
                return to.tensors(META)[0]
            return self._run(plan, args, to, device)[0]
        except OpkitError as error:
            raise error.within(op.name) from None

    def _pins(self, stack: Stack) -> bool:
        return "pin_memory" in self.names and bool(stack[self.names.index("pin_memory")])

    def select_backend(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        """A factory has no tensor to bring a key, so its `device` argument names one."""
        try:
            device = self._device(stack)
        except OpkitError as error:
            raise error.within(op.name) from None
        return op.redispatch(KeySet.of(device.key), stack)

    def explain(self, key: str, stack: Stack) -> Reasons:
        device = self._device(stack)
        if key == "BackendSelect":
            return Reasons(backend=device.key)
        plan, args, _ = self._prepare(stack, None)
        if device is META:
            return Reasons(plan.why)
        if device.key != "CUDA":
            return Reasons(plan.why, *self.definition.library(plan, args))
        if why := self.definition.why_not_cuda(plan, args, device):
            return Reasons(
                plan.why, "portable" if self.definition.crosses_devices else _FALLBACK, why
            )
        return Reasons(
            plan.why, "CUDA", f"the operator has a CUDA kernel, to run on {device.name!r}"
        )

    def _several(self, plan: Plan, stack: Stack, results: Sequence[Tensor]) -> tuple[Any, ...]:
        if self.written:
            return tuple(stack[place] for place in self.written.values())
        return tuple(None if place in plan.masked else each for place, each in enumerate(results))

    def _run(self, plan: Plan, args: Stack, to: Destination, device: Device) -> Sequence[Tensor]:
        first = plan.results[0]
        if first.is_symbolic or len(first.lens) > MOST_AXES:
            raise ShapeError(
                f"a tensor with data has {MOST_AXES} axes at most, and none symbolic; found shape "
                f"{first.lens}.\nUse device='meta'."
            )
        try:
            if device is not CPU and not self.definition.why_not_cuda(plan, args, device):
                for tensor in tensors_in(args):
                    require_few_axes(tensor.shape)
                note_library("CUDA")
                return self.definition.run_cuda(plan, args, to, device)
            return self.definition.run(plan, args, to, device)
        except (MemoryError, ValueError) as error:
            # Past 2**63 bytes, NumPy raises ValueError where it would raise MemoryError.
            is_memory = isinstance(error, MemoryError) or known(first.nbytes >= 2**63)
            is_memory |= str(error).startswith(("array is too big", "Maximum allowed"))  # scratch
            if isinstance(error, OpkitError) or not is_memory:
                raise
            raise AllocationError(
                f"there is too little memory for a result of shape {first.lens}.\n"
                "To work out shapes without memory, use device='meta'."
            ) from None

    def _prepare(self, stack: Stack, device: Device | None) -> tuple[Plan, Stack, Destination]:
        """With no device nothing may run, so lengths that depend on data stay open."""
        has_out = self.written and (not self.in_place or self.definition.out_dtype == "accumulator")
        args = self._functional_args(stack) if has_out else stack
        plan = self.definition.plan(args)
        if plan.open_axes and device is not None:
            plan = self.definition.settle(plan, args, device)
        to = Destination(plan.results)
        if self.written and not plan.open_axes:
            outs = {name: stack[place] for name, place in self.written.items()}
            for place in plan.masked:  # its empty stand-in goes elsewhere
                outs[list(outs)[place]] = new_tensor(plan.results[place], device or META)
            to.use(outs, self.definition.out_dtype, self.in_place)
        return plan, args, to

    def _functional_args(self, stack: Stack) -> Stack:
        """An `out` schema may leave out arguments such as `dtype`, for which `out` speaks."""
        given = dict(zip(self.names, stack, strict=True))
        arguments = self.definition.schema.arguments
        if self.definition.out_dtype == "accumulator" and given.get("dtype") is None:
            if "dtype" in given:  # `out` does not excuse an input that only `dtype` would
                self.definition.plan([given.get(a.name, a.default) for a in arguments])
            given["dtype"] = given[next(iter(self.written))].dtype
        return [given.get(a.name, a.default) for a in arguments]

    def _device(self, stack: Stack) -> Device:
        given = dict(zip(self.names, stack, strict=True))
        if self._pins(stack):
            raise UnsupportedError("opkit has no pinned memory; leave out 'pin_memory'.")
        if given.get("device") is not None:
            return as_device(given["device"])
        if self.definition.crosses_devices:
            return given[next(iter(self.written), self.names[0])].storage.device  # type: ignore[no-any-return]
        tensors = [(name, tensor) for name, value in given.items() for tensor in tensors_in(value)]
        return common_device(tensors, list(self.written)) or CPU


def register(
    library: Library,
    definition: Computation,
    out: str | None,
    in_place: bool | str,
    numbers_as_tensors: bool = False,
) -> Operator:
    """Define all the overloads, and return the functional one.

    `out` is the name of the `out=` overload, or its whole schema where that is irregular.
    `in_place` is True, or the in-place overload's name where it differs from the functional one's.
    """
    schemas = [definition.schema]
    if out is not None:
        schemas.append(out_schema(definition.schema, out))
    if in_place:
        name = in_place if isinstance(in_place, str) else definition.schema.overload_name
        schemas.append(_in_place_schema(definition.schema, name))
    with library.all_or_nothing():
        ops = [_register(library, definition, schema, numbers_as_tensors) for schema in schemas]
    return ops[0]


def _register(library: Library, definition: Computation, schema: Schema, numbers: bool) -> Operator:
    overload = Overload(definition, schema)
    found = registry.find(f"{library.namespace}::{schema.full_name.rpartition('::')[2]}")
    earlier = [*found.kernels] if found else []  # a kernel may be registered before its schema
    op = derive(library, schema, overload, numbers)
    kernels = {"CPU": overload.cpu, "Meta": overload.meta}
    if definition.has_cuda:
        kernels["CUDA"] = overload.cuda
    if definition.crosses_devices:
        kernels = {EXPLICIT: overload.across_devices}
    elif "device" in overload.names:
        kernels["BackendSelect"] = overload.select_backend
    for key, kernel in kernels.items():
        library.impl(op.name, kernel, key, boxed=True)
    overload.derived = op.kernels[len(earlier) :]
    return op


def _written(letter: str) -> Type:
    return Type("Tensor", alias=Alias((letter,), writes=True))


def out_schema(schema: Schema, overload_name: str) -> Schema:
    """The regular `out=` schema under that overload name, unless it is a whole schema already."""
    if "(" in overload_name:
        return parse_schema(overload_name)
    if schema.returns[0].type.kind == "List":
        outs = [Argument("out", Type("List", (_written("a"),)), kwarg_only=True)]
        return Schema(schema.name, overload_name, (*schema.arguments, *outs), ())
    types = [_written(chr(ord("a") + place)) for place in range(len(schema.returns))]
    names = ["out"] if len(types) == 1 else [f"out{place}" for place in range(len(types))]
    outs = [Argument(name, t, kwarg_only=True) for name, t in zip(names, types, strict=True)]
    returns = tuple(Argument("", type_) for type_ in types)
    return Schema(schema.name, overload_name, (*schema.arguments, *outs), returns)


def _in_place_schema(schema: Schema, overload_name: str) -> Schema:
    first, *rest = schema.arguments
    arguments = (replace(first, type=_written("a")), *rest)
    return Schema(f"{schema.name}_", overload_name, arguments, (Argument("", _written("a")),))
